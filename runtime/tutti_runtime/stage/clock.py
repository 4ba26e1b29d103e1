"""One request's timings in one stage, and its playback deadline."""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from tutti.activities import Activity
from tutti.v1.stage_pb2 import FINISH_REASON_STOP, FinishReason, StageDone

# The clocks that the current call has created. The host logs and counts the call from the first one.
call_clocks: ContextVar[list["Clock"]] = ContextVar("call_clocks")
# Its `tutti-priority` metadata.
call_priority: ContextVar[str] = ContextVar("call_priority", default="")


@contextlib.contextmanager
def spending(activity: Activity) -> Iterator[None]:
    """Counts the block as `activity` on the current call's clock, if it has one."""
    clocks = call_clocks.get([])
    with clocks[0].spending(activity) if clocks else contextlib.nullcontext():
        yield


class Clock:
    """Each mark counts only the first time that it is made, so callers need not keep track.

    From the first input on, all time is work, unless `set_scheduled` or `spending` says otherwise.
    """

    def __init__(self) -> None:
        self._input: float | None = None
        self._prepared: float | None = None
        self._work: float | None = None
        self._output: float | None = None
        self.speech_seconds = 0.0
        self.priority, self.created_at = call_priority.get(), time.monotonic()
        self._lock = threading.Lock()
        self._spent = dict.fromkeys(Activity, 0.0)
        self._counted_until = 0.0
        self._scheduled: Activity | None = None
        self._blocks: list[Activity] = []
        self.result: StageDone | None = None
        call_clocks.get([]).append(self)

    def mark_input(self) -> None:
        """There is something to work on."""
        self._input = self._input or time.monotonic()

    def mark_prepared(self) -> None:
        """Its media are encoded. That was work, so its queue time starts only now."""
        self._prepared = self._prepared or time.monotonic()

    def mark_work(self, at: float | None = None) -> None:
        """The request has left the queue: now, or `at` that time of `time.monotonic`."""
        if self._work:
            return
        self.mark_input()
        if at and self._prepared:
            # An external engine tells of its queue only afterwards, so that time was counted as work.
            with self._lock:
                self._spent[Activity.WORK] -= at - self._prepared
                self._spent[Activity.QUEUE_WAIT] += at - self._prepared
        self._work = at or time.monotonic()

    def mark_output(self, speech_seconds: float = 0.0) -> None:
        """It produced output, which takes `speech_seconds` to play."""
        self.mark_work()
        self._output = self._output or time.monotonic()
        self.speech_seconds += speech_seconds

    def set_scheduled(self, activity: Activity | None) -> None:
        """What the request does in a step loop, or None once it has left it. This overrides `spending`."""
        if activity is not self._scheduled:
            with self._lock:
                self._count(time.monotonic())
                self._scheduled = activity

    @contextlib.contextmanager
    def spending(self, activity: Activity) -> Iterator[None]:
        """Counts the block as `activity`. Of blocks that overlap, the latest counts."""
        with self._lock:
            self._count(time.monotonic())
            self._blocks.append(activity)
        try:
            yield
        finally:
            with self._lock:
                self._count(time.monotonic())
                self._blocks.remove(activity)

    def _count(self, now: float) -> None:
        """Adds the time since the last change to the activity that is ending."""
        if self._input:
            activity = self._scheduled or (self._blocks[-1] if self._blocks else Activity.WORK)
            self._spent[activity] += now - max(self._counted_until, self._input)
        self._counted_until = now

    def phases(self) -> Iterator[tuple[str, float, float]]:
        """The name, start and end of each phase that it has reached."""
        marks = {"encode": self._prepared and self._input, "queue": self._prepared or self._input}
        marks |= {"prefill": self._work, "decode": self._output}
        starts = {name: start for name, start in marks.items() if start}
        yield from zip(starts, starts.values(), [*starts.values(), time.monotonic()][1:], strict=True)

    @property
    def due(self) -> float:
        """When a listener would run out of this stage's speech. See also `Priorities.rank`."""
        return (self._output or self._input or time.monotonic()) + self.speech_seconds

    def done(
        self, tokens: int, reason: FinishReason.ValueType = FINISH_REASON_STOP, cached_tokens: int = 0
    ) -> StageDone:
        with self._lock:
            self._count(now := time.monotonic())
        start = self._input or now
        queued = self._prepared or start
        self.result = StageDone(
            finish_reason=reason,
            prepare_seconds=queued - start,
            queue_seconds=(self._work or queued) - queued,
            first_output_seconds=None if self._output is None else self._output - start,
            total_seconds=now - start,
            tokens=tokens,
            cached_tokens=cached_tokens,
        )
        for activity, seconds in self._spent.items():
            setattr(self.result, activity.field, seconds)
        return self.result
