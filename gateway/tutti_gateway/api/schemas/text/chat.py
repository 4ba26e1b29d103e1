"""The body of POST /v1/chat/completions."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tutti.sampling import MAX_LOGPROBS
from tutti_gateway.api.schemas import common
from tutti_gateway.api.schemas.base import OR_EMPTY, OR_NO_ITEMS, UNION, Items, OpenSchema, Schema, about
from tutti_gateway.api.schemas.errors import FieldError
from tutti_gateway.api.schemas.fields import AnyHint, Hint, Ignored, Integer, Only, Range, Rule, Unsigned
from tutti_gateway.api.schemas.media_options import Detail, ImageOptions, VideoOptions
from tutti_gateway.api.schemas.text.output_format import Constrained, ResponseFormat
from tutti_gateway.api.schemas.text.sampling import ChoiceCount, SamplingParams
from tutti_gateway.api.schemas.text.tools import ToolChoice

_UNLESS_CONTENT = common.ignored_if(lambda message: message.get("content"))
Effort = Annotated[
    str, Field(max_length=32, description="A hint. `none` and `minimal` turn thinking off, and others on.")
]


class MediaUrl(Schema):
    url: str = Field(description="A `data:`, `http:`, `https:` or `file:` URL.")


class ImageUrl(Detail, ImageOptions, MediaUrl): ...


class VideoUrl(Detail, VideoOptions, MediaUrl): ...


class InputAudio(Schema):
    data: Annotated[str, Rule(contentEncoding="base64")]
    format: Ignored = None  # It is detected from the bytes.


class CacheMarks(Schema):
    """A content part's fields for other servers' caches."""

    uuid: Ignored = None
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


class TextPart(CacheMarks):
    type: Literal["text"]
    text: str


class RefusalPart(CacheMarks):
    type: Literal["refusal"]
    refusal: str


class InputAudioPart(CacheMarks):
    type: Literal["input_audio"]
    input_audio: Annotated[InputAudio, OR_EMPTY]


class AudioUrlPart(CacheMarks):
    type: Literal["audio_url"]
    audio_url: Annotated[MediaUrl | str, UNION, OR_EMPTY]


# Clients put media options beside the `url`, or beside the part's `type`.
class ImageUrlPart(ImageOptions, CacheMarks):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl | str, UNION, OR_EMPTY]


class VideoUrlPart(VideoOptions, CacheMarks):
    type: Literal["video_url"]
    video_url: Annotated[VideoUrl | str, UNION, OR_EMPTY]


ContentPart = Annotated[
    TextPart | RefusalPart | InputAudioPart | AudioUrlPart | ImageUrlPart | VideoUrlPart,
    Field(discriminator="type"),
    UNION,
]


class CalledFunction(Schema):
    name: str
    arguments: str = ""
    parsed_arguments: Ignored = None  # The SDK's stream helper adds this, and `index` below.


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: Annotated[CalledFunction, OR_EMPTY]
    index: Ignored = None


class EarlierAudio(OpenSchema):
    transcript: str | None = None
    id: Annotated[str | None, common.ignored_if(lambda audio: audio.get("transcript") is not None)] = None


class _Message(Schema):
    content: Annotated[str | Items[ContentPart], UNION] | None = None
    tool_calls: Annotated[object, Only([])] = None
    refusal: Annotated[object, Only("")] = None
    name: Ignored = None
    annotations: Ignored = None


class InputMessage(_Message):
    role: Literal["system", "developer", "user"]


class AssistantMessage(_Message):
    role: Literal["assistant"]
    tool_calls: Items[ToolCall] = Field(default=[])
    audio: Annotated[EarlierAudio | None, _UNLESS_CONTENT] = about("A spoken reply, in place of `content`.")
    refusal: str = about("In place of `content`.", "")
    # A model is not shown its earlier reasoning.
    reasoning_content: Ignored = None
    reasoning: Ignored = None
    # The SDK's `parse` and LiteLLM add these to a reply, which is then sent back.
    parsed: Ignored = None
    provider_specific_fields: Ignored = None


class ToolMessage(_Message):
    role: Literal["tool"]
    tool_call_id: str


ChatMessage = Annotated[InputMessage | AssistantMessage | ToolMessage, Field(discriminator="role"), UNION]


class StageSampling(SamplingParams):
    detokenize: Annotated[object, Only(True, False)] = about("The thinker's must be true.", True)


class ToolFunction(common.Function, OpenSchema): ...


class Tool(common.Tool):
    function: Annotated[ToolFunction, OR_EMPTY]


class ReplyAudio(Schema):
    voice: common.Voice = ""
    format: common.AudioFormat = "wav"
    speed: common.Speed | None = None


class StreamOptions(Schema):
    include_usage: bool = about("Adds a last chunk with `usage` and no choices.", False)
    continuous_usage_stats: Annotated[object, Only(False)] = None
    include_obfuscation: Ignored = None


class TemplateOptions(Schema):
    enable_thinking: bool | None = None


class Bookkeeping(Schema):
    """What OpenAI's clients send about billing, caches and tracing."""

    service_tier: Annotated[object, Hint("auto", "default")] = None
    prompt_cache_retention: Annotated[object, Hint("in_memory", "in-memory")] = None
    prompt_cache_options: Annotated[object, Hint({}, {"mode": "implicit"})] = None
    priority: Annotated[object, Hint(0)] = None
    prompt_cache_key: Ignored = None  # The prefix cache needs no key.
    user: Ignored = None
    safety_identifier: Ignored = None
    request_id: Ignored = None


class Conversation(Schema):
    """The fields that a prompt is made of."""

    messages: Annotated[Items[ChatMessage], OR_NO_ITEMS, Rule(minItems=1)]
    tools: Items[Tool] = Field(default=[])
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    mm_processor_kwargs: VideoOptions = about("For each image and video.", VideoOptions())
    use_audio_in_video: bool | None = about("The same as in `mm_processor_kwargs`.")


class ChatRequest(Bookkeeping, Constrained, Conversation, SamplingParams, common.JsonRequest):
    n: ChoiceCount = about("How many choices, of text only. Choice i has the seed + i.", 1)
    modalities: common.Modalities = about("Text is always sent. Unset: `--default-modalities`.", [])
    audio: ReplyAudio | None = about("Speech without this object is streamed in vLLM-Omni's shape.")
    voice: common.Voice = ""
    speaker: common.Voice = about("Another name for `voice`.", "")
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Range(0, MAX_LOGPROBS)] = 0
    logprob_token_ids: Items[Unsigned] | None = about(
        "`top_logprobs` lists these, in place of the likeliest."
    )
    logprob_tokens: Items[str] | None = about("The same by their text, with and without a leading space.")
    sampling_params_list: Items[StageSampling | None] | None = about("For the thinker, talker and code2wav.")
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort = ""
    include_timings: bool = about("Adds `timings` and `transcripts` to the reply.", False)
    include_progress: bool = about("Adds chunks with `loading` to a stream, while a model loads.", False)
    functions: Annotated[object, Only([])] = None
    function_call: Annotated[object, Only("none", "auto")] = None
    verbosity: Annotated[object, Hint("medium")] = None
    echo: Annotated[object, Only(False)] = None
    add_generation_prompt: Annotated[object, Only(True)] = None
    prediction: AnyHint = None
    metadata: Ignored = None
    store: Ignored = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("needs logprobs. Set logprobs to true.", at=("top_logprobs",))
        if len({self.audio.voice if self.audio else "", self.voice, self.speaker} - {""}) > 1:
            raise FieldError(
                "is given more than once (audio.voice, voice, speaker). Give one.", at=("voice",)
            )
        return self
