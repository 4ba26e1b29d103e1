"""Whose work runs first: listeners, then newcomers, then work that nobody hears live.

The gateways know how much sound each listener has left, and report it. A stage is one process, so all of
its queues share one `priorities`.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from tutti.activities import Activity
from tutti.priority import BACKGROUND
from tutti.v1.stage_pb2 import PrioritizeRequest
from tutti_runtime.stage.clock import Clock

# How often a queue that has only paused work looks again.
POLL_SECONDS = 0.01
# A gateway repeats its report several times a second. These limit the effect of one that has gone.
_REPORT_SECONDS, _PAUSE_SECONDS = 5.0, 1.0
# No work waits for ever. After the longest pause, the paused work runs for a while.
_MAX_PAUSE_SECONDS, _AFTER_PAUSE_SECONDS = 10.0, 1.0
# And for a part of each period, background work ranks before newcomers.
_PERIOD_SECONDS, _BACKGROUND_SECONDS = 2.0, 0.2
# More speech than any listener needs before it starts.
_AMPLE_SECONDS = 30.0
# More speech than a vocoder collects before it decodes a chunk.
_CHUNK_SECONDS = 3.0
# With less than this share of its ample sound, a listener may be waiting for such a chunk.
_SHORT_SHARE = 0.75


class Tier(IntEnum):
    LISTENER = 0
    BACKGROUND_TURN = 1
    NEWCOMER = 2
    # Far ahead of its listener.
    AHEAD = 3
    BACKGROUND = 4
    # Either of those two, while other stages need the device. It only joins a step that runs anyway.
    YIELDING = 5
    # It must not run now.
    PAUSED = 6


# The lowest runs first.
Rank = tuple[Tier, float]


def wait_of(rank: Rank) -> Activity:
    """What a wait at this rank counts as. A pause says nothing about this stage's speed."""
    return Activity.PAUSED if rank[0] >= Tier.YIELDING else Activity.QUEUE_WAIT


@dataclass(frozen=True)
class _Listener:
    gateway: str
    reported_at: float
    # When it began to play, if it had never stopped.
    began_at: float
    sent_seconds: float
    ample_seconds: float
    speed: float

    def may_lack_chunk(self, made_until: float, now: float) -> bool:
        """Its sound is running out, and what this stage has made beyond it may be too little to decode."""
        sent_until = self.began_at + self.sent_seconds
        is_short = sent_until - now < _SHORT_SHARE * self.ample_seconds
        return is_short and (made_until - sent_until) * self.speed < _CHUNK_SECONDS


class Priorities:
    """Reports come on the event loop, and replace whole dictionaries, so other threads need no lock."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._listeners: dict[str, _Listener] = {}
        # For each gateway that asks for a pause, when that request lapses.
        self._pauses: dict[str, float] = {}
        self._paused_since, self._paused_until = 0.0, -math.inf
        # For each gateway that has a newcomer, when that report lapses, and the sound that a newcomer needs.
        self._newcomers: dict[str, tuple[float, float]] = {}

    def update(self, report: PrioritizeRequest) -> None:
        now, gateway = self._now(), report.gateway
        listeners = {name: x for name, x in self._current(now).items() if x.gateway != gateway}
        for name, x in report.listeners.items():
            began_at = now - x.sent_seconds + x.buffered_seconds
            listeners[name] = _Listener(gateway, now, began_at, x.sent_seconds, x.ample_seconds, x.speed or 1)
        self._listeners = listeners
        self._pauses = {name: end for name, end in self._pauses.items() if name != gateway and end > now}
        if report.pause_others:
            self._pauses[gateway] = now + _PAUSE_SECONDS
            if now >= self._paused_until:
                self._paused_since = now
        self._paused_until = max(self._pauses.values(), default=-math.inf)
        newcomers = {name: x for name, x in self._newcomers.items() if name != gateway and x[0] > now}
        if report.newcomer_lead_seconds:
            newcomers[gateway] = now + _PAUSE_SECONDS, report.newcomer_lead_seconds
        self._newcomers = newcomers

    def rank(self, clock: Clock, due: float) -> Rank:
        """`due` orders the calls of which the gateways say nothing."""
        now = self._now()
        lead = max((seconds for end, seconds in self._newcomers.values() if end > now), default=0)
        if listener := self._listener(clock.priority, now):
            # This stage may be well ahead of the sound that the gateway has.
            dry_at = listener.began_at + max(listener.sent_seconds, clock.speech_seconds / listener.speed)
            if dry_at - now < listener.ample_seconds:
                return Tier.LISTENER, dry_at
            must_yield = (lead or self._is_paused(now)) and not listener.may_lack_chunk(dry_at, now)
            return Tier.YIELDING if must_yield else Tier.AHEAD, dry_at
        if self._is_paused(now):
            return Tier.PAUSED, due
        if clock.priority == BACKGROUND:
            if now % _PERIOD_SECONDS < _BACKGROUND_SECONDS:
                return Tier.BACKGROUND_TURN, due
            return Tier.YIELDING if lead else Tier.BACKGROUND, due
        if not clock.priority:
            return Tier.NEWCOMER, due
        if clock.speech_seconds < _AMPLE_SECONDS:
            # One that has its lead lets the others get theirs. Only the gateway can tell that it may yield.
            return Tier.AHEAD if 0 < lead <= clock.speech_seconds else Tier.NEWCOMER, clock.created_at
        return Tier.AHEAD, clock.due

    def has_listener(self, clock: Clock) -> bool:
        return self._listener(clock.priority, self._now()) is not None

    def wait_for_turn(self, priority: str = BACKGROUND) -> None:
        """Blocks during a pause. For work that is in no ranked queue, such as ASR."""
        while self._is_paused(now := self._now()) and not self._listener(priority, now):
            time.sleep(POLL_SECONDS)

    def listeners_by_gateway(self) -> dict[str, float]:
        counts: dict[str, float] = {}
        for listener in self._current(self._now()).values():
            counts[listener.gateway] = counts.get(listener.gateway, 0) + listener.speed
        return counts

    def _listener(self, priority: str, now: float) -> _Listener | None:
        listener = self._listeners.get(priority)
        return listener if listener and now - listener.reported_at < _REPORT_SECONDS else None

    def _current(self, now: float) -> dict[str, _Listener]:
        return {name: x for name, x in self._listeners.items() if now - x.reported_at < _REPORT_SECONDS}

    def _is_paused(self, now: float) -> bool:
        cycle = _MAX_PAUSE_SECONDS + _AFTER_PAUSE_SECONDS
        return now < self._paused_until and (now - self._paused_since) % cycle < _MAX_PAUSE_SECONDS


priorities = Priorities()
