"""Live questions go first: background work, such as a long transcription, pauses while one is answered."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from tutti_runtime.media.cancel import Cancelled
from tutti_runtime.stage.scheduling.priorities import priorities

T = TypeVar("T")

# The pause lasts a little longer than each live job, since the same question's next job is on its way.
_AFTER_JOB_SECONDS = 0.2
# After a reply's first responses, the talker and the vocoder make its first sound, perhaps on the same cores.
_FIRST_RESPONSES, _AFTER_RESPONSE_SECONDS = 24, 0.5
# Under constant live traffic, background work pauses for the first time and then runs for the second.
_MAX_PAUSE_SECONDS, _TURN_SECONDS = 4.0, 1.0
_POLL_SECONDS = 0.02


class Priority:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._live = 0
        self._pause_until = self._turn_until = 0.0

    @contextlib.contextmanager
    def live(self, then_seconds: float = _AFTER_JOB_SECONDS) -> Iterator[None]:
        with self._changed:
            self._live += 1
        try:
            yield
        finally:
            with self._changed:
                self._live -= 1
                self._pause_until = max(self._pause_until, self._clock() + then_seconds)
                self._changed.notify_all()

    async def live_at_first(self, responses: AsyncIterator[T]) -> AsyncGenerator[T, None]:
        """The same responses. The work on the first few is live; the wait for a slow reader is not."""
        for _ in range(_FIRST_RESPONSES):
            with self.live(_AFTER_RESPONSE_SECONDS):
                response = await anext(responses, None)
            if response is None:
                return
            yield response
        async for response in responses:
            yield response

    def pausing(self, cancelled: Cancelled) -> Cancelled:
        """For background work. Wherever that work checks for cancellation, it also waits for its turn."""

        def check() -> bool:
            self._wait()
            priorities.wait_for_turn()
            return cancelled()

        return check

    @property
    def is_idle(self) -> bool:
        return not self._live and self._clock() >= self._pause_until

    def while_idle(self, cancelled: Cancelled) -> Cancelled:
        """Like `pausing`, for work that nobody waits for. It gets no turn under constant live traffic."""

        def check() -> bool:
            while not (self.is_idle or cancelled()):
                time.sleep(_POLL_SECONDS)
            return cancelled()

        return check

    async def run_if_idle(self, work: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        """For such work that cannot pause: it starts when idle, and live work cancels it. True if it ends."""
        while not self.is_idle:
            await asyncio.sleep(_POLL_SECONDS)
        task = asyncio.create_task(work())
        try:
            while self.is_idle and not task.done():
                await asyncio.wait([task], timeout=_POLL_SECONDS)
        finally:
            was_cancelled = task.cancel()
        if not was_cancelled:
            await task  # For its error, if any.
        return not was_cancelled

    def _wait(self) -> None:
        with self._changed:
            deadline = self._clock() + _MAX_PAUSE_SECONDS
            while (now := self._clock()) >= self._turn_until and (self._live or now < self._pause_until):
                if now >= deadline:
                    self._turn_until = now + _TURN_SECONDS
                    self._changed.notify_all()
                    return
                self._changed.wait((deadline if self._live else min(deadline, self._pause_until)) - now)
