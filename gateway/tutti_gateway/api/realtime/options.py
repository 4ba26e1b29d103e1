"""A session's settings: checked against the served model, shown to the client, and made into a ChatStart."""

from collections.abc import Sequence

from pydantic import Field

from tutti.errors import InvalidRequestError, quoted
from tutti.v1.gateway_pb2 import ChatStart, SpeechOptions
from tutti.v1.prompt_pb2 import Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT, Notice, Sampling
from tutti_gateway.api.encoding import Json
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.schemas.common import tools_for_prompt
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.fields import ignored_hints
from tutti_gateway.api.schemas.realtime import (
    NO_THINKING,
    ReplyConfig,
    ResponseConfig,
    SessionConfig,
    Transcription,
    TurnDetection,
)
from tutti_gateway.api.schemas.text.tools import tool_choice_for_prompt
from tutti_gateway.routing.model import Model, Task
from tutti_gateway.routing.models import Models
from tutti_gateway.routing.openai_names import means_default
from tutti_gateway.voices import named_voice

# These have no turn detection at OpenAI, so clients that name one commit each turn themselves.
_COMMITTED_BY_CLIENT = ("gpt-live-transcribe", "gpt-realtime-whisper")


class Options(SessionConfig):
    # Shown until the client names a voice. It is not sent, so that each language gets a voice that knows it.
    default_voice: str | None = Field(None, exclude=True)
    # For one response: it is a task of its own, and not the next turn of a conversation.
    is_standalone: bool = Field(False, exclude=True)

    def for_response(self, asked: ResponseConfig, has_history: bool) -> "Options":
        options = self.updated(asked)
        # LiveKit puts the session's instructions before those of a response.
        follows_session = bool(self.instructions) and self.instructions in options.instructions
        is_standalone = asked.input is not None or not (has_history or follows_session)
        return options.model_copy(update={"is_standalone": is_standalone})

    def after(self, update: SessionConfig) -> "Options":
        options, given = self.updated(update), update.audio.input
        if options.type == "realtime":
            return options
        settings = options.audio.input
        changes: Json = {"transcription": settings.transcription or Transcription()}
        named = (given.transcription and given.transcription.model) or ""
        if named.startswith(_COMMITTED_BY_CLIENT) and "turn_detection" not in given.model_fields_set:
            changes["turn_detection"] = None
        audio = options.audio.model_copy(update={"input": settings.model_copy(update=changes)})
        return options.model_copy(update={"audio": audio})

    @property
    def task(self) -> Task:
        return "chat" if self.type == "realtime" else "transcription"

    @property
    def transcription(self) -> Transcription | None:
        return self.audio.input.transcription

    @property
    def turn_detection(self) -> TurnDetection | None:
        """As it applies: a transcription session creates no responses."""
        rule = self.audio.input.turn_detection
        return (
            rule if self.type == "realtime" else rule and rule.model_copy(update={"create_response": False})
        )

    @property
    def answers_turns(self) -> bool:
        return bool(self.turn_detection and self.turn_detection.create_response)

    @property
    def speaks(self) -> bool:
        return "audio" in (self.output_modalities or ())

    @property
    def max_tokens(self) -> int | None:
        return None if self.max_output_tokens == "inf" else self.max_output_tokens

    def warnings(self) -> list[Notice]:
        _, unused_keywords = (self.transcription or Transcription()).whole_prompt()
        return ignored_hints(self) + unused_keywords

    def chat_start(self, messages: list[Message]) -> ChatStart:
        system = [Message(role="system", parts=[Part(text=self.instructions)])] if self.instructions else []
        prompt = Prompt(
            messages=[*system, *messages],
            tools=tools_for_prompt(self.tools, "tools", "name"),
            tool_choice=tool_choice_for_prompt(self.tool_choice, self.parallel_tool_calls),
            reasoning_effort="none" if self.reasoning.effort in NO_THINKING else "",
        )
        return ChatStart(
            prompt=prompt,
            modalities=[MODALITY_TEXT, MODALITY_AUDIO] if self.speaks else [MODALITY_TEXT],
            sampling=Sampling(max_tokens=self.max_tokens, temperature=self.temperature, seed=self.seed),
            speech=self.speech_options(),
            include_words=self.speaks,
        )

    def speech_options(self) -> SpeechOptions:
        output = self.audio.output
        return SpeechOptions(voice=output.voice or "", speed=None if output.speed == 1 else output.speed)

    def response_json(self) -> Json:
        shown = self.model_dump(include={"max_output_tokens": True, "audio": {"output": {"format", "voice"}}})
        return self._completed(shown)

    def session_json(self, model: str) -> Json:
        if self.type == "transcription":
            shown = self.model_dump(include={"type": True, "audio": {"input"}})
            hints = shown["audio"]["input"]["transcription"]
            hints["model"] = hints["model"] or model
            return {**shown, "object": "realtime.transcription_session"}
        tools = [tool.in_flat_shape() for tool in self.tools]
        shown = self.model_dump(exclude={"tools", "reasoning"})
        return {**self._completed(shown), "tools": tools, "object": "realtime.session", "model": model}

    def _completed(self, shown: Json) -> Json:
        shown["audio"]["output"]["voice"] = self.audio.output.voice or self.default_voice
        return {**shown, "output_modalities": ["audio" if self.speaks else "text"]}


