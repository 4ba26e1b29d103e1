"""The body of POST /v1/responses, and the queries of the routes under it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tutti.sampling import MAX_LOGPROBS
from tutti_gateway.api.schemas import common
from tutti_gateway.api.schemas.base import UNION, Items, OpenSchema, Schema, about
from tutti_gateway.api.schemas.errors import FieldError
from tutti_gateway.api.schemas.fields import AnyHint, Count, Hint, Ignored, Integer, Only, Range
from tutti_gateway.api.schemas.media_options import Detail, ImageOptions
from tutti_gateway.api.schemas.text import chat
from tutti_gateway.api.schemas.text.output_format import Constrained, PlainFormat, TextFormat
from tutti_gateway.api.schemas.text.sampling import SamplingParams
from tutti_gateway.api.schemas.text.tools import FlatTool, FlatToolChoice

LOGPROBS = "message.output_text.logprobs"
_BY_TYPE = Field(discriminator="type")
# There is no Files API to give one.
_FileId = Annotated[object, Only("")]
_Caller = Annotated[object, Only({"type": "direct"})]


class ItemText(chat.CacheMarks):
    type: Literal["input_text", "output_text"]
    text: str
    # A client sends an earlier reply back as it got it.
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None


class ItemImage(Detail, ImageOptions, chat.CacheMarks):
    type: Literal["input_image"]
    file_id: _FileId = None
    image_url: str


class EncodedAudio(OpenSchema):
    type: Literal["audio/wav", "audio/mpeg", "audio/mp4", "audio/webm", "audio/ogg"]


class ItemAudio(chat.CacheMarks):
    type: Literal["input_audio"]
    file_id: _FileId = None
    audio_url: str = ""
    input_audio: chat.InputAudio | None = about("In place of `audio_url`.")
    format: EncodedAudio | None = about("It is detected from the bytes. Raw PCM is refused.")

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if bool(self.audio_url) == bool(self.input_audio):
            raise FieldError("or input_audio must be given, and only one of them.", at=("audio_url",))
        return self


ItemPart = Annotated[ItemText | ItemImage | ItemAudio | chat.RefusalPart, _BY_TYPE, UNION]
Content = Annotated[str | Items[ItemPart], UNION]


class _Item(Schema):
    id: str = Field(default="", max_length=256)
    status: Ignored = None


class ResponsesMessage(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: Ignored = None


class ResponsesCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    caller: _Caller = None
    parsed_arguments: Ignored = None


class ResponsesCallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Content
    caller: _Caller = None
    name: Ignored = None


class ResponsesReasoning(_Item, OpenSchema):
    """A model is not shown its earlier reasoning."""

    type: Literal["reasoning"]


class ResponsesReference(Schema):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _with_type(item: object) -> object:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return {**item, "type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


NewItem = ResponsesMessage | ResponsesCall | ResponsesCallOutput | ResponsesReasoning
InputItem = Annotated[NewItem | ResponsesReference, _BY_TYPE, UNION, BeforeValidator(_with_type)]


class ResponsesTool(FlatTool):
    output_schema: AnyHint = None
    defer_loading: Annotated[object, Hint(False)] = None
    allowed_callers: Annotated[object, Only(["direct"])] = None
    is_async: Annotated[object, Only(False)] = Field(None, alias="async")


class TextOptions(Schema):
    format: TextFormat = PlainFormat(type="text")
    verbosity: Annotated[object, Hint("medium")] = None


class ReasoningOptions(Schema):
    effort: chat.Effort = ""
    summary: Annotated[object, Hint(note="A reasoning item has the whole text in `content`.")] = None
    generate_summary: AnyHint = None
    context: Annotated[object, Hint("auto")] = None
    mode: Annotated[object, Hint("standard")] = None
    experimental: AnyHint = None


class ResponsesRequest(chat.Bookkeeping, Constrained, SamplingParams, common.JsonRequest):
    input: Annotated[str | Items[InputItem], UNION] = Field(default=[])
    instructions: str | None = about("The system prompt. A later response does not inherit it.")
    previous_response_id: str | None = about("Continues a stored response's conversation.")
    store: bool = about("Keeps the response in this gateway's memory.", True)
    metadata: Annotated[dict[Any, str], Field(fail_fast=True)] = Field(default={})
    max_output_tokens: Count | None = None
    top_logprobs: Annotated[Integer, Range(0, MAX_LOGPROBS)] = 0
    tools: Items[ResponsesTool] = Field(default=[])
    tool_choice: FlatToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: chat.TemplateOptions = chat.TemplateOptions()
    stream_options: Ignored = None  # The last event always has the usage.
    background: Annotated[object, Only(False)] = None
    include: Annotated[Items[str], Hint(LOGPROBS, note=f"Only {LOGPROBS} has.")] = Field(default=[])
    truncation: Annotated[object, Hint("disabled", note="An input that is too long is refused.")] = None
    context_management: AnyHint = None
    max_tool_calls: AnyHint = None
    background_options: AnyHint = None
    storage_routing: AnyHint = None
    access_programs: AnyHint = None
    image: AnyHint = None

    @model_validator(mode="after")
    def _check_max_output_tokens(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens, self.max_output_tokens} - {None}) > 1:
            raise FieldError("differs from max_tokens. Give one of them.", at=("max_output_tokens",))
        return self


class RetrieveQuery(OpenSchema):
    stream: Annotated[object, Only("false")] = None


class ItemListQuery(OpenSchema, strict=False):
    after: str = ""
    limit: Annotated[int, Range(1, 100)] = 20
    order: Literal["asc", "desc"] = "desc"
