"""Builds the gateway's gRPC requests from Python values."""

import json
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from tutti.client.constraints import output_format, tool_choice
from tutti.errors import InvalidRequestError, quoted
from tutti.files import media_kind
from tutti.pieces import detach_media, media_of
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.gateway_pb2 import (
    ChatRequest,
    ChatStart,
    GatewayServiceDrawRequest,
    SpeakRequest,
    SpeakStreamRequest,
    SpeechOptions,
    TranscribeRequest,
)
from tutti.v1.prompt_pb2 import Media, MediaOptions, Message, Part, Prompt, Recording
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT, MODALITY_VIDEO, Sampling
from tutti.v1.thinker_pb2 import TokenizeRequest

File = str | os.PathLike[str] | bytes
# A `str` is always text. A file is a `Path`, its bytes, or what `media` gives.
Content = File | Media
# What `turn` gives, or OpenAI's {"role": …, "content": …}.
Turn = Message | Mapping[str, Any]
# Each is the user's turn, or the parts of that turn, or a conversation.
Prompts = Sequence[Content | Turn | Sequence[Content | Turn]]
# Text or token ids, or a list of either.
RawPrompts = str | Sequence[int] | Sequence[str | Sequence[int]]

_MODALITIES = {"audio": MODALITY_AUDIO, "image": MODALITY_IMAGE, "video": MODALITY_VIDEO}


class SpeakOptions(TypedDict, total=False):
    model: str
    voice: str
    speed: float
    seed: int


class GenerateOptions(TypedDict, total=False):
    model: str
    seed: int
    # How many replies. They are the result's `choices`.
    n: int
    # OpenAI's `response_format`, or a pydantic class.
    response_format: Mapping[str, Any] | type
    # vLLM's: one of json, json_object, regex, choice and grammar.
    structured_outputs: Mapping[str, Any]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    # By token id.
    logit_bias: Mapping[int, float] | Mapping[str, float]
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    max_tokens: int
    min_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    logprobs: int


class ChatOptions(SpeakOptions, GenerateOptions, total=False):
    speak: bool
    system: str
    # Earlier turns: a reply's `history`, or what `turn` gives.
    history: Sequence[Message]
    # OpenAI's `tools`.
    tools: Sequence[Mapping[str, Any]]
    # OpenAI's `tool_choice`, or the name of the tool that must be called.
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    enable_thinking: bool
    reasoning_effort: str


class TranscribeOptions(TypedDict, total=False):
    model: str
    language: str
    prompt: str
    temperature: float
    timestamps: bool
    word_timestamps: bool
    translate: bool
    seed: int


class DrawOptions(TypedDict, total=False):
    model: str
    negative_prompt: str
    width: int
    height: int
    steps: int
    guidance_scale: float
    true_cfg_scale: float
    count: int
    seed: int
    format: str


def media(file: File, **options: Any) -> Media:
    """Audio, an image or a video. `options` are the fields of `MediaOptions`, as `fps=1`."""
    data = _read(file)
    if (kind := media_kind(data)) is None:
        name = "The data" if isinstance(file, bytes) else os.fspath(file)
        raise InvalidRequestError(f"{name} is not a sound, a picture or a video. Pass text as a str.")
    return Media(modality=_MODALITIES[kind], data=data, options=MediaOptions(**options) if options else None)


def turn(role: str, *content: Content, tool_call_id: str = "") -> Message:
    """One turn of a conversation, for `history`."""
    return Message(role=role, parts=map(_part, content), tool_call_id=tool_call_id)


def conversation(content: Sequence[Content | Turn], options: ChatOptions) -> list[Message]:
    """`content` is one turn of the user's, or whole turns."""
    turns = list(options.get("history") or ())
    if any(isinstance(item, Message | Mapping) for item in content):
        turns += map(_as_turn, content)
    elif content:
        turns.append(turn("user", *cast(Sequence[Content], content)))
    if options.get("system") is not None:
        turns = [turn("system", options["system"]), *(x for x in turns if x.role != "system")]
    return turns


def prompts_in(content: Sequence[Any]) -> list[Sequence[Content | Turn]] | None:
    """Each prompt's content, if `chat` was given a list. As in vLLM, a list of turns is one prompt."""
    if not any(isinstance(item, list | tuple) for item in content):
        return None
    if len(content) > 1:
        raise TypeError("Give a list of prompts alone. A prompt with several parts is a list inside it.")
    if content[0] and all(isinstance(item, Message | Mapping) for item in content[0]):
        return [content[0]]
    return [item if isinstance(item, list | tuple) else [item] for item in content[0]]


