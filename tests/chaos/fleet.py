"""A gateway with two replicas of each stage, the faults injected into them, and their resource use."""

import asyncio
import collections
import contextlib
import signal
import time

import httpx
import psutil

from tests.gateway.scripted import read_metrics
from tests.support.processes import ServerProcess, StageProcess, describe, wait_for
from tests.support.waiting import wait_while_alive

ROLES = ("thinker", "talker", "code2wav")
_FLAGS = ("--disable-log-requests",)
# Small, so that it is full before memory is first read.
_CACHE = {"thinker": ("--kv-cache-memory-bytes", 96 << 20, "--max-model-len", 1024)}
# The gateway gives up on a silent replica after about 7 s.
_PAUSE_SECONDS, _FREEZE_SECONDS = 2, 9
# For the gateway to see that a replica is back.
_RETURN_SECONDS = 4

Usage = collections.namedtuple("Usage", "threads files megabytes")


class Fleet(contextlib.ExitStack):
    """Of each role, the victim is killed and restarted. The survivor is not, so that its leaks add up."""

    def __init__(self, borrowed=None, flags=()):
        """`borrowed` is a `tutti serve` whose stages are the survivors. Nothing is done to those."""
        super().__init__()
        self._borrowed, self._flags = borrowed, flags
        self.faults = collections.Counter()
        # When a survivor was frozen, as [from, to]. Only then may a request fail.
        self.outages = []
        self._busy = set()

    def start(self):
        self.victims = {role: self._stage(role) for role in ROLES}
        own = {} if self._borrowed else {role: self._stage(role) for role in ROLES}
        self.survivors = {
            role: x.address for role, x in (own or self._borrowed.stages()).items() if role in ROLES
        }
        flags = [f"--{role}={self.victims[role].address},{self.survivors[role]}" for role in ROLES]
        self.gateway = self.enter_context(ServerProcess("gateway", *flags, *_FLAGS))
        self._own_survivors = own
        self.wait_until_serving()

    def wait_until_serving(self):
        def is_serving():
            health = self.gateway.health()
            return health and all(stage["serving"] for stage in health.json()["stages"])

        wait_while_alive(self._processes(), is_serving)

    def held(self):
        """What is still held for requests, after waiting for it to be freed."""

        def find():
            addresses = [*self.survivors.values(), *(stage.address for stage in self.victims.values())]
            loads = {address: describe(address).load for address in addresses}
            held = [
                f"{address} holds {getattr(load, name)} {name}"
                for address, load in loads.items()
                for name in ("streams", "sequences", "blocks_used")
                if getattr(load, name)
            ]
            return held + ["the gateway has open requests"] * bool(
                self.metrics()["tutti_requests_in_flight",]
            )

        with contextlib.suppress(AssertionError):
            wait_for(lambda: not find(), 20)
        return find()

    def usage(self):
        """Of each process that has run from the start."""
        pids = {role: stage.popen.pid for role, stage in self._own_survivors.items()}
        processes = {
            name: psutil.Process(pid) for name, pid in ({"gateway": self.gateway.popen.pid} | pids).items()
        }
        return {
            name: Usage(x.num_threads(), x.num_fds(), x.memory_info().rss >> 20)
            for name, x in processes.items()
        }

    def metrics(self):
        return read_metrics(httpx.get(f"{self.gateway.url}/metrics", verify=False, timeout=60).text)

    def tracebacks(self):
        return [process.log for process in self._processes() if "Traceback" in process.log]

    async def inject_fault(self, role, fault):
        """Returns once the stage is back. Does nothing if its last fault is not over."""
        stage = self._own_survivors[role] if fault == "freeze survivor" else self.victims[role]
        if stage.port in self._busy:
            return
        self._busy.add(stage.port)
        await _in_mid_reply(stage)
        self.faults[fault] += 1
        if fault == "freeze survivor":
            self.outages.append(outage := [time.monotonic(), float("inf")])
            await _freeze(stage, _FREEZE_SECONDS)
            outage[1] = time.monotonic() + _RETURN_SECONDS
        elif fault in ("pause", "freeze"):
            await _freeze(stage, _PAUSE_SECONDS if fault == "pause" else _FREEZE_SECONDS)
        else:
            stage.popen.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            await asyncio.to_thread(stage.popen.wait)
            self.victims[role] = self._stage(role, stage.port)
            await asyncio.to_thread(self.victims[role].ready)
        self._busy.remove(stage.port)

    def _stage(self, role, port=None):
        flags = (*_FLAGS, *self._flags, *_CACHE.get(role, ()))
        return self.enter_context(StageProcess(role, *flags, port=port))

    def _processes(self):
        return [self.gateway, *self.victims.values(), *self._own_survivors.values()]


async def _in_mid_reply(stage):
    """Waits a little for it to be computing."""
    for _ in range(100):
        if (answer := await asyncio.to_thread(stage.describe)) and answer.load.running:
            return
        await asyncio.sleep(0.02)


async def _freeze(stage, seconds):
    stage.popen.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        stage.popen.send_signal(signal.SIGCONT)
