"""Which requests the gateway takes on: some run, some wait their turn, and the rest are refused."""

import asyncio
import collections
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from tutti.errors import OverloadedError
from tutti.settings import GatewaySettings
from tutti_gateway.pipeline.call import Call
from tutti_gateway.routing.stages import Stages

# The bodies of all open requests together. A small one is never refused for the sake of the large.
MAX_HELD_BYTES = 2 << 30
_SMALL_BYTES = 1 << 20
# What `tutti batch` keeps open.
_LEAST_PLACES = 32
# A reply goes on through the later stages after the first is done with it, and the first should stay full.
_PLACES_PER_SEQUENCE = 2
# OpenAI's SDKs ignore a longer Retry-After.
_LONGEST_RETRY_SECONDS = 60
_UPLOAD_RETRY_SECONDS = 5


class Admission(Collector):
    def __init__(self, settings: GatewaySettings, stages: Stages) -> None:
        self._settings, self._stages = settings, stages
        self._held_bytes = 0
        # A picture takes far longer than a reply, and on another stage, so neither waits for the other.
        self.replies = Queue("replies", settings, functools.partial(self._places, "thinker"))
        self.pictures = Queue("pictures", settings, functools.partial(self._places, "diffusion"))

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Callable[[int], None]]:
        """Wraps a request that has a body. Gives a function to call with the size of each piece of it."""
        own = 0

        def count(size: int) -> None:
            nonlocal own
            own += size
            self._held_bytes += size
            if own > _SMALL_BYTES and self._held_bytes > MAX_HELD_BYTES:
                raise OverloadedError(
                    f"The open requests hold the gateway's limit of {MAX_HELD_BYTES >> 20} MiB. "
                    "Try again shortly, or send fewer large files at once.",
                    retry_after=_UPLOAD_RETRY_SECONDS,
                )

        try:
            yield count
        finally:
            self._held_bytes -= own

    def _places(self, role: str) -> int:
        serving = (x for x in self._stages.replicas if x.role == role and not x.problem)
        sequences = sum(replica.info.max_num_seqs for replica in serving)
        return self._settings.max_concurrent_requests or max(_PLACES_PER_SEQUENCE * sequences, _LEAST_PLACES)

    def collect(self) -> Iterator[Metric]:
        labels = ["queue"]
        places = GaugeMetricFamily("tutti_admission_places", "Requests that may run at once.", labels=labels)
        running = GaugeMetricFamily("tutti_admission_running", "Requests that have a place.", labels=labels)
        waiting = GaugeMetricFamily("tutti_admission_waiting", "Requests that wait for one.", labels=labels)
        waits = SummaryMetricFamily("tutti_admission_wait_seconds", "Waits that have ended.", labels=labels)
        refused = CounterMetricFamily(
            "tutti_admission_refused", "Requests that got no place.", labels=[*labels, "reason"]
        )
        for queue in (self.replies, self.pictures):
            places.add_metric([queue.name], queue.places())
            running.add_metric([queue.name], queue.running)
            waiting.add_metric([queue.name], len(queue.waiting))
            waits.add_metric([queue.name], queue.waits, queue.waited_seconds)
            for reason, number in queue.refused.items():
                refused.add_metric([queue.name, reason], number)
        yield from (places, running, waiting, waits, refused)


class Queue:
    """First come, first served. A request keeps its place to its end, so nothing later can cut it off."""

    def __init__(self, name: str, settings: GatewaySettings, places: Callable[[], int]) -> None:
        self.name, self.places = name, places
        self.running = 0
        self.waiting: collections.deque[asyncio.Event] = collections.deque()
        self.refused = {"full": 0, "timeout": 0}
        self.waits, self.waited_seconds = 0, 0.0
        self._settings = settings
        # For how long a place is usually kept.
        self._usual_seconds = 1.0

    @contextlib.asynccontextmanager
    async def slot(self, call: Call) -> AsyncIterator[None]:
        """Wraps the part of a request that runs on the stages."""
        turn = asyncio.Event()
        self.waiting.append(turn)
        try:
            self._let_in()
            if not turn.is_set():
                await self._wait(turn, call)
            began, call.is_admitted = time.monotonic(), True
            yield
            self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 8
        finally:
            call.is_admitted = False
            # Its turn may have come just as it left.
            if turn.is_set():
                self.running -= 1
                self._let_in()
            else:
                self.waiting.remove(turn)

    def _let_in(self) -> None:
        places = self.places()
        while self.waiting and self.running < places:
            self.running += 1
            self.waiting.popleft().set()

    async def _wait(self, turn: asyncio.Event, call: Call) -> None:
        longest, seconds = self._settings.max_queued_requests, self._settings.max_queue_seconds
        if len(self.waiting) > longest:
            raise self._refusal("full", f"its queue of {longest} is full (--max-queued-requests)")
        began = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                await turn.wait()
        except TimeoutError:
            raise self._refusal("timeout", f"no turn came in {seconds} s (--max-queue-seconds)") from None
        finally:
            call.log_fields["queue_seconds"] = waited = time.monotonic() - began
            self.waits += 1
            self.waited_seconds += waited

    def _refusal(self, reason: str, cause: str) -> OverloadedError:
        self.refused[reason] += 1
        places = self.places()
        seconds = min(math.ceil(self._usual_seconds * len(self.waiting) / places), _LONGEST_RETRY_SECONDS)
        return OverloadedError(
            f"The server runs its limit of {places} requests, and {cause}. Try again in {seconds or 1} s.",
            retry_after=seconds or 1,
        )
