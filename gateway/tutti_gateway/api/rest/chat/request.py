"""Converts a chat completion request to a ChatStart, and decides the shape of its response."""

from dataclasses import dataclass

from tutti import sampling
from tutti.errors import InvalidRequestError, quoted
from tutti.v1.gateway_pb2 import ChatStart, SpeechOptions
from tutti.v1.prompt_pb2 import Message, Part
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT, MODALITY_VIDEO, Notice, Sampling
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.api.schemas import chat
from tutti_gateway.api.schemas.common import tools_for_prompt
from tutti_gateway.api.schemas.errors import NOT_SUPPORTED, invalid, missing
from tutti_gateway.api.schemas.media_options import Options, collect_options, merge_options
from tutti_gateway.media.audio_encoder import format_name
from tutti_gateway.media.fetch import decode_base64

_STAGES = ("thinker", "talker", "code2wav")
_URL_MODALITIES = {"audio_url": MODALITY_AUDIO, "image_url": MODALITY_IMAGE, "video_url": MODALITY_VIDEO}
_SAMPLING_FIELDS = chat.SamplingParams.model_fields.keys() & Sampling.DESCRIPTOR.fields_by_name.keys()


@dataclass(frozen=True)
class ParsedChat:
    start: ChatStart
    stream: bool
    include_usage: bool
    include_timings: bool
    # None for a reply without speech.
    audio_format: str | None
    # vLLM-Omni's clients ask for speech with no `audio` object, and read a stream of whole files.
    streams_files: bool
    # Without a stream, they look for speech in a second choice, where no other client would find it.
    splits_choices: bool
    parallel_tool_calls: bool
    notices: list[Notice]


def read_chat_request(raw: bytes, transcripts: Transcripts, audio_by_default: bool) -> ParsedChat:
    body = chat.ChatRequest.from_json(raw)
    speaks = "audio" in body.modalities if body.modalities else audio_by_default
    is_vllm_omni_client = body.sampling_params_list is not None or body.modalities == ["audio"]
    audio = body.audio or chat.ReplyAudio()
    audio_format = format_name(audio.format or "wav", "audio.format")
    thinker, talker, code2wav = _stage_sampling(body)
    speech = SpeechOptions(
        voice=audio.voice or body.voice or body.speaker,
        speed=audio.speed,
        # A whole file is made from PCM, once its length is known.
        format=audio_format if body.stream and body.audio else "pcm",
        talker_sampling=talker,
        code2wav_sampling=code2wav,
    )
    modalities = [MODALITY_TEXT, MODALITY_AUDIO] if speaks else [MODALITY_TEXT]
    start = ChatStart(model=body.model, modalities=modalities, sampling=thinker, speech=speech)
    start.include_progress = body.include_progress
    _fill_prompt(start, body, transcripts)
    return ParsedChat(
        start=start,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        include_timings=body.include_timings,
        audio_format=audio_format if speaks else None,
        streams_files=speaks and not body.audio,
        splits_choices=speaks and is_vllm_omni_client and not body.audio,
        parallel_tool_calls=body.parallel_tool_calls,
        notices=_notices(body, speaks),
    )


def _notices(body: chat.ChatRequest, speaks: bool) -> list[Notice]:
    notices = body.ignored_hints()
    if body.tool_choice == "auto" and any(tool.function.strict for tool in body.tools):
        message = "A tool is strict, but arguments are not held to its schema. Check them before use."
        notices.append(Notice(code="strict_not_enforced", message=message))
    if not speaks and (body.audio or body.voice or body.speaker):
        message = 'There is no speech, since modalities lacks "audio".'
        notices.append(Notice(code="audio_not_requested", message=message))
    return notices


def _stage_sampling(body: chat.ChatRequest) -> list[Sampling]:
    entries = body.sampling_params_list or []
    if len(entries) > len(_STAGES):
        raise invalid("sampling_params_list", f"has too many entries. The stages are: {', '.join(_STAGES)}.")
    if entries and entries[0] and not entries[0].detokenize:
        problem = f"{NOT_SUPPORTED} Leave it out, or set it to true."
        raise invalid("sampling_params_list[0].detokenize", problem, "unsupported_parameter")
    stages = [_stage_entry(entry, f"sampling_params_list[{n}].") for n, entry in enumerate(entries)]
    stages += [Sampling() for _ in _STAGES[len(stages) :]]
    top_level = _sampling(body)
    for name in set(sampling.given(top_level)) & set(sampling.given(stages[0])):
        if getattr(top_level, name) != getattr(stages[0], name):
            raise invalid(name, "has another value in sampling_params_list[0]. Give it once.")
        top_level.ClearField(name)  # type: ignore[arg-type]
    stages[0].MergeFrom(top_level)
    if body.logprobs:
        stages[0].logprobs = body.top_logprobs
    stages[0].logprob_token_ids.extend(body.logprob_token_ids or ())
    stages[0].logprob_tokens.extend(body.logprob_tokens or ())
    return stages


