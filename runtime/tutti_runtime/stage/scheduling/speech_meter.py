"""Measures how fast a stage makes speech, from which the gateways know how many listeners it can serve.

It uses wall time, so a stage that shares its cores, or runs on a noisy machine, reports a lower rate.
"""

import functools
import hashlib
import math
import platform
from pathlib import Path

from tutti.v1.stage_pb2 import SpeechLoad

# The computing time over which an old step loses most of its weight. Idle time changes nothing.
_RATE_SECONDS, _LONGEST_STEP_SECONDS = 3.0, 10.0
# The warm-up's result weighs as much as this much computing.
_WARM_UP_SECONDS = 0.1


class SpeechMeter:
    """Only the thread of the stage's step loop adds to it."""

    def __init__(self) -> None:
        self._speech = self._seconds = self._single_rate = self._longest_step = 0.0

    def add(self, seconds: float, speech_seconds: float, batch_size: int) -> None:
        """One step. One that makes no speech, such as a prefill, counts only for its length."""
        self._longest_step = max(seconds, self._longest_step * math.exp(-seconds / _LONGEST_STEP_SECONDS))
        if speech_seconds and seconds:
            kept = math.exp(-seconds / _RATE_SECONDS)
            self._speech, self._seconds = self._speech * kept + speech_seconds, self._seconds * kept + seconds
            self._single_rate = max(self._single_rate, speech_seconds / batch_size / seconds)

    def end_warm_up(self) -> None:
        """Keeps only the fastest step, since the others compiled kernels or captured graphs."""
        self._speech, self._seconds = self._single_rate * _WARM_UP_SECONDS, _WARM_UP_SECONDS
        self._longest_step = 0.0

    def read(self) -> SpeechLoad:
        return SpeechLoad(
            rate=self._speech / self._seconds if self._seconds else 0,
            single_rate=self._single_rate,
            longest_step_seconds=self._longest_step,
            machine=_machine(),
        )


@functools.cache
def _machine() -> str:
    """Containers on one machine have their own host names, but share Linux's boot id."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        identity = platform.node().encode()
    return hashlib.sha256(identity).hexdigest()[:16]


speech_meter = SpeechMeter()
