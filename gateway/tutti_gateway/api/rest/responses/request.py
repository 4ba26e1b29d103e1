"""Converts a Responses request, with the stored conversation that it continues, to a ChatStart."""

import dataclasses
from collections.abc import Iterator

from tutti.errors import TooLargeError
from tutti.v1.gateway_pb2 import ChatStart
from tutti.v1.prompt_pb2 import Media, Message, Prompt
from tutti.v1.stage_pb2 import MODALITY_TEXT
from tutti_gateway.api.rest.chat.paths import PromptPaths
from tutti_gateway.api.rest.exchange import MAX_BODY_BYTES
from tutti_gateway.api.rest.responses.items import Item, input_item
from tutti_gateway.api.rest.responses.store import ResponseStore, not_found
from tutti_gateway.api.schemas.common import tools_for_prompt
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.parsing import MAX_JSON_BYTES
from tutti_gateway.api.schemas.text.responses import LOGPROBS, ResponsesMessage, ResponsesRequest
from tutti_gateway.api.schemas.text.tools import tool_choice_for_prompt
from tutti_gateway.media.uploads import Uploads


class ResponseInput:
    def __init__(self, body: ResponsesRequest, store: ResponseStore, uploads: Uploads) -> None:
        self.start = _start_without_messages(body)
        self._uploads = uploads
        # Each item, with its media in `start`. The gateway fills those in as it fetches them.
        self._items: list[tuple[Item, list[Media]]] = []
        self._part_paths: dict[str, str] = {}
        self.paths = PromptPaths("input", self._part_paths)
        if body.instructions:
            self.start.prompt.messages.add(role="system").parts.add(text=body.instructions)
        conversation = list(_conversation(body, store))
        _check_size([item for item, _ in conversation])
        for item, path in conversation:
            self._add(item, path)

    def items_to_store(self) -> tuple[Item, ...]:
        """Once the reply has begun. A later turn then fetches no URL again."""
        return tuple(
            dataclasses.replace(item, files=tuple(self._uploads.find(x.data) for x in media))
            if media and not item.files
            else item
            for item, media in self._items
        )

    def _add(self, item: Item, path: str) -> None:
        message, messages = Message.FromString(item.message), self.start.prompt.messages
        media: list[Media] = []
        if message.role:
            if not (messages and _is_same_turn(messages[-1], message)):
                messages.add()
            turn, first_part = messages[-1], len(messages[-1].parts)
            self._name_parts(len(messages) - 1, turn, message, path)
            turn.MergeFrom(message)
            media = [part.media for part in turn.parts[first_part:] if part.HasField("media")]
        for one, file in zip(media, item.files, strict=False):
            one.data, one.url = self._uploads.add(file), ""
        self._items.append((item, media))

    def _name_parts(self, number: int, turn: Message, added: Message, path: str) -> None:
        if not path:
            return
        field = "output" if added.role == "tool" else "content"
        for n in range(len(added.parts)):
            self._part_paths[f"messages[{number}].content[{len(turn.parts) + n}]"] = f"{path}.{field}[{n}]"
        if added.tool_calls:
            self._part_paths[f"messages[{number}].tool_calls[{len(turn.tool_calls)}].function"] = path


def _check_size(items: list[Item]) -> None:
    """A short reference can stand for a large item, so the limits on a body hold for the conversation too."""
    text, total = sum(len(item.message) for item in items), sum(item.size for item in items)
    if text > MAX_JSON_BYTES or total > MAX_BODY_BYTES:
        raise TooLargeError(
            f"With its stored items, the conversation passes {MAX_JSON_BYTES >> 20} MiB of text or "
            f"{MAX_BODY_BYTES >> 20} MiB in all. Send a shorter one as `input`.",
            param="input",
            code="request_too_large",
        )


def _is_same_turn(earlier: Message, later: Message) -> bool:
    """A reply's text and each of its calls are separate items, but a chat template has them in one turn."""
    return earlier.role == later.role == "assistant" and bool(earlier.tool_calls or later.tool_calls)


def _conversation(body: ResponsesRequest, store: ResponseStore) -> Iterator[tuple[Item, str]]:
    """Each item with its path in the request, if it has one."""
    if body.previous_response_id:
        if not (previous := store.find(body.previous_response_id)):
            problem = not_found(body.previous_response_id)
            raise invalid("previous_response_id", problem, "previous_response_not_found")
        yield from ((item, "") for item in previous.items)
    if isinstance(body.input, str):
        yield input_item(ResponsesMessage(role="user", content=body.input), "input"), ""
        return
    for n, given in enumerate(body.input):
        if given.type != "item_reference":
            yield input_item(given, f"input[{n}]"), f"input[{n}]"
        elif item := store.find_item(given.id):
            yield item, ""
        else:
            raise invalid(f"input[{n}].id", not_found(given.id), "item_not_found")


def _start_without_messages(body: ResponsesRequest) -> ChatStart:
    prompt = Prompt(
        tools=tools_for_prompt(body.tools, "tools", "name"),
        tool_choice=tool_choice_for_prompt(body.tool_choice, body.parallel_tool_calls),
        enable_thinking=body.chat_template_kwargs.enable_thinking,
        reasoning_effort=body.reasoning.effort,
    )
    body.constrain(prompt, body.text.format, "text.format")
    sampling = body.sampling()
    if body.max_output_tokens:
        sampling.max_tokens = body.max_output_tokens
    if body.top_logprobs or LOGPROBS in body.include:
        sampling.logprobs = body.top_logprobs
    return ChatStart(model=body.model, prompt=prompt, modalities=[MODALITY_TEXT], sampling=sampling)
