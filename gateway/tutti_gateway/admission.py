"""Admission control: a request runs, waits in a queue for a slot, or is refused with 429."""

import asyncio
import bisect
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from tutti.errors import DeadlineError, OverloadedError
from tutti.settings import GatewaySettings
from tutti.sound import BYTES_PER_MS
from tutti_gateway.memory_budget import MemoryBudget
from tutti_gateway.metrics import Metrics
from tutti_gateway.pipeline.call import Call
from tutti_gateway.routing.model import Model
from tutti_gateway.routing.models import Models
from tutti_gateway.routing.stages import Stages
from tutti_gateway.speech_admission import SpeechAdmission, capacity

# The limit for the bodies of all open requests together. A small body is never refused.
MAX_HELD_BYTES = 2 << 30
_SMALL_BODY_BYTES = 1 << 20
# The same for the audio of all Realtime turns that are still being spoken.
MAX_OPEN_TURN_BYTES = 1 << 30
_SHORT_TURN_BYTES = 60_000 * BYTES_PER_MS
# As many requests as `tutti batch` keeps open.
_MIN_SLOTS = 32
# A reply keeps its slot in the later stages, and the first stage's batch should stay full meanwhile.
_SLOTS_PER_SEQUENCE = 2
# OpenAI's SDKs ignore a longer Retry-After.
_MAX_RETRY_SECONDS = 60
# A live request goes before any other that has waited less than this much longer.
_LIVE_HEAD_START_SECONDS = 30


class Admission:
    """Each model has its own queue, so that a busy one delays no other."""

    def __init__(self, settings: GatewaySettings, stages: Stages, models: Models, metrics: Metrics) -> None:
        self._settings, self._models, self._metrics = settings, models, metrics
        self.speech = SpeechAdmission(stages, self._admit_waiting)
        remedy = "Try again shortly, or send fewer large files at once."
        self._bodies = MemoryBudget("open requests", MAX_HELD_BYTES, _SMALL_BODY_BYTES, remedy)
        remedy = "Commit or clear the input audio buffer."
        self.open_turns = MemoryBudget("open turns", MAX_OPEN_TURN_BYTES, _SHORT_TURN_BYTES, remedy)
        self._queues: dict[str, Queue] = {}
        # Those of the first model that replies, and of the first that draws.
        self.replies, self.pictures = self._queue("replies"), self._queue("pictures")

    def queue(self, model: Model) -> "Queue":
        return self._queue(self._queue_name(model))

    def has_spare_time(self, model: Model) -> bool:
        """Whether optional work, such as a partial transcript, would delay no listener or newcomer."""
        return self.speech.has_spare_time(self._queue_name(model))

    def check_room(self, draws: bool) -> None:
        """Refuses a request that no model has room for, before its body is parsed to learn which it names."""
        models = [model for model in self._models.all if (model.task == "images") == draws]
        if models and all(self.queue(model).is_full for model in models):
            raise self.queue(models[0]).full_error()

    def receiving(self) -> contextlib.AbstractContextManager[Callable[[int], None]]:
        """Wraps a request that has a body. Yields a function to call with the size of each piece read."""
        return self._bodies.holding()

    def _queue(self, name: str) -> "Queue":
        if name not in self._queues:
            slots = functools.partial(self._slots, name)
            self._queues[name] = Queue(name, self._settings, self._metrics, slots, self.speech)
            if name.startswith("replies"):
                self._metrics.speech_capacity.labels(name).set_function(lambda: self._capacity(name))
                self._metrics.speech_playing.labels(name).set_function(lambda: self.speech.playing(name))
                self._metrics.speech_held.labels(name).set_function(lambda: self.speech.waiting(name))
        return self._queues[name]

    def _admit_waiting(self) -> None:
        for queue in self._queues.values():
            queue.admit_waiting()

    def _model(self, name: str) -> Model | None:
        return next((model for model in self._models.all if self._queue_name(model) == name), None)

    def _capacity(self, name: str) -> float:
        return capacity(model) if (model := self._model(name)) else math.nan

    def _queue_name(self, model: Model) -> str:
        draws = model.task == "images"
        first = next(other for other in self._models.all if (other.task == "images") == draws)
        return ("pictures" if draws else "replies") + ("" if model.name == first.name else f":{model.name}")

    def _slots(self, name: str) -> int:
        model = self._model(name)
        replicas = model.stages[model.roles[0]].replicas if model else ()
        sequences = sum(replica.info.max_num_seqs for replica in replicas if not replica.problem)
        return self._settings.max_concurrent_requests or max(_SLOTS_PER_SEQUENCE * sequences, _MIN_SLOTS)