def _stage_entry(params: chat.SamplingParams | None, prefix: str) -> Sampling:
    entry = _sampling(params) if params else Sampling()
    try:
        sampling.check(entry)
    except InvalidRequestError as error:
        # Each of these messages begins with its parameter's name.
        raise InvalidRequestError(prefix + error.message, param=f"{prefix}{error.param}") from None
    return entry


def _sampling(params: chat.SamplingParams) -> Sampling:
    values = {name: getattr(params, name) for name in _SAMPLING_FIELDS & params.model_fields_set}
    values["max_tokens"] = params.max_completion_tokens or params.max_tokens
    if params.top_k == -1:
        values["top_k"] = 0
    if isinstance(params.stop, str):
        values["stop"] = [params.stop] if params.stop else []
    return Sampling(**values)


def _fill_prompt(start: ChatStart, body: chat.ChatRequest, transcripts: Transcripts) -> None:
    """Fills the messages in place, because protobuf copies a message, with its media, into its parent."""
    tools = tools_for_prompt(body.tools, "tools", "function.name")
    start.prompt.SetInParent()
    start.prompt.tools.extend(tools if body.tool_choice == "auto" else ())
    thinking = False if body.reasoning_effort else body.chat_template_kwargs.enable_thinking
    if thinking is not None:
        start.prompt.enable_thinking = thinking
    options = collect_options((body.mm_processor_kwargs, "mm_processor_kwargs."), (body, ""))
    for n, given in enumerate(body.messages):
        message = start.prompt.messages.add(role="system" if given.role == "developer" else given.role)
        _fill_message(message, given, f"messages[{n}]", options, transcripts)


def _fill_message(
    message: Message, given: chat.ChatMessage, path: str, options: Options, transcripts: Transcripts
) -> None:
    if isinstance(given.content, list):
        for n, part in enumerate(given.content):
            _fill_part(message.parts.add(), part, f"{path}.content[{n}]", options)
    elif given.content:
        message.parts.add(text=given.content)
    if given.role == "tool":
        message.tool_call_id = given.tool_call_id
    elif given.role == "assistant":
        for call in given.tool_calls:
            message.tool_calls.add(id=call.id, name=call.function.name, arguments=call.function.arguments)
        if given.audio and not message.parts:
            message.parts.add(text=_transcript(given.audio, f"{path}.audio.id", transcripts))
    if given.content is None and not (message.parts or message.tool_calls):
        raise invalid(f"{path}.content", "is missing. Give a string or a list of parts.")


def _transcript(audio: chat.EarlierAudio, param: str, transcripts: Transcripts) -> str:
    if audio.transcript is not None:
        return audio.transcript
    if audio.id is None:
        raise missing(param)
    if (text := transcripts.find(audio.id)) is None:
        problem = f"{quoted(audio.id)} is unknown or has expired. Send that reply's words as `content`."
        raise invalid(param, problem, "audio_not_found")
    return text


def _fill_part(part: Part, given: chat.ContentPart, path: str, of_request: Options) -> None:
    if given.type == "text":
        part.text = given.text
    elif given.type == "input_audio":
        param = f"{path}.input_audio.data"
        if not (data := decode_base64(given.input_audio.data, param)):
            raise invalid(param, "is empty. Give the audio file's bytes as base64.")
        part.media.modality, part.media.data = MODALITY_AUDIO, data
    else:
        source, param = getattr(given, given.type), f"{path}.{given.type}"
        url, nested = (source, []) if isinstance(source, str) else (source.url, [(source, f"{param}.")])
        if not url:
            raise invalid(param, "has an empty URL. Give an http:, https:, data: or file: URL.")
        part.media.modality, part.media.url = _URL_MODALITIES[given.type], url
        if given.type != "audio_url":
            of_part = collect_options(*nested, (given, f"{path}."))
            if options := merge_options(of_request, of_part, is_video=given.type == "video_url"):
                part.media.options.CopyFrom(options)
