"""Converts a chat completion request to a ChatStart, and decides the shape of its response."""

from dataclasses import dataclass

from tutti import sampling
from tutti.errors import InvalidRequestError
from tutti.v1.gateway_pb2 import ChatStart, SpeechOptions
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT, Notice, Sampling
from tutti_gateway.api.rest.chat.prompt import fill_prompt
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.api.schemas.errors import NOT_SUPPORTED, invalid
from tutti_gateway.api.schemas.text import chat
from tutti_gateway.api.schemas.text.tools import tool_choice_for_prompt
from tutti_gateway.media.audio_encoder import format_name

_STAGES = ("thinker", "talker", "code2wav")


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
    start = ChatStart(model=body.model, modalities=modalities, sampling=thinker, speech=speech, n=body.n)
    start.include_progress = body.include_progress
    fill_prompt(start.prompt, body, transcripts)
    start.prompt.reasoning_effort = body.reasoning_effort
    start.prompt.tool_choice.CopyFrom(tool_choice_for_prompt(body.tool_choice, body.parallel_tool_calls))
    body.constrain(start.prompt, body.response_format, "response_format")
    return ParsedChat(
        start=start,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        include_timings=body.include_timings,
        audio_format=audio_format if speaks else None,
        streams_files=speaks and not body.audio,
        splits_choices=speaks and is_vllm_omni_client and not body.audio,
        notices=_notices(body, speaks),
    )


def _notices(body: chat.ChatRequest, speaks: bool) -> list[Notice]:
    notices = body.ignored_hints()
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
    top_level = body.sampling()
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


def _stage_entry(params: chat.StageSampling | None, prefix: str) -> Sampling:
    entry = params.sampling() if params else Sampling()
    try:
        sampling.check(entry)
    except InvalidRequestError as error:
        # Each of these messages begins with its parameter's name.
        raise InvalidRequestError(prefix + error.message, param=f"{prefix}{error.param}") from None
    return entry
