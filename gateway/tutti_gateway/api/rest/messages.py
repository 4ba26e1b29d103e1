"""OpenAI's `messages` as a Prompt."""

from tutti.errors import quoted
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_VIDEO
from tutti_gateway.api.rest.fields import Fields, invalid, unsupported
from tutti_gateway.api.rest.media_options import Options, item_options, request_options
from tutti_gateway.api.rest.tools import read_call
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.media.fetch import decode_base64

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_URL_PARTS = {"audio_url": MODALITY_AUDIO, "image_url": MODALITY_IMAGE, "video_url": MODALITY_VIDEO}
_PART_TYPES = ("text", "input_audio", *_URL_PARTS)


def read_prompt(body: Fields, transcripts: Transcripts, tools: list[str]) -> Prompt:
    options = request_options(body)
    messages = [_message(Fields(*item), transcripts, options) for item in body.items("messages")]
    return Prompt(messages=messages, tools=tools, enable_thinking=_enable_thinking(body))


def _enable_thinking(body: Fields) -> bool | None:
    template = body.child("chat_template_kwargs")
    enabled = template.get("enable_thinking", bool)
    template.finish()
    effort = body.get("reasoning_effort", str)
    if effort not in (None, "none"):
        raise unsupported("reasoning_effort", 'Leave it out, or set it to "none".')
    if effort and enabled:
        raise invalid("reasoning_effort", "contradicts chat_template_kwargs.enable_thinking. Give one.")
    return False if effort else enabled


def _message(turn: Fields, transcripts: Transcripts, options: Options) -> Message:
    message = Message(role=_ROLES[turn.choice("role", _ROLES) or turn.require("role", str)])
    has_content = turn.holds("content")
    if turn.holds("content", list):
        message.parts.extend(_part(Fields(*item), options) for item in turn.items("content"))
    elif text := turn.text("content"):
        message.parts.add(text=text)
    if message.role == "tool":
        message.tool_call_id = turn.require("tool_call_id", str)
    elif message.role == "assistant":
        message.tool_calls.extend(read_call(Fields(*item)) for item in turn.items("tool_calls"))
        if turn.holds("audio") and not message.parts:
            message.parts.add(text=_spoken_words(turn.child("audio"), transcripts))
        # Clients send a reply back as it came. A model is not shown its earlier thinking.
        turn.skip("audio", "reasoning_content")
    turn.skip("name", "annotations")
    turn.finish({"tool_calls": ([],), "refusal": ("",)})
    if not (has_content or message.parts or message.tool_calls):
        raise invalid(turn.param("content"), "is missing. Give a string or a list of parts.")
    return message


def _spoken_words(audio: Fields, transcripts: Transcripts) -> str:
    if (text := audio.get("transcript", str)) is not None:
        return text
    audio_id = audio.require("id", str)
    if (text := transcripts.find(audio_id)) is None:
        raise invalid(
            audio.param("id"),
            f"{quoted(audio_id)} is unknown or has expired. Send that reply's words as `content`.",
            "audio_not_found",
        )
    return text


def _part(part: Fields, options: Options) -> Part:
    kind = part.choice("type", _PART_TYPES) or part.require("type", str)
    if kind == "text":
        read = Part(text=part.require("text", str))
    elif kind == "input_audio":
        read = Part(media=_inline_audio(part.child(kind)))
    else:
        read = Part(media=_linked_media(part, kind, options))
    # Hints for other servers' caches.
    part.skip("uuid", "cache_control", "prompt_cache_breakpoint")
    part.finish()
    return read


def _inline_audio(audio: Fields) -> Media:
    data = decode_base64(audio.require("data", str), audio.param("data"))
    if not data:
        raise invalid(audio.param("data"), "is empty. Give the audio file's bytes as base64.")
    audio.skip("format")  # The bytes tell it.
    audio.finish()
    return Media(modality=MODALITY_AUDIO, data=data)


def _linked_media(part: Fields, kind: str, shared: Options) -> Media:
    url = part.get(kind, str) if part.holds(kind, str) else None
    source = part.child(kind)
    url = source.require("url", str) if url is None else url
    if not url:
        raise invalid(part.param(kind), "has an empty URL. Give an http:, https:, data: or file: URL.")
    modality = _URL_PARTS[kind]
    is_seen = modality != MODALITY_AUDIO
    options = item_options(shared, part, source, modality == MODALITY_VIDEO) if is_seen else None
    source.finish()
    return Media(modality=modality, url=url, options=options)
