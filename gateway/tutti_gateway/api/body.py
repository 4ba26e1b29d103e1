"""Reads an HTTP request's body, within limits on its size and on the client's pauses."""

import asyncio
import io
from collections.abc import Callable
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request

from tutti.errors import StalledError, TooLargeError


class BodyLimit(NamedTuple):
    max_bytes: int
    remedy: str

    def check(self, size: int) -> None:
        if size > self.max_bytes:
            problem = f"The request's body passes the limit of {self.max_bytes >> 20} MiB."
            raise TooLargeError(f"{problem} {self.remedy}", code="request_too_large")


async def read_body(
    request: Request, limit: BodyLimit, idle_seconds: float, count: Callable[[int], None] = lambda _: None
) -> bytes:
    """`count` gets the size of each piece. Raises starlette's ClientDisconnect if the client leaves."""
    declared = request.headers.get("content-length", "")
    limit.check(int(declared) if declared.isdecimal() else 0)
    more = True
    with io.BytesIO() as body:  # Unlike a bytearray, it gives its bytes without a copy.
        while more:
            try:
                # A body that keeps arriving slowly is still limited by the request's deadline.
                async with asyncio.timeout(min(idle_seconds, request.state.call.remaining())):
                    message = await request.receive()
            except TimeoutError:
                raise StalledError("sent nothing more of its request", idle_seconds) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            count(body.write(message.get("body", b"")))
            limit.check(body.tell())
            more = message.get("more_body", False)
        return body.getvalue()
