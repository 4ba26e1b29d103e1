"""The items of a conversation: from a client's JSON, back to JSON, and into a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from tutti.errors import InvalidRequestError
from tutti.sound import MAX_TURN_MS
from tutti.v1.prompt_pb2 import Media, Message, Part, ToolCall
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, Modality
from tutti_gateway.api.encoding import Json
from tutti_gateway.api.realtime.audio.formats import Decoder, is_audio_file
from tutti_gateway.api.realtime.audio.playback_position import PlaybackPosition
from tutti_gateway.api.realtime.audio.user_audio import AudioClip
from tutti_gateway.api.realtime.event_sender import new_id
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.schemas import realtime
from tutti_gateway.api.schemas.errors import invalid, missing
from tutti_gateway.api.schemas.media_options import collect_options, merge_options
from tutti_gateway.media.fetch import decode_base64
from tutti_gateway.pipeline import validation

NO_SPEECH = "no_speech"

Content = str | AudioClip | Media


@dataclass(frozen=True)
class Item:
    """Immutable, so that an early response stays valid as long as its items are the same objects."""

    id: str
    # A message's role, "assistant" for a function call, or "tool" for a call's output.
    role: str
    content: tuple[Content, ...] = ()
    # The function call that this item is, or is the output of.
    call: ToolCall | None = None
    playback: PlaybackPosition | None = None
    status: str = "completed"
    # What the thinker reads if this is a spoken turn that has no words, and no question before it is open.
    if_wordless: str = ""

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
        return part.size
    return len(part) if isinstance(part, str) else part.ByteSize()


async def messages_of(items: Sequence[Item]) -> list[Message]:
    """The prompt for a reply to the last item."""
    messages = await history_of(items, answered=items[-1] if items else None)
    if items and items[-1].clips and not _awaits_reply(messages):
        raise InvalidRequestError("No words were heard in the turn. Check the microphone.", code=NO_SPEECH)
    return messages


async def history_of(items: Sequence[Item], answered: Item | None = None) -> list[Message]:
    """Only a failure to transcribe the item that is `answered` is raised."""
    messages: list[Message] = []
    for item in items:
        parts = [await _part(part, is_needed=item is answered) for part in item.content]
        parts = [part for part in parts if part.text or part.HasField("media")]
        if item.call and item.role == "tool":
            messages.append(Message(role="tool", parts=parts, tool_call_id=item.call.id))
        elif item.call:
            if not messages or messages[-1].role != "assistant":
                messages.append(Message(role="assistant"))
            messages[-1].tool_calls.append(item.call)
        elif parts:
            messages.append(Message(role=item.role, parts=parts))
        elif item.if_wordless and not _awaits_reply(messages):
            messages.append(Message(role=item.role, parts=[Part(text=item.if_wordless)]))
    return messages


def _awaits_reply(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[-1].role in ("user", "tool")


async def _part(part: Content, is_needed: bool) -> Part:
    if isinstance(part, AudioClip):
        return await part.part(is_needed)
    return Part(text=part) if isinstance(part, str) else Part(media=part)


def check_modality(modality: Modality.ValueType, tasks: SessionTasks, param: str) -> None:
    validation.check_input(modality, tasks.model, tasks.gateway.models, param)


def read_item(given: realtime.NewItem, path: str, settings: realtime.AudioInput, tasks: SessionTasks) -> Item:
    item_id = given.id or new_id("item")
    if given.type == "function_call":
        call = ToolCall(id=given.call_id or new_id("call"), name=given.name, arguments=given.arguments)
        return Item(item_id, "assistant", call=call)
    if given.type == "function_call_output":
        return Item(item_id, "tool", (given.output,), ToolCall(id=given.call_id))
    parts = (_content(x, f"{path}.content[{n}].", settings, tasks) for n, x in enumerate(given.content))
    return Item(item_id, given.role, tuple(parts))


def _content(part: realtime.Part, prefix: str, settings: realtime.AudioInput, tasks: SessionTasks) -> Content:
    if isinstance(part, realtime.TextPart):
        return part.text
    if part.type == "input_image":
        return _image(part, prefix, tasks)
    if part.type == "input_audio" and part.audio is not None:
        return _clip(part.audio, f"{prefix}audio", settings, tasks)
    if part.transcript is None:
        raise missing(f"{prefix}audio")
    return part.transcript


def _clip(audio: str, param: str, settings: realtime.AudioInput, tasks: SessionTasks) -> AudioClip:
    check_modality(MODALITY_AUDIO, tasks, param)
    data = decode_base64(audio, param)
    if is_audio_file(data):
        return AudioClip(data, tasks, settings.transcription, is_file=True)
    if not 1 <= len(data) / settings.format.bytes_per_second * 1000 <= MAX_TURN_MS:
        raise invalid(param, f"must hold from 1 ms to {MAX_TURN_MS // 60_000} minutes of sound.")
    decoder = Decoder(settings.format.type, settings.format.sample_rate)
    return AudioClip(decoder.decode(data) + decoder.flush(), tasks, settings.transcription)


def _image(part: realtime.ImagePart, prefix: str, tasks: SessionTasks) -> Media:
    param = f"{prefix}image_url"
    check_modality(MODALITY_IMAGE, tasks, param)
    if part.image_url[:5].lower() != "data:" or not (data := decode_base64(part.image_url, param)):
        raise invalid(param, "must be a data: URL that holds the picture in base64.", "invalid_media_url")
    options = merge_options({}, collect_options((part, prefix)), is_video=False)
    return Media(modality=MODALITY_IMAGE, data=data, options=options)
