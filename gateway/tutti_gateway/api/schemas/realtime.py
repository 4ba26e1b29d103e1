"""The events that a Realtime client sends."""

import contextlib
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, TypeAdapter

from tutti.errors import InvalidRequestError
from tutti.sampling import RANGES
from tutti.sound import SAMPLE_BYTES, SAMPLE_RATE
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.encoding import Json
from tutti_gateway.api.schemas import common
from tutti_gateway.api.schemas.audio import prompt_with_keywords
from tutti_gateway.api.schemas.base import UNION, Items, Schema
from tutti_gateway.api.schemas.errors import FieldError, not_a_choice, unsupported_value
from tutti_gateway.api.schemas.fields import Count, Hint, Ignored, Integer, Number, Range, Unsigned
from tutti_gateway.api.schemas.media_options import Detail, ImageOptions
from tutti_gateway.api.schemas.parsing import parse_json
from tutti_gateway.api.schemas.text.tools import FlatTool, FlatToolChoice

MAX_PADDING_MS = 10_000
MAX_SILENCE_MS = 60_000
MAX_IDLE_MS = 600_000
G711_RATE = 8000
_PART_TYPES = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    # Pipecat writes every role's text as `input_text`.
    "assistant": ("output_text", "output_audio", "input_text"),
}
_EMPTY_IS_ABSENT = AfterValidator(lambda value: value or None)
# A session does not show its hints, since Pipecat stops at a field of `transcription` that it does not know.
_NOT_SHOWN = Field(exclude=True)
_Hint = Annotated[object, Hint([], {}), _NOT_SHOWN]
NO_THINKING = ("none", "minimal")


class Config(Schema):
    """A session's state is made of the same models as its updates."""

    def updated(self, update: Schema) -> Self:
        changes = {}
        for name in update.model_fields_set & type(self).model_fields.keys():
            old, new = getattr(self, name), getattr(update, name)
            if new is not None or name in self.nullable:
                changes[name] = old.updated(new) if new and isinstance(old, Config) else new
        return self.model_copy(update=changes)


class TurnDetection(Config):
    nullable = ("idle_timeout_ms",)
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    eagerness: Literal["auto", "low", "medium", "high"] = "auto"
    model_version: _Hint = None
    threshold: Annotated[Number, Range(0, 1)] = 0.5
    prefix_padding_ms: Annotated[Integer, Range(0, MAX_PADDING_MS)] = 300
    silence_duration_ms: Annotated[Integer, Range(0, MAX_SILENCE_MS)] = 500
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: Annotated[Integer, Range(100, MAX_IDLE_MS)] | None = None

    @property
    def is_semantic(self) -> bool:
        return self.type == "semantic_vad"

    @pydantic.model_serializer(mode="wrap")
    def _shown(self, dump: pydantic.SerializerFunctionWrapHandler) -> Json:
        return {key: value for key, value in dump(self).items() if self.is_semantic or key != "eagerness"}


class Transcription(Schema):
    model: Annotated[str | None, _EMPTY_IS_ABSENT] = None
    language: Annotated[str | None, _EMPTY_IS_ABSENT] = None
    prompt: Annotated[str | None, _EMPTY_IS_ABSENT] = None
    languages: _Hint = None
    keywords: Items[str] = Field(default=[], exclude=True)
    delay: _Hint = None

    def whole_prompt(self) -> tuple[str, list[Notice]]:
        """With a warning if some keywords do not fit."""
        return prompt_with_keywords(self.prompt or "", self.keywords)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_only_language(cls, given: Any) -> Any:
        """LiveKit and the Agents SDK send their language as a list of one."""
        match given:
            case {"languages": [str(language)], **others} if not others.get("language"):
                return {**others, "language": language}
        return given


class Format(Schema):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[Integer, Range(G711_RATE, 96_000)] | None = None

    @property
    def sample_rate(self) -> int:
        return (self.rate or SAMPLE_RATE) if self.type == "audio/pcm" else G711_RATE

    @property
    def bytes_per_second(self) -> int:
        return self.sample_rate * (SAMPLE_BYTES if self.type == "audio/pcm" else 1)

    @pydantic.model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.rate not in (None, self.sample_rate):
            raise unsupported_value(self.sample_rate, "rate")
        return self

    @pydantic.model_serializer
    def _shown(self) -> Json:
        return (
            {"type": self.type, "rate": self.sample_rate} if self.type == "audio/pcm" else {"type": self.type}
        )


class AudioInput(Config):
    nullable = ("turn_detection", "transcription", "noise_reduction")  # Null turns them off.
    format: Format = Format()
    turn_detection: TurnDetection | None = TurnDetection()
    transcription: Transcription | None = None
    noise_reduction: _Hint = None


class AudioOutput(Config):
    format: Format = Format()
    voice: Annotated[common.Voice | None, _EMPTY_IS_ABSENT] = None
    speed: Annotated[Number, Range(0.25, 4)] = 1.0


class ResponseAudio(Config):
    output: AudioOutput = AudioOutput()


class SessionAudio(ResponseAudio):
    input: AudioInput = AudioInput()


class Reasoning(Config):
    effort: Annotated[object, Hint(*NO_THINKING)] = None
    summary: _Hint = None


class RetentionRatio(Schema):
    """It truncates as "auto" does."""

    type: Literal["retention_ratio"] = "retention_ratio"
    retention_ratio: _Hint = None
    token_limits: _Hint = None

    @pydantic.model_serializer
    def _shown(self) -> str:
        return "auto"


