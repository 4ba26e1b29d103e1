"""A stage's Prometheus metrics, and a log line for each call."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import start_http_server

from tutti import logs, rpc, tracing
from tutti.errors import CAUSES, OUTCOMES, cause_of, outcome_of
from tutti.metrics import LoadCollector, Reading, Registry, StageTimes
from tutti.v1.stage_pb2 import StageDone
from tutti_runtime.stage.clock import Clock, call_clocks


class Monitor:
    def __init__(self, role: str, read: Callable[[], Iterable[Reading]], serves: Callable[[], bool]) -> None:
        self._role = role
        self._registry = registry = Registry()
        self._times = StageTimes(registry, "replica", [role])
        self._requests = registry.counter(
            "replica_requests_total", "Calls that ended.", stage=[role], outcome=OUTCOMES
        )
        self._errors = registry.counter(
            "replica_errors_total", "Calls that failed or were refused.", stage=[role], cause=CAUSES
        )
        serving = registry.gauge("replica_serving", "0 while loading or draining.", "stage")
        serving.labels(role).set_function(serves)
        registry.register(LoadCollector("replica", read))

    def serve(self, host: str, port: int) -> None:
        """Answers scrapes from a thread of its own."""
        start_http_server(rpc.free_port(host, port, "--metrics-port"), host, self._registry)

    @contextlib.contextmanager
    def call(self, call_id: str, context: rpc.Context) -> Iterator[None]:
        clocks: list[Clock] = []
        call_clocks.set(clocks)  # Each call runs in a task, and so in a context, of its own.
        span = tracing.Span(rpc.headers_of(context))
        span.begin(self._role)
        began, failure = time.monotonic(), None
        try:
            yield
        except BaseException as error:
            failure = asyncio.CancelledError() if rpc.caller_left(context, error) else error
            raise
        finally:
            for phase, start, stop in clocks[0].phases() if clocks else ():
                span.add(f"{self._role} {phase}", start, stop)
            self._ended(
                call_id, span, failure, clocks[0].result if clocks else None, time.monotonic() - began
            )

    def _ended(
        self,
        call_id: str,
        span: tracing.Span,
        error: BaseException | None,
        done: StageDone | None,
        seconds: float,
    ) -> None:
        if done:
            self._times.add(self._role, done)
            # The gateway cancels a call as soon as it has read `done`.
            error = error if isinstance(error, Exception) else None
        self._requests.labels(self._role, outcome_of(error)).inc()
        if cause := cause_of(error):
            self._errors.labels(self._role, cause).inc()
        fields = {"seconds": seconds, **logs.timings(done or StageDone())}
        logs.request(call_id, error, fields)
        span.end(call_id, error, fields)
