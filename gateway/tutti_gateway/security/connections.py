"""uvicorn's connections, with the limits that it lacks: on header size, and on a client that stalls.

One task checks all connections a few times in each timeout, so writing a token has no extra cost.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterator

from starlette.types import Receive, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from tutti.errors import OverloadedError, UnavailableError
from tutti_gateway.api.encoding import error_response

# The key in a request's state that marks a connection past the limit on open files.
IS_EXCESS = "is_excess"
# The key in a WebSocket's state for its `Authorization`, which is not among its headers.
AUTHORIZATION = "authorization"
# A browser cannot set a header on a WebSocket, so OpenAI's clients put the key among the subprotocols.
_KEY_PROTOCOL = b"openai-insecure-api-key."
MAX_SESSIONS = 1000
# While files are short, a connection may be silent for this long.
_CROWDED_SECONDS = 2
MAX_HEAD_BYTES = 64 << 10
_CHECKS_PER_TIMEOUT = 8


class _Watched(asyncio.Protocol):
    transport: asyncio.Transport
    _unsent_bytes = 0
    # When the server began to wait for the client.
    _stalled_at: float | None = None

    def awaits_request(self) -> bool:
        return False

    def resume_writing(self) -> None:
        self._stalled_at = None
        super().resume_writing()

    def stalled_seconds(self, now: float) -> float:
        before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        if self._unsent_bytes < before or not (self._unsent_bytes or self.awaits_request()):
            self._stalled_at = None
            return 0
        self._stalled_at = self._stalled_at or now
        return now - self._stalled_at


class HttpConnection(_Watched, HttpToolsProtocol):
    # Bytes received since the last body data or the end of the headers. The parser buffers them all.
    _head_bytes = 0
    _idle_since = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._idle_since = time.monotonic()
        super().connection_made(transport)

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def close_if_idle(self, now: float) -> None:
        """Frees its file for another connection. A client that has yet to ask is told why."""
        if now - self._idle_since < _CROWDED_SECONDS or self.transport.is_closing():
            return
        if self.cycle is None and self.app_state.get(IS_EXCESS):
            refusal = error_response(_out_of_files())
            head = [
                b"HTTP/1.1 429 Too Many Requests",
                b"connection: close",
                *map(b": ".join, refusal.raw_headers),
            ]
            self.transport.write(b"\r\n".join([*head, b"", refusal.body]))
            self.transport.close()
        elif self.timeout_keep_alive_task:
            self.transport.close()

    def awaits_request(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers pass {MAX_HEAD_BYTES >> 10} KiB. Shorten them.")

    def on_headers_complete(self) -> None:
        self._head_bytes, self._stalled_at = 0, None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def handle_websocket_upgrade(self) -> None:
        """Takes the key out of the handshake, whose parser refuses a line as long as a client secret's."""
        authorization, kept = dict(self.headers).get(b"authorization", b""), []
        for name, value in self.headers:
            for item in map(bytes.strip, value.split(b",")) if name == b"sec-websocket-protocol" else [value]:
                if name == b"sec-websocket-protocol" and item.startswith(_KEY_PROTOCOL):
                    authorization = b"Bearer " + item.removeprefix(_KEY_PROTOCOL)
                elif item and name != b"authorization":
                    kept.append((name, item))
        self.scope["headers"], self.app_state = kept, {**self.app_state, AUTHORIZATION: authorization}
        super().handle_websocket_upgrade()


class WebSocketConnection(_Watched, WebSocketsSansIOProtocol):
    pass


class SessionLimit:
    """Counts the WebSockets and the WebRTC calls."""

    def __init__(self) -> None:
        self._count = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        if self._count >= MAX_SESSIONS:
            raise UnavailableError(
                f"This gateway has its limit of {MAX_SESSIONS} sessions. Try later, or add a gateway.",
                code="too_many_sessions",
            )
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1


def close_idle(connections: Collection[object]) -> None:
    now = time.monotonic()
    for connection in list(connections):
        if isinstance(connection, HttpConnection):
            connection.close_if_idle(now)


async def refuse_if_excess(scope: Scope, receive: Receive) -> None:
    if not scope["state"].get(IS_EXCESS):
        return
    # Closing a socket that has unread data resets it, and the client might then miss the answer.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CROWDED_SECONDS):
            while scope["type"] == "http" and (await receive()).get("more_body"):
                pass
    raise _out_of_files()


def _out_of_files() -> OverloadedError:
    return OverloadedError(
        "The gateway has as many connections as its limit on open files allows. Try again shortly.",
        retry_after=_CROWDED_SECONDS,
    )


async def drop_stalled(connections: Collection[object], seconds: float) -> None:
    """Runs until it is cancelled. A request sees a dropped connection as a client that has left."""
    while True:
        await asyncio.sleep(seconds / _CHECKS_PER_TIMEOUT)
        now = time.monotonic()
        for connection in list(connections):
            if isinstance(connection, _Watched) and connection.stalled_seconds(now) >= seconds:
                # `close` would wait for the client to read what is unsent.
                connection.transport.abort()
