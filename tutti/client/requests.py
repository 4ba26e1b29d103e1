"""Builds the gateway's gRPC requests from Python values."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from tutti.errors import InvalidRequestError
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

File = str | os.PathLike[str] | bytes
# A `str` is always text. A file is a `Path`, its bytes, or what `media` gives.
Content = File | Media

_MODALITIES = {"audio": MODALITY_AUDIO, "image": MODALITY_IMAGE, "video": MODALITY_VIDEO}


class SpeakOptions(TypedDict, total=False):
    model: str
    voice: str
    speed: float
    seed: int


class ChatOptions(SpeakOptions, total=False):
    speak: bool
    system: str
    # Earlier turns: a reply's `history`, or what `turn` gives.
    history: Sequence[Message]
    # OpenAI's `tools`.
    tools: Sequence[Mapping[str, Any]]
    enable_thinking: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    max_tokens: int
    min_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    logprobs: int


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


def conversation(content: Sequence[Content], options: ChatOptions) -> list[Message]:
    turns = list(options.get("history") or ())
    if options.get("system") is not None:
        turns = [turn("system", options["system"]), *(x for x in turns if x.role != "system")]
    return [*turns, turn("user", *content)] if content else turns


def chat_requests(turns: list[Message], options: ChatOptions) -> list[ChatRequest]:
    given = _known(options, ChatOptions)
    sampling = {name: given[name] for name in Sampling.DESCRIPTOR.fields_by_name if name in given}
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    speaks = given.get("speak", "voice" in given or "speed" in given)
    tools = map(json.dumps, given.get("tools", ()))
    start = ChatStart(
        model=given.get("model", ""),
        prompt=Prompt(messages=turns, tools=tools, enable_thinking=given.get("enable_thinking")),
        modalities=[MODALITY_TEXT, MODALITY_AUDIO] if speaks else [MODALITY_TEXT],
        sampling=Sampling(**sampling),
        speech=SpeechOptions(voice=given.get("voice", ""), speed=given.get("speed")),
    )
    pieces = detach_media(media_of(start.prompt))
    return [ChatRequest(start=start), *(ChatRequest(media_piece=piece) for piece in pieces)]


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


def _part(content: Content) -> Part:
    if isinstance(content, str):
        return Part(text=content)
    return Part(media=content if isinstance(content, Media) else media(content))


def _read(file: File) -> bytes:
    return file if isinstance(file, bytes) else Path(file).expanduser().read_bytes()
