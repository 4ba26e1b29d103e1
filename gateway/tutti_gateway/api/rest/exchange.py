"""One HTTP request that runs on the stages: its body, its answer, its errors, and client disconnects.

This is plain ASGI to save CPU time: every token passes through it, on cores that the model also needs.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tutti import logs
from tutti.errors import TuttiError
from tutti_gateway.api.body import BodyLimit, read_body
from tutti_gateway.api.encoding import Json, error_json, error_response, to_json
from tutti_gateway.gateway import Gateway
from tutti_gateway.pipeline.call import Call

MAX_BODY_BYTES = 256 << 20
EVENT_STREAM = "text/event-stream"
DONE_LINE = b"data: [DONE]\n\n"
_PIECE_BYTES = 256 << 10
_BURST_BYTES = 16 << 10


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.call: Call = scope["state"]["call"]
        self._request = Request(scope, receive)
        self.headers = self._request.headers
        self.body = b""
        # The media type of the streamed answer, once that has begun.
        self.streaming: str | None = None
        self._send = send
        self._unsent = bytearray()
        self._writer: asyncio.Task[None] | None = None

    async def respond(self, response: Response) -> None:
        """Writes in pieces, so that the request counts as open until the client has read a large response."""
        status, body = response.status_code, bytes(response.body)
        await self._send({"type": "http.response.start", "status": status, "headers": response.raw_headers})
        last = max(len(body) - 1, 0) // _PIECE_BYTES * _PIECE_BYTES
        for start in range(0, last, _PIECE_BYTES):
            await self.write(body[start : start + _PIECE_BYTES])
        await self.end(body[last:])

    async def begin(self, media_type: str, headers: Mapping[str, str] | None = None) -> None:
        self.streaming = media_type
        # `x-accel-buffering` asks nginx not to buffer the stream.
        fixed = {"content-type": media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        raw = Headers({**fixed, **(headers or {})}).raw
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def event(self, payload: Json, name: str = "") -> None:
        """Events that come together share one write, because the write is most of an event's cost."""
        if name:
            self._unsent += f"event: {name}\n".encode()
        self._unsent += f"data: {to_json(payload)}\n\n".encode()
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_unsent())
        if len(self._unsent) > _BURST_BYTES:
            await self._writer

    async def _write_unsent(self) -> None:
        while data := bytes(self._unsent):
            self._unsent.clear()
            await self.write(data)

    async def end(self, data: bytes = b"") -> None:
        if self._writer:
            await self._writer
        await self._send({"type": "http.response.body", "body": data})

    async def fail(self, error: TuttiError) -> None:
        self.call.error = error
        if self.streaming is None:
            await self.respond(error_response(error))
        elif self.streaming == EVENT_STREAM:
            await self.event(error_json(error))
            await self.end()
        # Raw audio cannot carry an error. Its stream is not ended, so the client sees a broken connection.

    async def read_body(self, count: Callable[[int], None], idle_seconds: float) -> None:
        limit = BodyLimit(MAX_BODY_BYTES, "Compress or cut its media.")
        try:
            self.body = await read_body(self._request, limit, idle_seconds, count)
        except ClientDisconnect:
            raise asyncio.CancelledError from None

    def take_body(self) -> bytes:
        """For a route that has no more use for the body once it has parsed it."""
        body, self.body = self.body, b""
        return body

    async def cancel_on_disconnect(self, work: asyncio.Task[Any]) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        work.cancel()


class Endpoint:
    """The ASGI app of one route. `answer` runs in a task that is cancelled on a disconnect."""

    def __init__(self, gateway: Gateway, answer: Callable[[Exchange], Awaitable[None]]) -> None:
        self._gateway, self._answer = gateway, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await asyncio.create_task(self._serve(exchange))
        except asyncio.CancelledError as error:
            # The client has disconnected, or the server is stopping, so no error can be sent.
            exchange.call.error = error
        except Exception as error:
            await exchange.fail(logs.for_caller(exchange.call.id, error))

    async def _serve(self, exchange: Exchange) -> None:
        work = asyncio.current_task()
        assert work is not None
        with self._gateway.admission.receiving() as count:
            await exchange.read_body(count, self._gateway.settings.client_timeout_seconds)
            watcher = asyncio.create_task(exchange.cancel_on_disconnect(work))
            try:
                await self._answer(exchange)
            finally:
                watcher.cancel()
                exchange.body = b""
