"""Builds a response's output items from the reply's tokens, and gives the events that describe each step."""

from collections.abc import Iterable

from tutti.v1.prompt_pb2 import ToolCall
from tutti.v1.thinker_pb2 import TextDelta
from tutti_gateway.api.encoding import Json
from tutti_gateway.api.rest.chat.reply_json import logprob_json
from tutti_gateway.api.rest.responses.items import new_id

# An event's type after "response.", and its fields. They refer to items that change, so send each at once.
Events = Iterable[tuple[str, Json]]


class Output:
    def __init__(self) -> None:
        self.items: list[Json] = []
        self.reasoning_tokens = 0
        self._tokens = 0
        # The content part of the last item while that is being written, and its text so far.
        self._part: Json | None = None
        self._texts: list[str] = []
        # Those of the tokens whose text is still held back.
        self._logprobs: list[Json] = []

    def add(self, delta: TextDelta) -> Events:
        self._tokens += 1
        if delta.HasField("logprob"):
            self._logprobs.append(logprob_json(delta))
        if delta.reasoning:
            self.reasoning_tokens = self._tokens
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("message", delta.text)
        for call in delta.tool_calls:
            yield from self._call(call)
        if delta.reasoning or delta.text or delta.tool_calls:
            self._logprobs = []

    def finish(self, status: str) -> Events:
        # An agent's loop ends only at a message, so even an empty reply has one.
        if status == "completed" and all(item["type"] == "reasoning" for item in self.items):
            yield from self._open("message")
        yield from self._close(status)

    def _write(self, kind: str, text: str) -> Events:
        if self._part is None or self.items[-1]["type"] != kind:
            yield from self._open(kind)
        assert self._part is not None
        self._texts.append(text)
        fields = {**self._place(), "content_index": 0, "delta": text}
        if kind == "message":
            self._part["logprobs"] += self._logprobs
            fields["logprobs"] = self._logprobs
        yield f"{self._part['type']}.delta", fields

    def _open(self, kind: str) -> Events:
        if kind == "message":
            yield from self._begin_item(kind, role="assistant", content=[])
            self._part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            yield from self._begin_item(kind, summary=[], content=[])
            self._part = {"type": "reasoning_text", "text": ""}
        self.items[-1]["content"].append(self._part)
        yield "content_part.added", {**self._place(), "content_index": 0, "part": self._part}

    def _close(self, status: str) -> Events:
        if (part := self._part) is None:
            return
        part["text"], self._part, self._texts = "".join(self._texts), None, []
        place = {**self._place(), "content_index": 0}
        yield (
            f"{part['type']}.done",
            place | {name: part[name] for name in ("text", "logprobs") if name in part},
        )
        yield "content_part.done", {**place, "part": part}
        yield from self._end_item(status)

    def _call(self, call: ToolCall) -> Events:
        yield from self._begin_item("function_call", call_id=call.id, name=call.name, arguments="")
        self.items[-1]["arguments"] = call.arguments
        yield "function_call_arguments.delta", {**self._place(), "delta": call.arguments}
        yield (
            "function_call_arguments.done",
            {**self._place(), "name": call.name, "arguments": call.arguments},
        )
        yield from self._end_item("completed")

    def _begin_item(self, kind: str, **fields: object) -> Events:
        yield from self._close("completed")
        self.items.append({"id": new_id(kind), "type": kind, "status": "in_progress", **fields})
        yield "output_item.added", {"output_index": len(self.items) - 1, "item": self.items[-1]}

    def _end_item(self, status: str) -> Events:
        self.items[-1]["status"] = status
        yield "output_item.done", {"output_index": len(self.items) - 1, "item": self.items[-1]}

    def _place(self) -> Json:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