def chat_requests(turns: list[Message], options: ChatOptions) -> list[ChatRequest]:
    given = _known(options, ChatOptions)
    prompt = Prompt(
        messages=turns,
        tools=map(json.dumps, given.get("tools", ())),
        tool_choice=tool_choice(given.get("tool_choice", "auto"), given.get("parallel_tool_calls", True)),
        enable_thinking=given.get("enable_thinking"),
        reasoning_effort=given.get("reasoning_effort", ""),
    )
    start = _chat_start(prompt, given)
    start.speech.CopyFrom(SpeechOptions(voice=given.get("voice", ""), speed=given.get("speed")))
    if given.get("speak", "voice" in given or "speed" in given):
        start.modalities.append(MODALITY_AUDIO)
    pieces = detach_media(media_of(start.prompt))
    return [ChatRequest(start=start), *(ChatRequest(media_piece=piece) for piece in pieces)]


def generate_requests(prompts: RawPrompts, options: GenerateOptions) -> list[list[ChatRequest]]:
    given = _known(options, GenerateOptions)
    items: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    if items and isinstance(items[0], numbers.Integral):
        items = [items]
    raw = (
        Prompt(verbatim=True, **{"text" if isinstance(item, str) else "token_ids": item}) for item in items
    )
    return [[ChatRequest(start=_chat_start(prompt, given))] for prompt in raw]


def tokenize_request(text: str | Sequence[Turn], model: str) -> TokenizeRequest:
    prompt = Prompt(text=text) if isinstance(text, str) else Prompt(messages=map(_as_turn, text))
    return TokenizeRequest(model=model, prompt=prompt)


def _chat_start(prompt: Prompt, given: Mapping[str, Any]) -> ChatStart:
    sampling = {name: given[name] for name in Sampling.DESCRIPTOR.fields_by_name if name in given}
    sampling["logit_bias"] = {int(token): bias for token, bias in given.get("logit_bias", {}).items()}
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    if form := output_format(given.get("response_format"), given.get("structured_outputs", {})):
        prompt.output_format.CopyFrom(form)
    return ChatStart(
        model=given.get("model", ""),
        prompt=prompt,
        modalities=[MODALITY_TEXT],
        sampling=Sampling(**sampling),
        n=given.get("n"),
    )


def speak_request(text: str, options: SpeakOptions) -> SpeakRequest:
    given = _known(options, SpeakOptions)
    sampling = Sampling(seed=given.pop("seed", None))
    model = given.pop("model", "")
    return SpeakRequest(model=model, text=text, speech=SpeechOptions(talker_sampling=sampling, **given))


def speak_stream_start(options: SpeakOptions) -> SpeakStreamRequest:
    return SpeakStreamRequest(start=speak_request("", options))


def transcribe_requests(file: File, options: TranscribeOptions) -> list[TranscribeRequest]:
    sound = Media(modality=MODALITY_AUDIO, data=_read(file))
    start = Recording(media=sound, **_known(options, TranscribeOptions))
    pieces = detach_media([start.media])
    return [TranscribeRequest(start=start), *(TranscribeRequest(media_piece=piece) for piece in pieces)]


def draw_request(prompt: str, options: DrawOptions) -> GatewayServiceDrawRequest:
    given = _known(options, DrawOptions)
    model, kind = given.pop("model", ""), given.pop("format", "")
    return GatewayServiceDrawRequest(model=model, format=kind, start=DrawStart(prompt=prompt, **given))


def _known(options: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Python does not check a TypedDict's keys, and a misspelt option must not be ignored."""
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"There is no option {min(unknown)}. Choose from: {', '.join(kind.__annotations__)}.")
    return {name: value for name, value in options.items() if value is not None}


def _as_turn(given: object) -> Message:
    match given:
        case Message():
            return given
        case {"role": str(role), "content": str(text), **rest} if not rest:
            return turn("system" if role == "developer" else role, text)
    raise TypeError(f"{quoted(given)} is not a turn. Give a role with text as its content, or use `turn`.")


def _part(content: Content) -> Part:
    if isinstance(content, str):
        return Part(text=content)
    if isinstance(content, list | tuple):
        raise TypeError("Only `chat` takes a list of prompts. Give the parts of one prompt as arguments.")
    return Part(media=content if isinstance(content, Media) else media(content))


def _read(file: File) -> bytes:
    return file if isinstance(file, bytes) else Path(file).expanduser().read_bytes()
