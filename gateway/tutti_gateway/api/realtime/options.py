"""A session's settings: read from `session.update` and `response.create`, and shown in `session.updated`."""

import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from tutti import sampling
from tutti.errors import InvalidRequestError, quoted
from tutti.sound import SAMPLE_RATE
from tutti.v1.gateway_pb2 import ChatStart, SpeechOptions
from tutti.v1.prompt_pb2 import Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT, Sampling
from tutti_gateway.api.realtime.audio_formats import FORMATS, PCM
from tutti_gateway.api.rest.exchange import Json
from tutti_gateway.api.rest.fields import Fields, invalid, unsupported
from tutti_gateway.api.rest.tools import as_it_came, may_call
from tutti_gateway.gateway import OPENAI_VOICES
from tutti_gateway.pipeline import validation
from tutti_gateway.routing.stages import Stages

T = TypeVar("T", "Options", "TurnDetection")

MAX_PADDING_MS = 10_000
MAX_SILENCE_MS = 60_000
# Clients written for OpenAI have these names built in.
_OPENAI_MODELS = re.compile(r"(gpt-(4o-(mini-)?)?(realtime|transcribe|live-transcribe)|whisper-1)[\w.-]*")


@dataclass(frozen=True)
class TurnDetection:
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    create_response: bool = True
    interrupt_response: bool = True


@dataclass(frozen=True)
class Transcription:
    model: str = ""
    language: str = ""
    prompt: str = ""


@dataclass(frozen=True)
class Options:
    speaks: bool
    voice: str
    transcription: Transcription | None
    turn_detection: TurnDetection | None = TurnDetection()
    instructions: str = ""
    input_format: str = PCM
    output_format: str = PCM
    speed: float = 1.0
    max_output_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    # Each as the JSON of one of chat's tools.
    tools: tuple[str, ...] = ()
    may_call: bool = True
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    truncates: bool = True

    @property
    def modalities(self) -> list[str]:
        return ["audio" if self.speaks else "text"]

    def chat_start(self, messages: list[Message]) -> ChatStart:
        system = [Message(role="system", parts=[Part(text=self.instructions)])] if self.instructions else []
        tools = self.tools if self.may_call else ()
        return ChatStart(
            prompt=Prompt(messages=[*system, *messages], tools=tools, enable_thinking=self.enable_thinking),
            modalities=[MODALITY_TEXT, MODALITY_AUDIO] if self.speaks else [MODALITY_TEXT],
            sampling=Sampling(
                max_tokens=self.max_output_tokens, temperature=self.temperature, seed=self.seed
            ),
            speech=SpeechOptions(voice=self.voice, speed=None if self.speed == 1 else self.speed),
        )

    def session_json(self) -> Json:
        detection = self.turn_detection and {"type": "server_vad", **asdict(self.turn_detection)}
        transcription = self.transcription and {k: v or None for k, v in asdict(self.transcription).items()}
        return {
            "instructions": self.instructions,
            "output_modalities": self.modalities,
            "audio": {
                "input": {
                    "format": _format_json(self.input_format),
                    "turn_detection": detection,
                    "transcription": transcription,
                },
                "output": {**self.output_json(), "speed": self.speed},
            },
            "max_output_tokens": self.max_output_tokens or "inf",
            "temperature": self.temperature,
            "seed": self.seed,
            "tools": [{"type": "function", **json.loads(tool)["function"]} for tool in self.tools],
            "tool_choice": "auto" if self.may_call else "none",
            "parallel_tool_calls": self.parallel_tool_calls,
            "truncation": "auto" if self.truncates else "disabled",
        }

    def output_json(self) -> Json:
        return {"format": _format_json(self.output_format), "voice": self.voice or None}


def default_options(stages: Stages) -> Options:
    """A thinker that hears through a transcript makes one anyway, so the client gets it unasked."""
    asr_model = stages.known("thinker").asr_model
    return Options(
        speaks="code2wav" in stages.roles,
        voice=next(iter(stages.known("talker").voices), ""),
        transcription=Transcription(asr_model) if asr_model else None,
    )


def check_model(asked: str, stages: Stages) -> None:
    thinker = stages.known("thinker")
    if not _OPENAI_MODELS.fullmatch(asked):
        validation.check_model(asked, thinker.model, (thinker.asr_model,))


def for_session(options: Options, session: Fields, stages: Stages) -> Options:
    """`options`, with what `session` changes."""
    session.choice("type", ("realtime",))
    check_model(session.text("model"), stages)
    audio = session.child("audio")
    options = _with_input(options, audio.get("input", dict) or {}, audio.param("input"), stages)
    options = _with_reply(options, session, audio, stages)
    if session.holds("truncation", dict):
        raise unsupported(session.param("truncation"), 'Set it to "auto" or "disabled".')
    if truncation := session.choice("truncation", ("auto", "disabled")):
        options = replace(options, truncates=truncation == "auto")
    # A client may send back the session that it was shown.
    session.skip("id", "object", "tracing")
    session.finish({"include": ([],)})
    return options


def for_response(options: Options, response: Fields, stages: Stages) -> Options:
    return _with_reply(options, response, response.child("audio"), stages)


def _changed(options: T, **changes: Any) -> T:
    return replace(options, **{name: value for name, value in changes.items() if value is not None})