def default_options(tasks: SessionTasks) -> Options:
    """A thinker that uses an ASR model makes a transcript anyway, so the client gets it by default."""
    model = tasks.model
    asr_model = model.known("thinker").asr_model if tasks.task == "chat" else model.name
    audio = {"input": {"transcription": {"model": asr_model} if asr_model else None}}
    voice = next(iter(model.known("talker").voices), None)
    modalities = ["audio" if "code2wav" in model.roles else "text"]
    kind = "realtime" if tasks.task == "chat" else "transcription"
    return Options.model_validate(
        {"type": kind, "output_modalities": modalities, "audio": audio, "default_voice": voice}
    )


def served_name(asked: str, models: Models) -> str:
    """One of OpenAI's names means the default, which is "". So does the name of the default's ASR model."""
    return "" if _is_generic(asked, models.all[0], models) else asked


def transcriber_name(asked: str, tasks: SessionTasks) -> str:
    """The session's own model transcribes, unless the client names another."""
    return tasks.model.name if _is_generic(asked, tasks.model, tasks.gateway.models) else asked


def _is_generic(asked: str, model: Model, models: Models) -> bool:
    served = [name for other in models.all for name in other.names]
    is_openais = means_default(asked, "chat", served) or means_default(asked, "transcription", served)
    return asked not in served and (is_openais or asked in ("", model.info.asr_model))


def check_update(update: ReplyConfig, path: str, tasks: SessionTasks) -> None:
    model, models = tasks.model, tasks.gateway.models
    if isinstance(update, SessionConfig):
        if (name := served_name(update.model, models)) and models.find(name, tasks.task).name != model.name:
            raise invalid(f"{path}.model", f"cannot change in a session. Connect with ?model={name} instead.")
        hints = update.audio.input.transcription
        if hints and (name := transcriber_name(hints.model or "", tasks)) != model.name:
            models.find(name, "transcription")
    if "audio" in (update.output_modalities or ()) and "code2wav" not in model.roles:
        problem = 'cannot hold "audio", since this model does not speak.'
        raise invalid(f"{path}.output_modalities", problem, "unsupported_modality")
    if own := model.known("talker").voices:
        voice_map = tasks.gateway.voice_map(model)
        _check_voice(update.audio.output.voice or "", own, voice_map, f"{path}.audio.output.voice")
    tools_for_prompt(update.tools, f"{path}.tools", "name")


def _check_voice(asked: str, own: Sequence[str], voice_map: Sequence[str], param: str) -> None:
    try:
        voice = named_voice(asked, own, voice_map)
    except InvalidRequestError as error:
        raise InvalidRequestError(error.message, param=param, code=error.code) from None
    if voice and voice.casefold() not in map(str.casefold, own):
        problem = f"cannot be {quoted(voice)}. Choose one that /v1/audio/voices lists."
        raise invalid(param, problem, "unknown_voice")
