"""Real Tutti processes on loopback, for tests and benchmarks."""

import collections
import contextlib
import os
import subprocess
import sys
import tempfile
import time

import grpc
import httpx
import openai

from tutti.rpc import free_port
from tutti.v1.gateway_pb2 import ChatRequest, GatewayServiceDescribeRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.stage_pb2 import DescribeRequest
from tutti.v1.stage_pb2_grpc import StageServiceStub

HOST = "127.0.0.1"
# Making a client loads the CA bundle. A poll that did so each time would take a core from the servers.
_POLLER = httpx.Client(timeout=30, limits=httpx.Limits(max_keepalive_connections=0))


def wait_for(condition, seconds=240):
    """The first true value of `condition()`. The limit only stops a hang: it is no measure of speed."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"{condition} was still false after {seconds} s"
        time.sleep(0.05 if waited < 2 else 0.2)
    return value


def clean_environment(**variables):
    others = (key for key in os.environ if not key.startswith("TUTTI_") or key == "TUTTI_WEIGHT_CACHE_DIR")
    return {key: os.environ[key] for key in others} | variables


def run_tutti(*arguments, env=None, **options):
    """Runs a command to its end."""
    command = [sys.executable, "-m", "tutti", *map(str, arguments)]
    variables = clean_environment(**(env or {}))
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300, **options)


class Process(contextlib.AbstractContextManager):
    """A `tutti` command that runs until the block ends."""

    def __init__(self, *arguments, env=None, program=(sys.executable, "-m", "tutti"), cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed on exit)
        self.started = time.monotonic()
        self.popen = subprocess.Popen(
            [*program, *map(str, arguments)],
            env=clean_environment(**(env or {})),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        with open(self._log.name, errors="replace") as file:  # noqa: PTH123
            return file.read()

    def wait_until(self, condition, seconds=240):
        def check():
            assert self.popen.poll() is None, self.log
            return condition()

        return wait_for(check, seconds)

    def stop(self):
        self.popen.terminate()
        try:
            self.popen.wait(30)
        finally:
            self.popen.kill()

    def __exit__(self, *_):
        with self._log:
            self.stop()


def describe(address):
    """A stage's DescribeResponse, or None while it does not serve."""
    with grpc.insecure_channel(address) as channel, contextlib.suppress(grpc.RpcError):
        return StageServiceStub(channel).Describe(DescribeRequest(), timeout=10)
    return None


class StageProcess(Process):
    """`tutti stage ROLE`. Several can load at once: call `ready()` on each after making them all."""

    def __init__(self, role, *flags, port=None, **options):
        self.port = port or free_port(HOST)
        self.address = f"{HOST}:{self.port}"
        super().__init__("stage", role, "--port", self.port, *flags, **options)

    def describe(self):
        return describe(self.address)

    def ready(self):
        self.wait_until(self.describe)
        return self


class ServerProcess(Process):
    """`tutti serve` or `tutti gateway`."""

    def __init__(self, command, *flags, **options):
        port, grpc_port = free_port(HOST), free_port(HOST)
        self.url = f"http://{HOST}:{port}"
        self.grpc_address = f"{HOST}:{grpc_port}"
        super().__init__(command, "--port", port, "--grpc-port", grpc_port, *flags, **options)

    def health(self):
        """The response of /health, or None while nothing listens."""
        with contextlib.suppress(httpx.TransportError):
            return _POLLER.get(f"{self.url}/health")
        return None

    def ready(self, status=200):
        self.wait_until(lambda: getattr(self.health(), "status_code", None) == status)
        return self

    def client(self, api_key="none"):
        http = openai.DefaultHttpxClient(verify=False)  # It is plain HTTP, so the CA bundle would be wasted.
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=http)

    def stages(self):
        """Each role's StageStatus."""
        with grpc.insecure_channel(self.grpc_address) as channel:
            answer = GatewayServiceStub(channel).Describe(GatewayServiceDescribeRequest(), timeout=30)
        return {stage.role: stage for stage in answer.stages}

    def loads(self):
        return {role: describe(stage.address).load for role, stage in self.stages().items()}

    def wait_until_idle(self):
        """Waits until no stage holds anything for any request."""
        wait_for(
            lambda: not any(x.streams or x.sequences or x.blocks_used for x in self.loads().values()), 30
        )

    def chat(self, **start):
        """The gateway's gRPC answer, as lists of events by kind."""
        events = collections.defaultdict(list)
        with grpc.insecure_channel(self.grpc_address) as channel:
            for event in GatewayServiceStub(channel).Chat(iter([ChatRequest(start=start)]), timeout=300):
                events[event.WhichOneof("kind")].append(getattr(event, event.WhichOneof("kind")))
        return events