def _with_reply(options: Options, fields: Fields, audio: Fields, stages: Stages) -> Options:
    output = audio.child("output")
    if fields.holds("max_output_tokens"):
        options = replace(options, max_output_tokens=_max_tokens(fields))
    options = _changed(
        options,
        instructions=fields.get("instructions", str),
        speaks=_speaks(fields, stages),
        output_format=_format(output),
        voice=_voice(output, stages),
        speed=_number(output, "speed", 0.25, 4),
        temperature=_temperature(fields),
        seed=fields.seed(),
        tools=_tools(fields),
        may_call=may_call(fields) if fields.holds("tool_choice") else None,
        parallel_tool_calls=fields.get("parallel_tool_calls", bool),
        enable_thinking=_thinking(fields.child("reasoning")),
    )
    output.finish()
    audio.finish()
    return options


def _with_input(options: Options, given: Json, path: str, stages: Stages) -> Options:
    """Here null turns a thing off, where elsewhere it changes nothing."""
    fields = Fields(given, path)
    if "turn_detection" in given:
        is_on = fields.holds("turn_detection")
        rule = _turn_detection(fields.child("turn_detection"), options.turn_detection) if is_on else None
        options = replace(options, turn_detection=rule)
    if "transcription" in given:
        is_on = fields.holds("transcription")
        wanted = _transcription(fields.child("transcription"), stages) if is_on else None
        options = replace(options, transcription=wanted)
    options = _changed(options, input_format=_format(fields))
    fields.finish()
    return options


def _turn_detection(fields: Fields, current: TurnDetection | None) -> TurnDetection:
    fields.choice("type", ("server_vad",))
    rule = _changed(
        current or TurnDetection(),
        threshold=_number(fields, "threshold", 0, 1),
        prefix_padding_ms=fields.integer("prefix_padding_ms", high=MAX_PADDING_MS),
        silence_duration_ms=fields.integer("silence_duration_ms", high=MAX_SILENCE_MS),
        create_response=fields.get("create_response", bool),
        interrupt_response=fields.get("interrupt_response", bool),
    )
    fields.finish()
    return rule


def _transcription(fields: Fields, stages: Stages) -> Transcription:
    wanted = Transcription(fields.text("model"), fields.text("language"), fields.text("prompt"))
    check_model(wanted.model, stages)
    fields.finish()
    return wanted


def _speaks(fields: Fields, stages: Stages) -> bool | None:
    param = fields.param("output_modalities")
    asked = [item for item, _ in fields.items("output_modalities")]
    if any(item not in ("text", "audio") for item in asked):
        raise invalid(param, 'may hold only "text" and "audio".', "unsupported_modality")
    if "audio" in asked and "code2wav" not in stages.roles:
        raise invalid(param, 'cannot hold "audio", since this model does not speak.', "unsupported_modality")
    return "audio" in asked if asked else None


def _format(fields: Fields) -> str | None:
    if not fields.holds("format"):
        return None
    given = fields.child("format")
    name = given.choice("type", FORMATS) or PCM
    given.finish({"rate": (SAMPLE_RATE if name == PCM else 8000,)})
    return name


def _format_json(name: str) -> Json:
    return {"type": name, "rate": SAMPLE_RATE} if name == PCM else {"type": name}


def _voice(fields: Fields, stages: Stages) -> str | None:
    voice, own = fields.voice(), stages.known("talker").voices
    if voice and own and voice.casefold() not in OPENAI_VOICES | {name.casefold() for name in own}:
        problem = f"cannot be {quoted(voice)}. Choose one that /v1/audio/voices lists."
        raise invalid(fields.param("voice"), problem, "unknown_voice")
    return voice or None


def _number(fields: Fields, name: str, low: float, high: float) -> float | None:
    value = fields.number(name)
    if value is not None and not low <= value <= high:
        raise invalid(fields.param(name), f"must be from {low} to {high}, but is {quoted(value)}.")
    return value


def _temperature(fields: Fields) -> float | None:
    value = fields.number("temperature")
    try:
        sampling.check(Sampling(temperature=value))
    except InvalidRequestError as error:
        raise InvalidRequestError(error.message, param=fields.param("temperature")) from None
    return value


def _max_tokens(fields: Fields) -> int | None:
    if fields.holds("max_output_tokens", str):
        fields.choice("max_output_tokens", ("inf",))
    return fields.integer("max_output_tokens", low=1)


def _thinking(reasoning: Fields) -> bool | None:
    effort = reasoning.choice("effort", ("none", "minimal"))
    reasoning.finish()
    return False if effort else None


def _tools(fields: Fields) -> tuple[str, ...] | None:
    """Realtime's tools are flat. Chat templates expect chat's, which nest the function."""
    if not fields.holds("tools"):
        return None
    tools: dict[str, str] = {}
    for given, path in fields.items("tools"):
        tool = Fields(given, path)
        tool.choice("type", ("function",))
        name = tool.require("name", str)
        if not name or name in tools:
            raise invalid(tool.param("name"), f"is {quoted(name)}. Give each tool a name of its own.")
        tool.text("description")
        tool.get("parameters", dict)
        tool.finish()
        function = {key: value for key, value in given.items() if key != "type" and value is not None}
        tools[name] = as_it_came({"type": "function", "function": function}, path)
    return tuple(tools.values())
