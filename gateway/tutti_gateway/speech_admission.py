"""Admission of live speech: a newcomer's first sound is held until the stages can sustain it.

Three rules keep a listener's sound from running dry:

- A newcomer plays once it has a lead of sound, and each of its stages has room by its own measurements.
  Meanwhile its reply is made with the time that listeners leave, so holding it costs no throughput.
- The stages are told how much sound each listener has left, and serve listeners first.
- While a listener is nearly dry, all other work on its devices pauses. That covers what no measurement
  foresees, such as a prefill that takes the vocoder's cores.

In return, while a newcomer that has room is making its lead, listeners keep only a safe lead themselves,
and work that is not due yields the devices.
"""

import asyncio
import contextlib
import itertools
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from tutti.v1.stage_pb2 import Listening, PrioritizeRequest
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.playback import Listener, Waiter
from tutti_gateway.routing.model import Model
from tutti_gateway.routing.replica import Replica
from tutti_gateway.routing.stages import Stages

_REPORT_SECONDS = 0.2
# The share of a stage's measured rate that listeners may take. The rest refills their buffers.
_USABLE_SHARE = 0.8
# A safe lead is this much, plus some of each stage's longest steps.
_MIN_LEAD_SECONDS, _MAX_LEAD_SECONDS = 0.5, 10.0
# Two steps: another request's, and then its own.
_STEPS = 2
# And the time that a thinker takes to write the next phrase, which is about this much speech.
_PHRASE_SECONDS = 6.0
# A listener is ahead with this much more than a safe lead while a newcomer waits. Otherwise, than two.
_TIGHT_MARGIN_SECONDS, _AMPLE_MARGIN_SECONDS = 0.5, 2.0
# Others yield to a newcomer for this long. One that takes longer, as with a video, would not notice it.
_YIELD_SECONDS = 10.0
# With less than this share of a safe lead, a listener is nearly dry.
_NEARLY_DRY = 0.75
# A listener that has been dry this long pauses no other work. If its client is the cause, it loses its room.
_SILENT_SECONDS = 2.0
# Text from a client has paused if no sound has come for this long.
_TEXT_PAUSE_SECONDS = 0.3
# While a newcomer has this much sound and no room, further ones stay in the queue.
_BACKLOG_SECONDS = 15.0

# A machine, and a device in it.
_Device = tuple[str, str]


class SpeechAdmission:
    def __init__(
        self, stages: Stages, on_room: Callable[[], None], now: Callable[[], float] = time.monotonic
    ) -> None:
        """`on_room` is called when a queue may have lost its backlog."""
        self._stages, self._on_room, self._now = stages, on_room, now
        self._name, self._numbers = secrets.token_hex(6), itertools.count()
        # Every request that is on the stages, and the listeners among them by priority, oldest first.
        self._calls: set[Call] = set()
        self._listeners: dict[str, Listener] = {}
        self._nearly_dry: set[Listener] = set()
        # The replicas whose last report was not empty.
        self._told: set[Replica] = set()
        self._timer: asyncio.Handle | None = None

    @contextlib.contextmanager
    def running(self, call: Call, queue: str, wait: Waiter) -> Iterator[None]:
        """Wraps the part of a request that runs on the stages."""
        if call.is_live:
            call.priority = f"{self._name}-{next(self._numbers)}"
        if call.speaks_live:
            call.listener = self._listeners[call.priority] = Listener(queue, self._on_change, wait, self._now)
        self._calls.add(call)
        if len(self._calls) > 1:
            for other in self._calls if len(self._calls) == 2 else [call]:
                other.ran_alone = False
        if len(self._calls) == 2 and self._timer:
            self._review_in(0)  # The stages may not have heard of the first one's listener yet.
        try:
            yield
        finally:
            self._calls.discard(call)
            self._listeners.pop(call.priority, None)
            call.listener = None  # It refers to the call, so this breaks a reference cycle.
            if self._timer:
                self._review_in(0)

    def playing(self, queue: str) -> int:
        return sum(x.is_playing and bool(x.replicas) for x in self._listeners.values() if x.queue == queue)

    def waiting(self, queue: str) -> int:
        return sum(x.is_waiting for x in self._listeners.values() if x.queue == queue)

    def has_backlog(self, queue: str) -> bool:
        waiting = (x for x in self._listeners.values() if x.is_waiting and x.queue == queue)
        return any(x.held_seconds >= _BACKLOG_SECONDS for x in waiting)

    def has_spare_time(self, queue: str) -> bool:
        return not any(x.queue == queue for x in self._nearly_dry) and not self.waiting(queue)

    def review(self) -> None:
        """Admits the newcomers that can be sustained, and reports to the stages."""
        for listener in self._listeners.values():
            if _is_silent(listener) and (listener.text_may_pause or listener.client_is_stalled()):
                listener.is_playing = False
        self._nearly_dry = set(filter(_is_nearly_dry, self._listeners.values()))
        self._admit(self._listeners.values())
        self._report()
        self._on_room()
        if self._told or any(x.is_playing or x.is_waiting for x in self._listeners.values()):
            self._review_in(_REPORT_SECONDS)
        else:
            self._timer = None

    def _on_change(self, listener: Listener) -> None:
        if listener.is_waiting:
            self._admit([listener])
            # With nobody to outrank, a report would only compete with the delivery of the first sound.
            if listener.is_playing and (len(self._calls) > 1 or not self._is_alone(listener)):
                self._review_in(0)
            elif not self._timer:
                self._review_in(_REPORT_SECONDS)
        elif listener in self._nearly_dry and not _is_nearly_dry(listener):
            self._review_in(0)
        elif not (listener.is_playing or listener.last_sound_at) and len(self._calls) > 1:
            self._review_in(0)  # A newcomer has got its stages, and the others should yield.

    def _review_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.review)

    def _admit(self, listeners: Iterable[Listener]) -> None:
        taken: dict[Replica, float] | None = None
        for listener in (x for x in listeners if x.is_waiting):
            # A whole reply needs no stage. Stages that measure nothing can promise nothing.
            if not any(x.speech.rate for x in listener.replicas) or self._is_alone(listener):
                listener.admit()
            elif self._has_lead(listener) and _devices([listener]).isdisjoint(_devices(self._nearly_dry)):
                taken = taken or self._taken()
                if _has_room(listener, taken):
                    listener.admit()
                    taken = None

    def _is_alone(self, listener: Listener) -> bool:
        if any(replica.request_count > len(replica.open_requests) for replica in listener.replicas):
            return False  # Another gateway uses them too.
        return not any(_competes(call) for call in self._calls if call.listener is not listener)

    def _has_lead(self, listener: Listener) -> bool:
        has_paused = listener.text_may_pause and self._now() - listener.last_sound_at > _TEXT_PAUSE_SECONDS
        return has_paused or listener.slack >= _safe_lead(listener)

    def _taken(self) -> dict[Replica, float]:
        """The listeners of each replica, those of other gateways included."""
        taken: dict[Replica, float] = defaultdict(float)
        for replica in self._stages.replicas:
            taken[replica] = sum(
                n for gateway, n in replica.speech.listeners.items() if gateway != self._name
            )
        for listener in self._listeners.values():
            for replica in listener.replicas if listener.is_playing else ():
                taken[replica] += listener.speed
        return taken

    def _newcomer_leads(self) -> dict[_Device, float]:
        """The safe lead on each device that works for a newcomer who would play as soon as it had one."""
        leads: dict[_Device, float] = {}
        taken, since = self._taken(), self._now() - _YIELD_SECONDS
        for listener in self._listeners.values():
            is_new = not (listener.is_playing or listener.sent_seconds) and listener.arrived_at > since
            if is_new and not listener.text_may_pause and _has_room(listener, taken):
                leads |= dict.fromkeys(_devices([listener]), _safe_lead(listener))
        return leads

    def _report(self) -> None:
        reports: dict[Replica, PrioritizeRequest] = defaultdict(lambda: PrioritizeRequest(gateway=self._name))
        leads = self._newcomer_leads()
        for priority, listener in self._listeners.items():
            for replica in listener.replicas if listener.is_playing or listener.is_waiting else ():
                report = reports[replica]  # Even an empty one is answered with the stage's latest rate.
                if listener.is_playing:
                    report.listeners[priority].CopyFrom(_listening(listener, _device(replica) in leads))
        busy = _devices(self._nearly_dry)
        for replica in self._stages.replicas:
            if _device(replica) in busy:
                reports[replica].pause_others = True
            if _device(replica) in leads:
                reports[replica].newcomer_lead_seconds = leads[_device(replica)]
        empty = PrioritizeRequest(gateway=self._name)
        told, self._told = self._told, {replica for replica, report in reports.items() if report != empty}
        for replica in told | reports.keys():
            replica.report(reports[replica])


