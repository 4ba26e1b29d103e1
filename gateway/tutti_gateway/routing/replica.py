"""One stage process as the gateway sees it: its channel, health and load."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable

import grpc

from tutti import rpc, stage_tls
from tutti.errors import TuttiError, UnavailableError
from tutti.v1.stage_pb2 import DescribeRequest, Loading, PrioritizeRequest, SpeechLoad, StageInfo, StageLoad
from tutti.v1.stage_pb2_grpc import PriorityServiceStub, StageServiceStub
from tutti_gateway.routing.cache_affinity import CacheAffinity, CacheKeys

logger = logging.getLogger(__name__)

STATES = ("serving", "loading", "draining", "down")

_LOADING = "is still loading its model"
_DRAINING = "is shutting down"
_STATE_OF = {"": "serving", _LOADING: "loading", _DRAINING: "draining"}
_TOO_SLOW = (
    "the %s is slower than real time so far: it works through %.2g s of speech a second. Streamed speech is "
    "served, but has gaps at that rate. Give it a faster device, or ask for whole replies"
)
_POLL_SECONDS = 0.25
# Stages that start with the gateway are soon ready, so at first they are asked more often.
_FIRST_POLL_SECONDS, _FIRST_POLLS = 0.05, 100
_IDLE_POLL_SECONDS = 1.0
_DESCRIBE_SECONDS = 2.5
# A process that accepts connections may miss this many calls of `Describe` in a row: about 40 s.
_MAX_TIMEOUTS = 12
# A stage that loads its model, or runs at a low priority, gets this many times longer for both.
_SLOW_STAGE_FACTOR = 5
_CHANNEL_OPTIONS = [
    *rpc.KEEP_ALIVE,
    # gRPC's own back-off grows to two minutes, for which a restarted stage would stay unused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
]


class Replica:
    """Polls its stage with `Describe` until it is closed."""

    def __init__(self, role: str, address: str, name: str, tls: grpc.ChannelCredentials | None) -> None:
        """`name` is the HOST:PORT that was configured. Under TLS, its certificate must name that host."""
        self.role = role
        self.address = address
        self._name, self._tls = name, tls
        self.channel = self._open_channel()
        # Its last answer, kept while it is down.
        self.info = StageInfo()
        self.load: StageLoad | None = None
        self.speech = SpeechLoad()
        # Ends the sentence "The talker at HOST:PORT ...". Empty while it serves.
        self.problem = "has not answered yet"
        # For each open request, the function that fails it.
        self.open_requests: set[Callable[[TuttiError], None]] = set()
        self.last_message_at = 0.0
        self.last_opened_at = 0.0
        self.cache_affinity = CacheAffinity()
        self._other_gateways_requests = 0
        self._stub = StageServiceStub(self.channel)
        self._priority_stub = PriorityServiceStub(self.channel)
        self._report: PrioritizeRequest | None = None
        self._reporter: asyncio.Task[None] | None = None
        self._timeouts = 0
        self._probe: asyncio.Task[None] | None = None
        self._watcher = asyncio.create_task(self._watch())

    def __str__(self) -> str:
        return f"{self.role} at {self.address}"

    @property
    def state(self) -> str:
        return _STATE_OF.get(self.problem, "down")

    @property
    def request_count(self) -> int:
        """Its open requests: ours as of now, and those of other gateways as of its last answer."""
        return len(self.open_requests) + self._other_gateways_requests

    @property
    def loading(self) -> Loading | None:
        """Its progress, while it fetches or loads a model at first use."""
        is_at_work = self.load and self.load.loading.state in ("downloading", "loading")
        return self.load.loading if self.load and is_at_work else None

    def record_request(self, keys: CacheKeys) -> None:
        self.last_opened_at = time.monotonic()
        # A thinker always has a media cache. Other stages cache nothing unless they have a KV cache.
        if self.info.inputs or (self.load and self.load.blocks_total):
            self.cache_affinity.add(keys)

    def probe(self) -> asyncio.Task[None]:
        """Calls `Describe`, unless such a call is already running."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._describe())
        return self._probe

    def report(self, report: PrioritizeRequest) -> None:
        """Sends it in the background. It replaces any report that is not sent yet."""
        self._report = report
        if not self._watcher.cancelling() and (self._reporter is None or self._reporter.done()):
            self._reporter = asyncio.create_task(self._send_reports())

    async def close(self) -> None:
        for task in filter(None, (self._watcher, self._probe, self._reporter)):
            task.cancel()
        await self.channel.close()

    def fail_requests(self, message: str, code: str, stage: str | None = None) -> None:
        for fail in list(self.open_requests):
            fail(UnavailableError(message, code=code, stage=stage))

    def may_be_down(self) -> bool:
        """True while a failure is suspected, but not yet confirmed."""
        return self._timeouts > 0 or self.channel.get_state() != grpc.ChannelConnectivity.READY

    def _open_channel(self, *more: tuple[str, int]) -> grpc.aio.Channel:
        options = [*_CHANNEL_OPTIONS, ("grpc.default_authority", self._name), *more]
        if self._tls:
            return grpc.aio.secure_channel(self.address, self._tls, options)
        return grpc.aio.insecure_channel(self.address, options)

    async def _watch(self) -> None:
        for count in itertools.count():
            await self.probe()
            pause = _FIRST_POLL_SECONDS if count < _FIRST_POLLS else _POLL_SECONDS
            await asyncio.sleep(pause if self.problem else _IDLE_POLL_SECONDS)

    async def _send_reports(self) -> None:
        while report := self._report:
            self._report = None
            # `Describe` finds out if it is down. A stage of an older version has no such method.
            with contextlib.suppress(grpc.aio.AioRpcError):
                self.speech = (await self._priority_stub.Prioritize(report, timeout=_DESCRIBE_SECONDS)).speech

    async def _describe(self) -> None:
        own_before = len(self.open_requests)
        try:
            answer = await self._stub.Describe(DescribeRequest(), timeout=_DESCRIBE_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                await self._record_timeout()
            else:
                self._set_state(_problem_of(error, self._tls is not None))
            return
        if answer.info.role != self.role:
            self._set_state(f"is a {answer.info.role}, so --{self.role} has the wrong address")
            return
        is_new = (self.problem or self.info.unloaded) and not (answer.draining or answer.info.unloaded)
        self.info, self.speech = answer.info, answer.load.speech
        self._other_gateways_requests = max(answer.load.streams - max(own_before, len(self.open_requests)), 0)
        self._set_state(_DRAINING if answer.draining else "", answer.load)
        if is_new and 0 < self.speech.single_rate < 1:
            logger.warning(_TOO_SLOW, self, self.speech.single_rate)

    async def _record_timeout(self) -> None:
        """A timeout alone proves nothing: the stage may be short of CPU, or the gateway just out of sleep."""
        began = time.monotonic() - _DESCRIBE_SECONDS
        factor = _SLOW_STAGE_FACTOR if self.info.unloaded or self.role == "diffusion" else 1
        if self.last_message_at < began:
            self._timeouts += 1
            if self._timeouts < factor * _MAX_TIMEOUTS and await self._connects(factor * _DESCRIBE_SECONDS):
                return
        if self.last_message_at >= began:
            self._timeouts = 0
            return
        self._set_state("does not answer, and may be frozen")
        self.fail_requests(f"The {self} {self.problem}. Restart it.", "stage_unavailable", self.role)

    async def _connects(self, seconds: float) -> bool:
        """Whether the process runs at all. gRPC's own threads do a handshake, and they need no GIL."""
        async with self._open_channel(("grpc.use_local_subchannel_pool", 1)) as channel:
            try:
                await asyncio.wait_for(channel.channel_ready(), seconds)
            except TimeoutError:
                return False
        return True

    def _set_state(self, problem: str, load: StageLoad | None = None) -> None:
        if problem and not self.problem:
            logger.log(logging.INFO if problem == _DRAINING else logging.WARNING, "the %s %s", self, problem)
            self.cache_affinity = CacheAffinity()  # It comes back as a new process.
        elif self.problem and not problem:
            logger.info("the %s serves", self)
        self.problem, self.load, self._timeouts = problem, load, 0


def _problem_of(error: grpc.aio.AioRpcError, has_tls: bool) -> str:
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "is not a Tutti stage"
    details = error.details() or ""
    return _LOADING if "is still loading" in details else stage_tls.refusal(details, has_tls) or "is down"
