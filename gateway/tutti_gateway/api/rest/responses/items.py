"""The items of a conversation: what the API shows of each, and what the model reads."""

import uuid
from dataclasses import dataclass

from tutti.v1.prompt_pb2 import Message, Part, ToolCall
from tutti_gateway.api.encoding import Json, to_json
from tutti_gateway.api.rest.chat.prompt import fill_inline_audio, fill_url, role_for_prompt
from tutti_gateway.api.schemas.media_options import collect_options, merge_options
from tutti_gateway.api.schemas.text import responses

_ID_PREFIXES = {"message": "msg", "function_call": "fc", "function_call_output": "fco", "reasoning": "rs"}
# Roughly Python's memory overhead for one item.
_OVERHEAD_BYTES = 512


@dataclass(frozen=True, eq=False)
class Item:
    """Both forms are serialized, so that the store can count its memory."""

    id: str
    json: str
    # A Message. It is empty for reasoning, which the model is not shown again.
    message: bytes
    # Whether the gateway made its id. Only then can no other client's item have the same.
    has_own_id: bool
    # Once it is stored: the content of each of the message's media.
    files: tuple[bytes | bytearray, ...] = ()

    @property
    def size(self) -> int:
        return _OVERHEAD_BYTES + len(self.json) + len(self.message) + sum(map(len, self.files))


def new_id(kind: str) -> str:
    return f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}"


def output_item(shown: Json) -> Item:
    message = Message()
    if shown["type"] == "message":
        message = Message(role="assistant", parts=[Part(text=part["text"]) for part in shown["content"]])
    elif shown["type"] == "function_call":
        message = _call(shown["call_id"], shown["name"], shown["arguments"])
    return Item(shown["id"], to_json(shown), message.SerializeToString(), has_own_id=True)


def input_item(given: responses.NewItem, path: str) -> Item:
    message, shown = _read(given, path)
    item_id = given.id or new_id(given.type)
    shown = {"id": item_id, "type": given.type, "status": "completed", **shown}
    return Item(item_id, to_json(shown), message.SerializeToString(), has_own_id=not given.id)


def _read(given: responses.NewItem, path: str) -> tuple[Message, Json]:
    if given.type == "message":
        message = Message(role=role_for_prompt(given.role))
        content = _add_content(message, given.content, f"{path}.content")
        return message, {"role": given.role, "content": content}
    if given.type == "function_call":
        shown = given.model_dump(include={"call_id", "name", "arguments"})
        return _call(given.call_id, given.name, given.arguments), shown
    if given.type == "function_call_output":
        message = Message(role="tool", tool_call_id=given.call_id)
        parts = _add_content(message, given.output, f"{path}.output")
        return message, {
            "call_id": given.call_id,
            "output": given.output if isinstance(given.output, str) else parts,
        }
    return Message(), {"summary": []}


def _call(call_id: str, name: str, arguments: str) -> Message:
    return Message(role="assistant", tool_calls=[ToolCall(id=call_id, name=name, arguments=arguments)])


def _add_content(message: Message, content: responses.Content, path: str) -> list[Json]:
    """Returns the parts as they are shown."""
    parts = [responses.ItemText(type="input_text", text=content)] if isinstance(content, str) else content
    return [_add_part(message, part, f"{path}[{n}]") for n, part in enumerate(parts)]


def _add_part(message: Message, given: responses.ItemPart, path: str) -> Json:
    part = message.parts.add()
    if given.type == "input_image":
        fill_url(part, "image_url", given.image_url, path)
        if options := merge_options({}, collect_options((given, f"{path}.")), is_video=False):
            part.media.options.CopyFrom(options)
        return {"type": given.type, "detail": given.detail, "image_url": _shown_url(given.image_url)}
    if given.type == "input_audio":
        if given.input_audio:
            fill_inline_audio(part, given.input_audio, path)
        else:
            fill_url(part, "audio_url", given.audio_url, path)
        return {"type": given.type, "audio_url": _shown_url(given.audio_url)}
    part.text = given.refusal if given.type == "refusal" else given.text
    if message.role == "assistant":
        return {"type": "output_text", "text": part.text, "annotations": []}
    return {"type": "input_text", "text": part.text}


def _shown_url(url: str) -> str | None:
    """A `data:` URL no longer holds its file, but a key to it that no client may see."""
    return url if url and url[:5].lower() != "data:" else None