def capacity(model: Model) -> float:
    """How many listeners the model's stages can serve at once. NaN if none has measured it."""
    stages = ([x for x in stage.replicas if not x.problem] for stage in model.stages.values())
    rooms = [sum(map(_room, replicas)) for replicas in stages]
    return min(rooms) if "code2wav" in model.stages and min(rooms) < math.inf else math.nan


def _room(replica: Replica) -> float:
    return max(math.floor(_USABLE_SHARE * replica.speech.rate), 1) if replica.speech.rate else math.inf


def _has_room(listener: Listener, taken: dict[Replica, float]) -> bool:
    return all(not taken[x] or taken[x] + listener.speed <= _room(x) for x in listener.replicas)


def _safe_lead(listener: Listener) -> float:
    steps = _STEPS * sum(replica.speech.longest_step_seconds for replica in listener.replicas)
    rates = (replica.speech.single_rate for replica in listener.replicas if replica.role == "thinker")
    writing = sum(_PHRASE_SECONDS / rate for rate in rates if rate)
    return min(_MIN_LEAD_SECONDS + steps + writing, _MAX_LEAD_SECONDS)


def _listening(listener: Listener, has_newcomer: bool) -> Listening:
    lead = _safe_lead(listener)
    return Listening(
        sent_seconds=listener.sent_seconds,
        buffered_seconds=listener.buffered_seconds,
        ample_seconds=lead + _TIGHT_MARGIN_SECONDS if has_newcomer else 2 * lead + _AMPLE_MARGIN_SECONDS,
        speed=listener.speed,
    )


def _is_silent(listener: Listener) -> bool:
    return listener.dry_seconds > _SILENT_SECONDS


def _is_nearly_dry(listener: Listener) -> bool:
    """False if pausing other work would not help it."""
    if not listener.is_playing or listener.text_may_pause or not listener.replicas:
        return False
    if listener.stages_are_too_slow or _is_silent(listener):
        return False
    return listener.slack < _NEARLY_DRY * _safe_lead(listener)


def _competes(call: Call) -> bool:
    """Not a live transcript, which is brief, nor a spoken reply that is whole or waits for its client."""
    if not (listener := call.listener):
        return not call.is_live
    if listener.is_playing or listener.is_waiting:
        return bool(listener.replicas)
    return not (listener.sent_seconds or listener.text_may_pause)


def _device(replica: Replica) -> _Device:
    return replica.speech.machine or replica.address, replica.info.device


def _devices(listeners: Iterable[Listener]) -> set[_Device]:
    return {_device(replica) for listener in listeners for replica in listener.replicas}
