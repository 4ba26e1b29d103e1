"""The items of a conversation: from a client's JSON, back to JSON, and into a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt, ToolCall
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, Modality
from tutti_gateway.api.realtime.audio_formats import Decoder, seconds_in
from tutti_gateway.api.realtime.event_sender import new_id
from tutti_gateway.api.realtime.input_audio_buffer import MAX_TURN_MS
from tutti_gateway.api.realtime.options import Options
from tutti_gateway.api.realtime.playback_position import PlaybackPosition
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.realtime.user_audio import AudioClip
from tutti_gateway.api.rest.exchange import Json
from tutti_gateway.api.rest.fields import Fields, invalid, parse_json
from tutti_gateway.api.rest.media_options import item_options
from tutti_gateway.media.fetch import decode_base64
from tutti_gateway.pipeline import validation

NO_SPEECH = "no_speech"
MAX_ID_LENGTH = 256
_PART_TYPES = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}

Content = str | AudioClip | Media


@dataclass(frozen=True)
class Item:
    """Never changed, only replaced: a reply that was begun early holds while its items are still the same."""

    id: str
    # A message's, "assistant" for a call, and "tool" for a call's output.
    role: str
    content: tuple[Content, ...] = ()
    # The call that it is, or that it answers.
    call: ToolCall | None = None
    playback: PlaybackPosition | None = None
    status: str = "completed"

    @property
    def clips(self) -> list[tuple[int, AudioClip]]:
        return [(index, part) for index, part in enumerate(self.content) if isinstance(part, AudioClip)]

    def size(self) -> int:
        return sum(map(_size, self.content)) + (self.call.ByteSize() if self.call else 0)

    def json(self) -> Json:
        head = {"id": self.id, "object": "realtime.item", "status": self.status}
        if self.call is None:
            return {**head, "type": "message", "role": self.role, "content": [*map(self._json, self.content)]}
        head["call_id"] = self.call.id
        if self.role == "tool":
            return {**head, "type": "function_call_output", "output": self.content[0]}
        return {**head, "type": "function_call", "name": self.call.name, "arguments": self.call.arguments}

    def _json(self, part: Content) -> Json:
        if isinstance(part, AudioClip):
            return {"type": "input_audio", "transcript": part.transcript}
        if isinstance(part, Media):
            return {"type": "input_image"}
        if self.playback:
            return {"type": "output_audio", "transcript": part}
        return {"type": "output_text" if self.role == "assistant" else "input_text", "text": part}


def _size(part: Content) -> int:
    if isinstance(part, AudioClip):
        return len(part.file)
    return len(part) if isinstance(part, str) else part.ByteSize()


async def messages_of(items: Sequence[Item]) -> list[Message]:
    messages: list[Message] = []
    for item in items:
        parts = [await _part(part, is_last=item is items[-1]) for part in item.content]
        parts = [part for part in parts if part.text or part.HasField("media")]
        if item.call and item.role == "tool":
            messages.append(Message(role="tool", parts=parts, tool_call_id=item.call.id))
        elif item.call:
            if not messages or messages[-1].role != "assistant":
                messages.append(Message(role="assistant"))
            messages[-1].tool_calls.append(item.call)
        elif parts:
            messages.append(Message(role=item.role, parts=parts))
    if items and items[-1].clips and not (messages and messages[-1].role in ("user", "tool")):
        raise InvalidRequestError("No words were heard in the turn. Check the microphone.", code=NO_SPEECH)
    return messages


async def _part(part: Content, is_last: bool) -> Part:
    if isinstance(part, AudioClip):
        return await part.part(is_needed=is_last)
    return Part(text=part) if isinstance(part, str) else Part(media=part)


def check_takes(modality: Modality.ValueType, tasks: SessionTasks, param: str) -> None:
    prompt = Prompt(messages=[Message(parts=[Part(media=Media(modality=modality))])])
    try:
        validation.check_prompt(prompt, tasks.gateway.stages.known("thinker"))
    except InvalidRequestError as error:
        raise InvalidRequestError(error.message, param=param, code=error.code) from None


def read_item(fields: Fields, options: Options, tasks: SessionTasks) -> Item:
    kind = fields.choice("type", ("message", "function_call", "function_call_output")) or "message"
    item_id = fields.text("id") or new_id("item")
    if len(item_id) > MAX_ID_LENGTH:
        raise invalid(fields.param("id"), f"has more than {MAX_ID_LENGTH} characters. Shorten it.")
    if kind == "function_call":
        item = Item(item_id, "assistant", call=_call(fields))
    elif kind == "function_call_output":
        answered = ToolCall(id=fields.require("call_id", str))
        item = Item(item_id, "tool", (fields.require("output", str),), answered)
    else:
        role = fields.choice("role", _PART_TYPES) or fields.require("role", str)
        content = tuple(_content(Fields(*part), role, options, tasks) for part in fields.items("content"))
        if not content:
            raise invalid(fields.param("content"), "is empty. Give a list of parts.")
        item = Item(item_id, role, content)
    fields.skip("object", "status")
    fields.finish()
    return item


def _call(fields: Fields) -> ToolCall:
    """Checked now, since a bad one in the history would fail every later reply."""
    arguments = fields.require("arguments", str)
    try:
        is_object = isinstance(parse_json(arguments.encode()), dict)
    except InvalidRequestError:
        is_object = False
    if not is_object:
        raise invalid(fields.param("arguments"), "must hold a JSON object.")
    call_id = fields.text("call_id") or new_id("call")
    return ToolCall(id=call_id, name=fields.require("name", str), arguments=arguments)


def _content(part: Fields, role: str, options: Options, tasks: SessionTasks) -> Content:
    kind = part.choice("type", _PART_TYPES[role]) or part.require("type", str)
    content: Content
    if kind == "input_image":
        content = _picture(part, tasks)
    elif kind == "input_audio" and not (part.holds("transcript") and not part.holds("audio")):
        content = _clip(part, options, tasks)
    else:
        content = part.require("text" if kind.endswith("text") else "transcript", str)
    if kind.endswith("audio"):
        part.skip("audio", "transcript")
    part.finish()
    return content


def _clip(part: Fields, options: Options, tasks: SessionTasks) -> AudioClip:
    param = part.param("audio")
    check_takes(MODALITY_AUDIO, tasks, param)
    data = decode_base64(part.require("audio", str), param)
    if not 1 <= seconds_in(data, options.input_format) * 1000 <= MAX_TURN_MS:
        raise invalid(param, f"must hold from 1 ms to {MAX_TURN_MS // 60_000} minutes of sound.")
    return AudioClip(Decoder(options.input_format).decode(data), tasks, options.transcription)


def _picture(part: Fields, tasks: SessionTasks) -> Media:
    param = part.param("image_url")
    check_takes(MODALITY_IMAGE, tasks, param)
    url = part.require("image_url", str)
    if url[:5].lower() != "data:" or not (data := decode_base64(url, param)):
        raise invalid(param, "must be a data: URL that holds the picture in base64.", "invalid_media_url")
    options = item_options({}, Fields({}), part, is_video=False)
    return Media(modality=MODALITY_IMAGE, data=data, options=options)
