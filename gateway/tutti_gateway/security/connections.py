"""uvicorn's connections, with the limits that it lacks: on header size, and on a client that stalls.

One task checks all connections a few times in each timeout, so writing a token has no extra cost.
"""

import asyncio
import time
from collections.abc import Collection

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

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


class WebSocketConnection(_Watched, WebSocketsSansIOProtocol):
    pass


async def drop_stalled(connections: Collection[object], seconds: float) -> None:
    """Runs until it is cancelled. A request sees a dropped connection as a client that has left."""
    while True:
        await asyncio.sleep(seconds / _CHECKS_PER_TIMEOUT)
        now = time.monotonic()
        for connection in list(connections):
            if isinstance(connection, _Watched) and connection.stalled_seconds(now) >= seconds:
                # `close` would wait for the client to read what is unsent.
                connection.transport.abort()
