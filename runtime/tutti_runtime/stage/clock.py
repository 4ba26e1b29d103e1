"""One request's timings in one stage, and its playback deadline."""

import time
from contextvars import ContextVar

from tutti.v1.stage_pb2 import FINISH_REASON_STOP, FinishReason, StageDone

# The clocks that the current call has created. The host logs and counts the call from the first one.
call_clocks: ContextVar[list["Clock"]] = ContextVar("call_clocks")


class Clock:
    """Each mark counts only the first time that it is made, so callers need not keep track."""

    def __init__(self) -> None:
        self._input: float | None = None
        self._prepared: float | None = None
        self._work: float | None = None
        self._output: float | None = None
        self._speech_seconds = 0.0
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
        self.mark_input()
        self._work = self._work or at or time.monotonic()

    def mark_output(self, speech_seconds: float = 0.0) -> None:
        """It produced output, which takes `speech_seconds` to play."""
        self.mark_work()
        self._output = self._output or time.monotonic()
        self._speech_seconds += speech_seconds

    @property
    def due(self) -> float:
        """When the listener runs out of speech. Under load, the earliest is served first."""
        return (self._output or self._input or time.monotonic()) + self._speech_seconds

    def done(
        self, tokens: int, reason: FinishReason.ValueType = FINISH_REASON_STOP, cached_tokens: int = 0
    ) -> StageDone:
        now = time.monotonic()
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
        return self.result
