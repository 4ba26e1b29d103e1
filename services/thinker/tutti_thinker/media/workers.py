"""The threads that decode and encode media, so that the step loop never waits for a file."""

import asyncio
import contextlib
import heapq
import itertools
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tutti.v1.stage_pb2 import Notice
from tutti_runtime.backends import Backend
from tutti_runtime.media.audio import Samples, probe_audio
from tutti_runtime.media.cancel import Cancelled, CancelledError, stop_if
from tutti_runtime.media.container import MAX_HOURS
from tutti_runtime.stage.clock import call_clocks, call_priority
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.scheduling.priorities import priorities
from tutti_thinker.media import SAMPLE_RATE
from tutti_thinker.media.priority import Priority

T = TypeVar("T")

# For live work, and as many again for background work. Two, so that one slow file holds up no other.
_THREADS = 2
# A longer recording is background work.
LIVE_SECONDS = 30
# Several times the CPU time that it takes to measure a recording of that length.
_LIVE_PROBE_SECONDS = 0.15
# 1.4 GB at 16 kHz: the longest recording, and room for shorter ones beside it.
_MAX_AUDIO_SECONDS = (MAX_HOURS + 2) * 3600


class _OldestFirst:
    """Threads that serve the oldest call first. In a plain queue, a call's next job would come last."""

    def __init__(self, backend: Backend) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "media", initializer=backend.enter_thread)
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._jobs: list[tuple[float, int, Callable[[], Any], Future[Any]]] = []

    def submit(self, job: Callable[[], T]) -> Future[T]:
        clocks, future = call_clocks.get([]), Future[T]()
        arrived_at = clocks[0].created_at if clocks else time.monotonic()
        with self._lock:
            heapq.heappush(self._jobs, (arrived_at, next(self._numbers), job, future))
        self._threads.submit(self._run_oldest)
        return future

    def _run_oldest(self) -> None:
        with self._lock:
            _, _, job, future = heapq.heappop(self._jobs)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
                del future, job  # The traceback refers to this frame, so they would form a cycle.


class Workers:
    def __init__(self, backend: Backend, max_audio_seconds: int = _MAX_AUDIO_SECONDS) -> None:
        self._pool = _OldestFirst(backend)
        self._background = ThreadPoolExecutor(_THREADS, "background", initializer=backend.enter_thread)
        self._spare = ThreadPoolExecutor(1, "spare", initializer=backend.enter_thread)
        self.priority = Priority()
        self._free_seconds = max_audio_seconds
        self._freed = asyncio.Event()

    def run(
        self, work: Callable[[], T], background: bool = False, *, lingers: bool = True
    ) -> asyncio.Future[T]:
        """Background work should check for cancellation through `priority.pausing`, and often.

        After live work that `lingers`, background work stays paused for a moment.
        """
        live = self.priority.live() if lingers else self.priority.live(0)
        job = work if background else live(work)
        priority = call_priority.get()

        def in_turn() -> T:
            priorities.wait_for_turn(priority)
            with meter.working():
                return job()

        return asyncio.wrap_future(
            self._background.submit(in_turn) if background else self._pool.submit(in_turn)
        )

    def spare(self, work: Callable[[Cancelled], T], cancelled: Cancelled) -> asyncio.Future[T]:
        """Work that nobody waits for. It pauses for live work wherever it checks for cancellation.

        It does not count as load, since it takes no capacity from requests.
        """
        check = self.priority.while_idle(cancelled)

        def job() -> T:
            stop_if(check)
            return work(check)

        return asyncio.get_running_loop().run_in_executor(self._spare, job)

    async def each(self, steps: Iterator[T], background: bool = False) -> AsyncIterator[T]:
        """Runs each step of the iterator as a separate job, so that a long file cannot hold a thread."""
        while (step := await self.run(lambda: next(steps, None), background)) is not None:
            yield step

    def _read(self, work: Callable[[Cancelled], T], cancelled: Cancelled, is_long: bool) -> asyncio.Future[T]:
        return self.run(lambda: work(self.priority.pausing(cancelled) if is_long else cancelled), is_long)

    async def _probed(self, probe: Callable[[Cancelled], T], cancelled: Cancelled) -> T:
        """A file's size says little about its length. So it counts as live until it proves slow to read."""

        def briefly() -> T:
            deadline = time.thread_time() + _LIVE_PROBE_SECONDS
            return probe(lambda: cancelled() or time.thread_time() > deadline)

        with contextlib.suppress(CancelledError):
            # Otherwise a long recording would wait out the pause that its own probe began.
            return await self.run(briefly, lingers=False)
        return await self._read(probe, cancelled, is_long=True)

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
        sound = await self._probed(partial(probe_audio, data, start, max_seconds), cancelled)
        if notices is not None:
            notices += sound.notices
        seconds = math.ceil(sound.seconds_with_gaps)
        while seconds > self._free_seconds:
            self._freed.clear()
            await self._freed.wait()
        self._free_seconds -= seconds
        try:
            yield await self._read(partial(sound.decode, SAMPLE_RATE), cancelled, seconds > LIVE_SECONDS)
        finally:
            self._free_seconds += seconds
            self._freed.set()
