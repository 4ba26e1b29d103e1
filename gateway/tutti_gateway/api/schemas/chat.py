"""The body of POST /v1/chat/completions."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tutti.sampling import MAX_LOGPROBS, RANGES
from tutti_gateway.api.schemas import common
from tutti_gateway.api.schemas.base import OR_EMPTY, OR_NO_ITEMS, UNION, Items, OpenSchema, Schema, about
from tutti_gateway.api.schemas.errors import FieldError
from tutti_gateway.api.schemas.fields import AnyHint, Count, Hint, Ignored, Integer, Number, Only, Range, Rule, Unsigned
from tutti_gateway.api.schemas.media_options import Detail, ImageOptions, VideoOptions

# `tutti.sampling.check` checks these ranges.
_IN_RANGE = {name: Rule(minimum=low, maximum=high) for name, (low, high) in RANGES.items()}
_UNLESS_CONTENT = common.ignored_if(lambda message: message.get("content"))


class MediaUrl(Schema):
    url: str = Field(description="A `data:`, `http:`, `https:` or `file:` URL.")


class ImageUrl(Detail, ImageOptions, MediaUrl): ...


class VideoUrl(Detail, VideoOptions, MediaUrl): ...


class InputAudio(Schema):
    data: Annotated[str, Rule(contentEncoding="base64")]
    format: Ignored = None  # It is detected from the bytes.


class _Part(Schema):
    # These are for other servers' caches.
    uuid: Ignored = None
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


class TextPart(_Part):
    type: Literal["text"]
    text: str


class InputAudioPart(_Part):
    type: Literal["input_audio"]
    input_audio: Annotated[InputAudio, OR_EMPTY]


class AudioUrlPart(_Part):
    type: Literal["audio_url"]
    audio_url: Annotated[MediaUrl | str, UNION, OR_EMPTY]


# Clients put media options beside the `url`, or beside the part's `type`.
class ImageUrlPart(ImageOptions, _Part):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl | str, UNION, OR_EMPTY]


class VideoUrlPart(VideoOptions, _Part):
    type: Literal["video_url"]
    video_url: Annotated[VideoUrl | str, UNION, OR_EMPTY]


ContentPart = Annotated[
    TextPart | InputAudioPart | AudioUrlPart | ImageUrlPart | VideoUrlPart, Field(discriminator="type"), UNION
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
    reasoning_content: Ignored = None  # A model is not shown its earlier reasoning.


class ToolMessage(_Message):
    role: Literal["tool"]
    tool_call_id: str


ChatMessage = Annotated[InputMessage | AssistantMessage | ToolMessage, Field(discriminator="role"), UNION]


class SamplingParams(Schema):
    """A field with the name of one in the `Sampling` message is copied to it."""

    temperature: Annotated[Number, _IN_RANGE["temperature"]] | None = about(
        "0 always takes the likeliest token."
    )
    top_p: Annotated[Number, _IN_RANGE["top_p"]] | None = None
    top_k: Annotated[Integer, Range(-1, 2**32 - 1)] | None = about("0 or -1 is off.")
    repetition_penalty: Annotated[Number, _IN_RANGE["repetition_penalty"]] | None = None
    presence_penalty: Annotated[Number, _IN_RANGE["presence_penalty"]] | None = None
    frequency_penalty: Annotated[Number, _IN_RANGE["frequency_penalty"]] | None = None
    max_tokens: Count | None = about("The older name of `max_completion_tokens`.")
    max_completion_tokens: Count | None = None
    min_tokens: Unsigned | None = None
    seed: common.Seed | None = None
    stop: Annotated[str | Items[str], UNION] | None = None
    stop_token_ids: Items[Unsigned] | None = None
    ignore_eos: bool | None = None
    n: Annotated[object, Only(1)] = None
    best_of: Annotated[object, Only(1)] = None
    min_p: Annotated[object, Only(0)] = None
    logit_bias: Annotated[object, Only({})] = None
    skip_special_tokens: Annotated[object, Only(True)] = None
    include_stop_str_in_output: Annotated[object, Only(False)] = None

    @model_validator(mode="after")
    def _check_max_tokens(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise FieldError("differs from max_completion_tokens. Give one of them.", at=("max_tokens",))
        return self


class StageSampling(SamplingParams):
    detokenize: Annotated[object, Only(True, False)] = about("The thinker's must be true.", True)


class ToolFunction(common.Function, OpenSchema):
    strict: bool = False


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


class ChatRequest(SamplingParams, common.JsonRequest):
    messages: Annotated[Items[ChatMessage], OR_NO_ITEMS, Rule(minItems=1)]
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
    tools: Items[Tool] = Field(default=[])
    tool_choice: common.ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    reasoning_effort: Annotated[str, Only("none")] | None = about("Turns thinking off.")
    mm_processor_kwargs: VideoOptions = about("For each image and video.", VideoOptions())
    use_audio_in_video: bool | None = about("The same as in `mm_processor_kwargs`.")
    include_timings: bool = about("Adds `timings` and `transcripts` to the reply.", False)
    include_progress: bool = about("Adds chunks with `loading` to a stream, while a model loads.", False)
    functions: Annotated[object, Only([])] = None
    function_call: Annotated[object, Only("none", "auto")] = None
    response_format: Annotated[object, Only({"type": "text"})] = None
    verbosity: Annotated[object, Hint("medium")] = None
    echo: Annotated[object, Only(False)] = None
    add_generation_prompt: Annotated[object, Only(True)] = None
    user: Ignored = None
    metadata: Ignored = None
    store: Ignored = None
    service_tier: Annotated[object, Hint("auto", "default")] = None
    prediction: AnyHint = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    request_id: Ignored = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("needs logprobs. Set logprobs to true.", at=("top_logprobs",))
        if self.reasoning_effort and self.chat_template_kwargs.enable_thinking:
            problem = "contradicts chat_template_kwargs.enable_thinking. Give one."
            raise FieldError(problem, at=("reasoning_effort",))
        if len({self.audio.voice if self.audio else "", self.voice, self.speaker} - {""}) > 1:
            raise FieldError(
                "is given more than once (audio.voice, voice, speaker). Give one.", at=("voice",)
            )
        return self
