"""Admission control: a request runs, waits in a queue for a slot, or is refused with 429."""

import asyncio
import collections
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator

from tutti.errors import OverloadedError
from tutti.settings import GatewaySettings
from tutti_gateway.allocator import return_memory
from tutti_gateway.metrics import Metrics
from tutti_gateway.pipeline.call import Call
from tutti_gateway.routing.model import Model
from tutti_gateway.routing.models import Models

# The limit for the bodies of all open requests together. A small body is never refused.
MAX_HELD_BYTES = 2 << 30
_SMALL_BYTES = 1 << 20
# As many requests as `tutti batch` keeps open.
_MIN_SLOTS = 32
# A reply keeps its slot in the later stages, and the first stage's batch should stay full meanwhile.
_SLOTS_PER_SEQUENCE = 2
# OpenAI's SDKs ignore a longer Retry-After.
_MAX_RETRY_SECONDS = 60
_UPLOAD_RETRY_SECONDS = 5


class Admission:
    """Each model has its own queue, so that a busy one delays no other."""

    def __init__(self, settings: GatewaySettings, models: Models, metrics: Metrics) -> None:
        self._settings, self._models, self._metrics = settings, models, metrics
        self._held_bytes = 0
        self._queues: dict[str, Queue] = {}
        # Those of the first model that replies, and of the first that draws.
        self.replies, self.pictures = self._queue("replies"), self._queue("pictures")

    def queue(self, model: Model) -> "Queue":
        return self._queue(self._queue_name(model))

    def check_room(self, draws: bool) -> None:
        """Refuses a request that no model has room for, before its body is parsed to learn which it names."""
        models = [model for model in self._models.all if (model.task == "images") == draws]
        if models and all(self.queue(model).is_full for model in models):
            raise self.queue(models[0]).full_error()

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Callable[[int], None]]:
        """Wraps a request that has a body. Yields a function to call with the size of each piece read."""
        received = 0

        def count(size: int) -> None:
            nonlocal received
            received += size
            self._held_bytes += size
            if received > _SMALL_BYTES and self._held_bytes > MAX_HELD_BYTES:
                raise OverloadedError(
                    f"The open requests hold the gateway's limit of {MAX_HELD_BYTES >> 20} MiB. "
                    "Try again shortly, or send fewer large files at once.",
                    retry_after=_UPLOAD_RETRY_SECONDS,
                )

        try:
            yield count
        finally:
            self._held_bytes -= received
            return_memory(received)

    def _queue(self, name: str) -> "Queue":
        if name not in self._queues:
            slots = functools.partial(self._slots, name)
            self._queues[name] = Queue(name, self._settings, self._metrics, slots)
        return self._queues[name]

    def _queue_name(self, model: Model) -> str:
        draws = model.task == "images"
        first = next(other for other in self._models.all if (other.task == "images") == draws)
        return ("pictures" if draws else "replies") + ("" if model.name == first.name else f":{model.name}")

    def _slots(self, name: str) -> int:
        model = next((model for model in self._models.all if self._queue_name(model) == name), None)
        replicas = model.stages[model.roles[0]].replicas if model else ()
        sequences = sum(replica.info.max_num_seqs for replica in replicas if not replica.problem)
        return self._settings.max_concurrent_requests or max(_SLOTS_PER_SEQUENCE * sequences, _MIN_SLOTS)


class Queue:
    """First come, first served. A request keeps its slot until it ends, and is never preempted."""

    def __init__(
        self, name: str, settings: GatewaySettings, metrics: Metrics, slots: Callable[[], int]
    ) -> None:
        self._name, self._settings, self._metrics, self._slots = name, settings, metrics, slots
        self.running = 0
        self.waiting: collections.deque[asyncio.Event] = collections.deque()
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
        if self.is_full:
            raise self.full_error()
        turn = asyncio.Event()
        self.waiting.append(turn)
        try:
            self._admit_waiting()
            if not turn.is_set():
                await self._wait(turn, call)
            began = time.monotonic()
            yield
            self._mean_hold_seconds += (time.monotonic() - began - self._mean_hold_seconds) / 8
        finally:
            # It may have been given a slot just as it was cancelled.
            if turn.is_set():
                self.running -= 1
                self._admit_waiting()
            else:
                self.waiting.remove(turn)

    def _admit_waiting(self) -> None:
        slots = self._slots()
        while self.waiting and self.running < slots:
            self.running += 1
            self.waiting.popleft().set()

    async def _wait(self, turn: asyncio.Event, call: Call) -> None:
        seconds = self._settings.max_queue_seconds
        began = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                await turn.wait()
        except TimeoutError:
            raise self._refusal("timeout", f"no turn came in {seconds} s (--max-queue-seconds)") from None
        finally:
            call.log_fields["queue_seconds"] = waited = time.monotonic() - began
            self._waits.observe(waited)

    def _refusal(self, reason: str, cause: str) -> OverloadedError:
        self._metrics.admission_refused.labels(self._name, reason).inc()
        slots, ahead = self._slots(), len(self.waiting) + (reason == "full")
        seconds = min(math.ceil(self._mean_hold_seconds * ahead / slots), _MAX_RETRY_SECONDS)
        return OverloadedError(
            f"The model runs its limit of {slots} requests, and {cause}. Try again in {seconds or 1} s.",
            retry_after=seconds or 1,
        )
