"""The body of a chat completion request as a ChatStart, and the shape that its answer should have."""

from dataclasses import dataclass

from tutti import sampling
from tutti.errors import InvalidRequestError
from tutti.v1.gateway_pb2 import ChatStart, SpeechOptions
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT, Notice, Sampling
from tutti_gateway.api.rest.fields import UINT32_MAX, Fields, invalid, typed, whole_number
from tutti_gateway.api.rest.messages import read_prompt
from tutti_gateway.api.rest.tools import read_tools
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.media.audio_encoder import format_name

_STAGES = ("thinker", "talker", "code2wav")
BOOKKEEPING = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
)
NEUTRAL_SAMPLING: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
}
NEUTRAL: dict[str, tuple[object, ...]] = {
    **NEUTRAL_SAMPLING,
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "verbosity": ("medium",),
    "echo": (False,),
    "add_generation_prompt": (True,),
}


@dataclass(frozen=True)
class ChatRequest:
    start: ChatStart
    stream: bool
    include_usage: bool
    include_timings: bool
    # None for a reply without speech.
    audio_format: str | None
    # vLLM-Omni's clients ask for speech with no `audio` object, and read a stream of whole files.
    streams_files: bool
    # In a whole reply they look for speech in a second choice, where no other client would find it.
    splits_choices: bool
    parallel_tool_calls: bool
    notices: list[Notice]


def read_chat_request(raw: bytes, transcripts: Transcripts, speaks_unasked: bool) -> ChatRequest:
    body = Fields.of_body(raw)
    stream = body.get("stream", bool) or False
    modalities = _modalities(body)
    speaks = "audio" in modalities if modalities else speaks_unasked
    is_vllm_omnis = body.holds("sampling_params_list") or modalities == ["audio"]
    has_audio_object = body.holds("audio")
    speech, audio_format = _speech(body)
    thinker, talker, code2wav = _stage_sampling(body)
    speech.talker_sampling.CopyFrom(talker)
    speech.code2wav_sampling.CopyFrom(code2wav)
    # A whole file is made from PCM, once its length is known.
    speech.format = audio_format if stream and has_audio_object else "pcm"
    tools, notices = read_tools(body)
    start = ChatStart(
        model=body.text("model"),
        prompt=read_prompt(body, transcripts, tools),
        modalities=[MODALITY_TEXT, MODALITY_AUDIO] if speaks else [MODALITY_TEXT],
        sampling=thinker,
        speech=speech,
    )
    if not speaks and (has_audio_object or speech.voice):
        unheard = 'There is no speech, since modalities lacks "audio".'
        notices.append(Notice(code="audio_not_requested", message=unheard))
    request = ChatRequest(
        start=start,
        stream=stream,
        include_usage=_includes_usage(body.child("stream_options")),
        include_timings=body.get("include_timings", bool) or False,
        audio_format=audio_format if speaks else None,
        streams_files=speaks and not has_audio_object,
        splits_choices=speaks and is_vllm_omnis and not has_audio_object,
        parallel_tool_calls=body.get("parallel_tool_calls", bool) is not False,
        notices=notices,
    )
    body.skip(*BOOKKEEPING)
    body.finish(NEUTRAL)
    return request


def _modalities(body: Fields) -> list[str]:
    asked = [item for item, _ in body.items("modalities")]
    if any(item not in ("text", "audio") for item in asked):
        raise invalid("modalities", 'may hold only "text" and "audio".', "unsupported_modality")
    return asked


def _speech(body: Fields) -> tuple[SpeechOptions, str]:
    audio = body.child("audio")
    voices = {audio.voice(), body.voice(), body.voice("speaker")} - {""}
    if len(voices) > 1:
        raise invalid("voice", "is given more than once (audio.voice, voice, speaker). Give one.")
    speech = SpeechOptions(voice=next(iter(voices), ""), speed=audio.number("speed"))
    audio_format = format_name(audio.text("format") or "wav", "audio.format")
    audio.finish()
    return speech, audio_format


def _includes_usage(options: Fields) -> bool:
    included = options.get("include_usage", bool) or False
    options.skip("include_obfuscation")
    options.finish({"continuous_usage_stats": (False,)})
    return included


def _stage_sampling(body: Fields) -> list[Sampling]:
    entries = body.items("sampling_params_list")
    if len(entries) > len(_STAGES):
        raise invalid("sampling_params_list", f"has too many entries. The stages are: {', '.join(_STAGES)}.")
    stages = [Sampling() for _ in _STAGES]
    for place, (entry, path) in enumerate(entries):
        fields = Fields({} if entry is None else entry, path)
        stages[place] = _sampling(fields)
        _check_ranges(stages[place], path)
        # Only the thinker has text to detokenize.
        fields.finish({**NEUTRAL_SAMPLING, "detokenize": (True, False) if place else (True,)})
    top_level = _sampling(body)
    for name in set(sampling.given(top_level)) & set(sampling.given(stages[0])):
        if getattr(top_level, name) != getattr(stages[0], name):
            raise invalid(name, "has another value in sampling_params_list[0]. Give it once.")
        top_level.ClearField(name)  # type: ignore[arg-type]
    stages[0].MergeFrom(top_level)
    stages[0].MergeFrom(Sampling(logprobs=_logprobs(body)))
    return stages


def _check_ranges(entry: Sampling, path: str) -> None:
    try:
        sampling.check(entry)
    except InvalidRequestError as error:
        # Each of these messages begins with its parameter's name.
        raise InvalidRequestError(f"{path}.{error.message}", param=f"{path}.{error.param}") from None


def _sampling(fields: Fields) -> Sampling:
    top_k = fields.integer("top_k", low=-1)
    return Sampling(
        temperature=fields.number("temperature"),
        top_k=None if top_k is None else max(top_k, 0),
        top_p=fields.number("top_p"),
        repetition_penalty=fields.number("repetition_penalty"),
        presence_penalty=fields.number("presence_penalty"),
        frequency_penalty=fields.number("frequency_penalty"),
        max_tokens=_max_tokens(fields),
        min_tokens=fields.integer("min_tokens"),
        seed=fields.seed(),
        stop=_stop_strings(fields),
        stop_token_ids=[whole_number(*item, 0, UINT32_MAX) for item in fields.items("stop_token_ids")],
        ignore_eos=fields.get("ignore_eos", bool),
    )


def _max_tokens(fields: Fields) -> int | None:
    older, newer = fields.integer("max_tokens", low=1), fields.integer("max_completion_tokens", low=1)
    if older and newer and older != newer:
        raise invalid(fields.param("max_tokens"), "differs from max_completion_tokens. Give one of them.")
    return newer or older


def _stop_strings(fields: Fields) -> list[str]:
    if fields.holds("stop", list):
        return [typed(item, str, path) for item, path in fields.items("stop")]
    stop = fields.get("stop", str)
    return [stop] if stop else []


def _logprobs(body: Fields) -> int | None:
    wanted, top = body.get("logprobs", bool), body.integer("top_logprobs", high=sampling.MAX_LOGPROBS)
    if top and not wanted:
        raise invalid("top_logprobs", "needs logprobs. Set logprobs to true.")
    return (top or 0) if wanted else None
