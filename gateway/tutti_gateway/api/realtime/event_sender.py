"""The events on their way to the client.

Sending never waits, so a change of state and the events that tell of it cannot be pulled apart. What makes
many events waits for room between them.
"""

import asyncio
import uuid
from collections import deque
from collections.abc import Awaitable, Callable

from tutti.errors import TuttiError
from tutti_gateway.api.rest.exchange import error_json, to_json


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


class EventSender:
    def __init__(self) -> None:
        self._texts: deque[str] = deque()
        self._unsent_bytes = 0
        self._filled = asyncio.Event()
        self._shrunk = asyncio.Event()

    def send(self, kind: str, /, **fields: object) -> None:
        text = to_json({"type": kind, "event_id": new_id("event"), **fields})
        self._texts.append(text)
        self._unsent_bytes += len(text)
        self._filled.set()

    def send_error(self, error: TuttiError, event_id: str | None = None) -> None:
        self.send("error", error={**error_json(error)["error"], "event_id": event_id})

    async def drain_to(self, size: int) -> None:
        while self._unsent_bytes > size:
            self._shrunk.clear()
            await self._shrunk.wait()

    async def deliver(self, write: Callable[[str], Awaitable[None]]) -> None:
        while await self._filled.wait():
            self._filled.clear()
            while self._texts:
                text = self._texts.popleft()
                await write(text)
                self._unsent_bytes -= len(text)
                self._shrunk.set()
