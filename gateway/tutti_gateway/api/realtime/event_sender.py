"""The queue of server events that wait to be sent to the client.

`send` never waits, so a state change and the events that report it are atomic. Code that produces many
events calls `drain_to` between them.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable

from tutti.errors import TuttiError
from tutti_gateway.api.encoding import error_json, to_json
from tutti_gateway.api.realtime.audio.output_buffer import OutputAudioBuffer


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


class EventSender:
    def __init__(self, has_track: bool = False) -> None:
        # With a media track, the replies' audio goes here, and not into events.
        self.track = OutputAudioBuffer(self.send) if has_track else None
        self._texts: asyncio.Queue[str] = asyncio.Queue()
        self._unsent_bytes = 0
        self._shrunk = asyncio.Event()

    def send(self, kind: str, /, **fields: object) -> None:
        text = to_json({"type": kind, "event_id": new_id("event"), **fields})
        self._texts.put_nowait(text)
        self._unsent_bytes += len(text)

    def send_error(self, error: TuttiError, event_id: str | None = None) -> None:
        self.send("error", error={**error_json(error)["error"], "event_id": event_id})

    async def drain_to(self, size: int) -> None:
        while self._unsent_bytes > size:
            self._shrunk.clear()
            await self._shrunk.wait()

    async def deliver(self, write: Callable[[str], Awaitable[None]]) -> None:
        while text := await self._texts.get():
            await write(text)
            self._unsent_bytes -= len(text)
            self._shrunk.set()
