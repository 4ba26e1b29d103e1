"""POST /v1/responses: a reply as one response object, or as a stream of events."""

import itertools
import time
import uuid

from tutti.errors import TuttiError
from tutti.v1.gateway_pb2 import ReplyDone
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, Notice
from tutti_gateway.api.encoding import Json, error_json, json_response, to_json, warnings_json
from tutti_gateway.api.rest.chat.end_token import without_end_token
from tutti_gateway.api.rest.exchange import EVENT_STREAM, Exchange
from tutti_gateway.api.rest.inline_files import read_with_files
from tutti_gateway.api.rest.responses.items import output_item
from tutti_gateway.api.rest.responses.output import Events, Output
from tutti_gateway.api.rest.responses.request import ResponseInput
from tutti_gateway.api.rest.responses.store import MAX_BYTES, ResponseStore, StoredResponse
from tutti_gateway.api.schemas.text.responses import ResponsesRequest
from tutti_gateway.gateway import Gateway

_ECHOED = {
    *("instructions", "previous_response_id", "metadata", "store", "max_output_tokens"),
    *("temperature", "top_p", "top_logprobs", "parallel_tool_calls"),
}
_NOT_STORED = Notice(
    code="response_not_stored",
    message=f"The conversation passes {MAX_BYTES >> 20} MiB, so it is not stored. Send smaller files.",
)


async def answer_response(gateway: Gateway, store: ResponseStore, exchange: Exchange) -> None:
    body = await read_with_files(exchange, ResponsesRequest.from_json, verbatim=["metadata"])
    given = ResponseInput(body, store, exchange.call.uploads)
    answer = _Answer(body, given, store, exchange)
    try:
        with given.paths.in_errors():
            async with gateway.chat(given.start, exchange.call) as events:
                async for event in without_end_token(events):
                    match event.WhichOneof("kind"):
                        case "accepted":
                            await answer.begin()
                        case "delta":
                            await answer.send(answer.output.add(event.delta))
                        case "notice":
                            answer.notices.append(given.paths.notice(event.notice))
                        case "done":
                            await answer.end(event.done)
    except TuttiError as error:
        if not exchange.streaming:
            raise
        await answer.fail(error)


class _Answer:
    def __init__(
        self, body: ResponsesRequest, given: ResponseInput, store: ResponseStore, exchange: Exchange
    ) -> None:
        self.output, self.notices = Output(), body.ignored_hints()
        self._body, self._given, self._store, self._exchange = body, given, store, exchange
        self._numbers = itertools.count()
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self.output.items,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **_settings_json(body),
        }

    async def begin(self) -> None:
        self._response["model"] = self._given.start.model
        if self._body.stream:
            await self._exchange.begin(EVENT_STREAM)
        await self.send((kind, {"response": self._response}) for kind in ("created", "in_progress"))

    async def send(self, events: Events) -> None:
        """Reading the events builds the output, so they are read without a stream too."""
        for kind, fields in events:
            if self._body.stream:
                await self._event(f"response.{kind}", fields)

    async def end(self, done: ReplyDone) -> None:
        status = "incomplete" if done.finish_reason == FINISH_REASON_LENGTH else "completed"
        await self.send(self.output.finish(status))
        self._response |= {"status": status, "usage": _usage(done, self.output.reasoning_tokens)}
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        # Before the client hears of the end, since its next request may name this response at once.
        if self._body.store and not self._store.add(self._response["id"], self._stored()):
            self._response["store"] = False
            self.notices.append(_NOT_STORED)
        if self._body.stream:
            await self._end_stream()
        else:
            await self._exchange.respond(json_response(self._json()))

    async def fail(self, error: TuttiError) -> None:
        self._exchange.call.error = error
        # The SDK raises at an event that has an `error` object. Its types have the same fields at the top.
        flat = {"code": error.code, "message": error.message, "param": error.param}
        await self.send(self.output.finish("incomplete"))
        await self._event("error", flat | error_json(error))
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        await self._end_stream()

    def _json(self) -> Json:
        return self._response | warnings_json(self.notices)

    def _stored(self) -> StoredResponse:
        output = tuple(map(output_item, self.output.items))
        return StoredResponse(to_json(self._json()), self._given.items_to_store(), output)

    async def _end_stream(self) -> None:
        await self._event(f"response.{self._response['status']}", {"response": self._json()})
        await self._exchange.end()

    async def _event(self, kind: str, fields: Json) -> None:
        await self._exchange.event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _settings_json(body: ResponsesRequest) -> Json:
    """A response repeats its request's settings."""
    choice = body.tool_choice
    return {
        **body.model_dump(include=_ECHOED),
        "tools": [tool.in_flat_shape() for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "text": {"format": body.text.format.model_dump(by_alias=True, exclude_unset=True)},
        "reasoning": {"effort": body.reasoning.effort or None, "summary": None},
        "truncation": "disabled",
        "background": False,
    }


def _usage(done: ReplyDone, reasoning_tokens: int) -> Json:
    cached = sum(stage.done.cached_tokens for stage in done.stages)
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": done.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": done.prompt_tokens + done.completion_tokens,
    }
