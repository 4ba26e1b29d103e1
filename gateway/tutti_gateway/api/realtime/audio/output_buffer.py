"""The replies' audio that waits to be played, in a session whose transport plays it: a WebRTC call."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tutti.sound import BYTES_PER_MS
from tutti_gateway.api.realtime.audio.formats import seconds_of
from tutti_gateway.api.realtime.audio.playback_position import PlaybackPosition

# A reply that is further ahead of its listener slows its own stages.
_MAX_BYTES = 60_000 * BYTES_PER_MS


@dataclass
class _Reply:
    response_id: str
    playback: PlaybackPosition
    pcm: bytearray = field(default_factory=bytearray)
    has_started: bool = False
    is_complete: bool = False


class OutputAudioBuffer:
    def __init__(self, send: Callable[..., None]) -> None:
        """`send` is the session's `EventSender.send`."""
        self._send = send
        self._replies: deque[_Reply] = deque()
        self._shrunk = asyncio.Event()

    def add(self, response_id: str, pcm: bytes, playback: PlaybackPosition) -> None:
        """From now on, `playback` is told how much of the reply has been played."""
        if not self._replies or self._replies[-1].response_id != response_id:
            self._replies.append(_Reply(response_id, playback))
            playback.seconds_sent = 0.0
        self._replies[-1].pcm += pcm

    def finish(self, response_id: str) -> None:
        if self._replies and self._replies[-1].response_id == response_id:
            self._replies[-1].is_complete = True

    def clear(self) -> None:
        while self._replies:
            self._send("output_audio_buffer.cleared", response_id=self._replies.popleft().response_id)
        self._shrunk.set()

    def read(self, size: int) -> bytes:
        """The next `size` bytes to play, padded with silence."""
        if not self._replies:
            return bytes(size)
        reply = self._replies[0]
        if not reply.has_started:
            reply.has_started = True
            self._send("output_audio_buffer.started", response_id=reply.response_id)
        pcm = bytes(reply.pcm[:size])
        del reply.pcm[:size]
        reply.playback.seconds_sent = reply.playback.seconds - seconds_of(reply.pcm)
        if reply.is_complete and not reply.pcm:
            self._send("output_audio_buffer.stopped", response_id=self._replies.popleft().response_id)
        self._shrunk.set()
        return pcm.ljust(size, b"\0")

    async def wait_for_room(self) -> None:
        await self._wait_until(lambda: sum(len(reply.pcm) for reply in self._replies) <= _MAX_BYTES)

    async def wait_until_played(self) -> None:
        await self._wait_until(lambda: not self._replies)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._shrunk.clear()
            await self._shrunk.wait()