@dataclass(eq=False)
class _Waiter:
    speaks_live: bool
    # The lowest goes first.
    order: float
    turn: asyncio.Event = field(default_factory=asyncio.Event)


class Queue:
    """Live requests first, and otherwise in order of arrival. A request keeps its slot until it ends."""

    def __init__(
        self,
        name: str,
        settings: GatewaySettings,
        metrics: Metrics,
        slots: Callable[[], int],
        speech: SpeechAdmission,
    ) -> None:
        self._name, self._settings, self._metrics, self._slots = name, settings, metrics, slots
        self._speech = speech
        self.running = 0
        self.waiting: list[_Waiter] = []
        metrics.admission_slots.labels(name).set_function(slots)
        metrics.admission_running.labels(name).set_function(lambda: self.running)
        metrics.admission_waiting.labels(name).set_function(lambda: len(self.waiting))
        self._waits = metrics.admission_waits.labels(name)
        # A moving average, from which Retry-After is estimated.
        self._mean_hold_seconds = 1.0

    @property
    def is_full(self) -> bool:
        return len(self.waiting) >= self._settings.max_queued_requests and self.running >= self._slots()

    def full_error(self) -> OverloadedError:
        limit = self._settings.max_queued_requests
        return self._refusal("full", f"its queue of {limit} is full (--max-queued-requests)")

    @contextlib.asynccontextmanager
    async def slot(self, call: Call) -> AsyncIterator[None]:
        """Wraps the part of a request that runs on the stages."""
        has_no_queue = len(self.waiting) >= self._settings.max_queued_requests
        if self.is_full or (has_no_queue and call.speaks_live and self._speech.has_backlog(self._name)):
            raise self.full_error()
        waiter = _Waiter(call.speaks_live, time.monotonic() - call.is_live * _LIVE_HEAD_START_SECONDS)
        bisect.insort(self.waiting, waiter, key=lambda x: x.order)
        try:
            self.admit_waiting()
            if not waiter.turn.is_set():
                await self._wait(call, waiter.turn)
            began = time.monotonic()
            with self._speech.running(call, self._name, functools.partial(self._wait, call)):
                yield
            self._mean_hold_seconds += (time.monotonic() - began - self._mean_hold_seconds) / 8
        finally:
            # It may have been given a slot just as it was cancelled.
            if waiter.turn.is_set():
                self.running -= 1
                self.admit_waiting()
            else:
                self.waiting.remove(waiter)

    def admit_waiting(self) -> None:
        if self.waiting and (free := self._slots() - self.running) > 0:
            has_backlog = self._speech.has_backlog(self._name)
            for waiter in [x for x in self.waiting if not (x.speaks_live and has_backlog)][:free]:
                self.running += 1
                self.waiting.remove(waiter)
                waiter.turn.set()

    async def _wait(self, call: Call, turn: asyncio.Event, may_refuse: bool = True) -> None:
        seconds = self._settings.max_queue_seconds if may_refuse else call.remaining()
        began = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                await turn.wait()
        except TimeoutError:
            if not may_refuse:
                message = "The deadline passed while the speech waited for other listeners. Allow more time."
                raise DeadlineError(message) from None
            raise self._refusal("timeout", f"no turn came in {seconds} s (--max-queue-seconds)") from None
        finally:
            waited = time.monotonic() - began
            call.log_fields["queue_seconds"] = call.log_fields.get("queue_seconds", 0) + waited
            self._waits.observe(waited)
            call.span.add("gateway queue", began, began + waited)

    def _refusal(self, reason: str, cause: str) -> OverloadedError:
        self._metrics.admission_refused.labels(self._name, reason).inc()
        slots, ahead = self._slots(), len(self.waiting) + (reason == "full")
        limit = f"runs its limit of {slots} requests"
        if self.running < slots and self._speech.waiting(self._name):
            slots = max(self._speech.playing(self._name), 1)
            ahead += self._speech.waiting(self._name)
            limit = "speaks to as many listeners as it can without gaps"
        seconds = min(math.ceil(self._mean_hold_seconds * ahead / slots), _MAX_RETRY_SECONDS) or 1
        return OverloadedError(
            f"The model {limit}, and {cause}. Try again in {seconds} s.", retry_after=seconds
        )
