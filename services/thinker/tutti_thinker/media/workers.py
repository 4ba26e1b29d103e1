"""The threads that decode and encode media, so that the step loop never waits for a file."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tutti.v1.stage_pb2 import Notice
from tutti_runtime.backends import Backend
from tutti_runtime.media.audio import Samples, probe_audio
from tutti_runtime.media.cancel import Cancelled
from tutti_runtime.media.container import MAX_HOURS
from tutti_runtime.stage.load_meter import meter
from tutti_thinker.media import SAMPLE_RATE

T = TypeVar("T")

# Two, so that a short question need not wait while a long file is being opened.
_THREADS = 2
# 1.4 GB at 16 kHz: the longest recording, and room for shorter ones beside it.
_MAX_AUDIO_SECONDS = (MAX_HOURS + 2) * 3600


class Workers:
    def __init__(self, backend: Backend, max_audio_seconds: int = _MAX_AUDIO_SECONDS) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "media", initializer=backend.enter_thread)
        self._free_seconds = max_audio_seconds
        self._freed = asyncio.Event()

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._pool, meter.working()(work))

    async def each(self, steps: Iterator[T]) -> AsyncIterator[T]:
        """Runs each step of the iterator as a separate job, so that a long file cannot hold a thread."""
        while (step := await self.run(lambda: next(steps, None))) is not None:
            yield step

    @contextlib.asynccontextmanager
    async def decoded(
        self,
        data: bytes,
        cancelled: Cancelled,
        start: float | None = None,
        max_seconds: float | None = None,
        notices: list[Notice] | None = None,
    ) -> AsyncIterator[Samples]:
        """A recording's samples. A small file can decode to hours, so it waits for the memory budget.

        If some of the sound cannot be read, the reasons are added to `notices`.
        """
        sound = await self.run(lambda: probe_audio(data, start, max_seconds, cancelled))
        if notices is not None:
            notices += sound.notices
        seconds = math.ceil(sound.seconds_with_gaps)
        while seconds > self._free_seconds:
            self._freed.clear()
            await self._freed.wait()
        self._free_seconds -= seconds
        try:
            yield await self.run(lambda: sound.decode(SAMPLE_RATE, cancelled))
        finally:
            self._free_seconds += seconds
            self._freed.set()