class TextPart(Schema):
    type: Literal["input_text", "output_text"]
    text: str


class InputAudioPart(Schema):
    type: Literal["input_audio"]
    audio: str | None = None
    transcript: Annotated[str | None, common.ignored_if(lambda part: part.get("audio"))] = None


class OutputAudioPart(Schema):
    type: Literal["output_audio"]
    audio: Ignored = None
    transcript: str


class ImagePart(Detail, ImageOptions):
    type: Literal["input_image"]
    image_url: str


Part = Annotated[TextPart | InputAudioPart | OutputAudioPart | ImagePart, Field(discriminator="type"), UNION]


class _Item(Schema):
    id: str = Field(default="", max_length=256)
    object: Ignored = None
    status: Ignored = None


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "user", "assistant"]
    content: Items[Part] = Field(default=[], validate_default=True)

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _check_parts_for_role(cls, parts: Any, info: pydantic.ValidationInfo) -> Any:
        if parts == []:
            raise FieldError("is empty. Give a list of parts.")
        allowed = _PART_TYPES.get(info.data.get("role", ""), ())
        for n, part in enumerate(parts if isinstance(parts, list) else ()):
            if isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind not in allowed:
                raise not_a_choice(kind, allowed, n, "type")
        return parts


def _check_arguments(arguments: str) -> str:
    """Bad arguments in the history would fail every later reply."""
    with contextlib.suppress(InvalidRequestError):
        if isinstance(parse_json(arguments.encode()), dict):
            return arguments
    raise FieldError("must hold a JSON object.")


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    arguments: Annotated[str, AfterValidator(_check_arguments)]


class FunctionOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str


class ItemReference(Schema):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _message_by_default(item: object) -> object:
    return {**item, "type": "message"} if isinstance(item, dict) and item.get("type") is None else item


def _input_kind(item: object) -> str:
    given = {name for name, value in item.items() if value is not None} if isinstance(item, dict) else set()
    return "reference" if given & {"id", "content", "arguments", "output"} == {"id"} else "item"


_TypedItem = Annotated[MessageItem | FunctionCallItem | FunctionOutputItem, Field(discriminator="type")]
NewItem = Annotated[_TypedItem, UNION, BeforeValidator(_message_by_default)]
_ItemOrReference = Annotated[NewItem, Tag("item")] | Annotated[ItemReference, Tag("reference")]
InputItem = Annotated[_ItemOrReference, Discriminator(_input_kind), UNION]


class ReplyConfig(Config):
    """What a session sets for all its responses, and a response for itself."""

    instructions: str = ""
    output_modalities: Annotated[common.Modalities | None, _EMPTY_IS_ABSENT] = None
    audio: ResponseAudio = ResponseAudio()
    max_output_tokens: Annotated[Count | Literal["inf"], UNION] = "inf"
    temperature: Annotated[Number, Range(*RANGES["temperature"])] | None = None
    seed: common.Seed | None = None
    tools: Items[FlatTool] = Field(default=[])
    tool_choice: FlatToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()


class SessionConfig(ReplyConfig):
    nullable = ("include", "tracing")
    type: Literal["realtime", "transcription"] = "realtime"
    model: str = ""
    audio: SessionAudio = SessionAudio()
    truncation: Annotated[Literal["auto", "disabled"] | RetentionRatio, UNION] = "auto"
    include: _Hint = None
    tracing: _Hint = None
    # A client may send back the session that it was shown.
    id: Ignored = None
    object: Ignored = None
    expires_at: Annotated[Ignored, _NOT_SHOWN] = None


class ResponseConfig(ReplyConfig):
    conversation: Literal["auto", "none"] = "auto"
    metadata: Annotated[dict[Any, str], Field(fail_fast=True)] | None = None
    input: Items[InputItem] | None = None


class EventId(pydantic.BaseModel, strict=True, str_min_length=0):
    """Read first, so that an error in the rest of the event can name it."""

    event_id: str | None = None


class _Event(Schema):
    event_id: str | None = None
    extra_body: dict[Any, Any] | None = None


class AudioAppend(_Event):
    type: Literal["input_audio_buffer.append"]
    audio: str


class SessionUpdate(_Event):
    type: Literal["session.update"]
    session: SessionConfig


class AudioCommand(_Event):
    type: Literal["input_audio_buffer.commit", "input_audio_buffer.clear", "output_audio_buffer.clear"]


class ItemCreate(_Event):
    type: Literal["conversation.item.create"]
    item: NewItem
    previous_item_id: str | None = None


class ItemCommand(_Event):
    type: Literal["conversation.item.retrieve", "conversation.item.delete"]
    item_id: str


class ItemTruncate(_Event):
    type: Literal["conversation.item.truncate"]
    item_id: str
    content_index: Annotated[Integer, Range(0, 0)] = 0
    audio_end_ms: Unsigned


class ResponseCreate(_Event):
    type: Literal["response.create"]
    response: ResponseConfig = ResponseConfig()


class ResponseCancel(_Event):
    type: Literal["response.cancel"]
    response_id: str = ""


_ItemEvent = ItemCreate | ItemCommand | ItemTruncate
ClientEvent = AudioAppend | AudioCommand | SessionUpdate | _ItemEvent | ResponseCreate | ResponseCancel
CLIENT_EVENT = TypeAdapter[ClientEvent](Annotated[ClientEvent, Field(discriminator="type"), UNION])
