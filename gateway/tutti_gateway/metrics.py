"""The gateway's Prometheus metrics. Every label has a few fixed values, or names a replica or a model."""

import contextlib
import functools
import time
from collections.abc import Iterator

from prometheus_client import Metric, Summary
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tutti import logs
from tutti.activities import BOTTLENECKS
from tutti.errors import CAUSES, OUTCOMES, TuttiError, cause_of, outcome_of
from tutti.metrics import LoadCollector, Reading, Registry, StageTimes
from tutti.v1.gateway_pb2 import HopReport
from tutti_gateway.pipeline.call import Call
from tutti_gateway.routing.models import Models
from tutti_gateway.routing.replica import STATES
from tutti_gateway.routing.stages import Stages

# The routes that run on the stages. Any other is logged, but counted only if it fails.
_ROUTES = ("chat", "completions", "responses", "speech", "transcription", "images")
_HOP_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1, 5)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_FACTORS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 5, 10)


class Metrics:
    def __init__(self, stages: Stages, models: Models) -> None:
        self.registry = Registry()
        self._stages = stages
        self._declare_models(self.registry, models)
        self._declare_requests(self.registry)
        self._declare_admission(self.registry)
        self._declare_replies(self.registry)
        self._declare_stages(self.registry)

    def _declare_requests(self, add: Registry) -> None:
        self._requests = add.counter(
            "requests_total",
            "Requests that ended.",
            door=("rest", "grpc", "realtime"),
            route=_ROUTES,
            outcome=OUTCOMES,
        )
        self._in_flight = add.gauge("requests_in_flight", "Requests that are open.")
        self._seconds = add.histogram("request_seconds", "Arrival to a good end.", "route")
        sources = ("gateway", *self._stages.roles)
        self._errors = add.counter("errors_total", "Failures and refusals.", stage=sources, cause=CAUSES)
        self.retries = add.counter("retries_total", "Calls moved to another replica.", stage=sources[1:])

    def _declare_models(self, add: Registry, models: Models) -> None:
        self._model_requests = add.counter(
            "model_requests_total", "A model's requests.", model=(), outcome=()
        )
        self._model_seconds = add.histogram("model_request_seconds", "Arrival to a good end.", "model")
        self._model_first_token = add.histogram(
            "model_time_to_first_token_seconds", "Arrival to first token.", "model"
        )
        add.register(_ModelCollector(models))

    def _declare_admission(self, add: Registry) -> None:
        self.admission_slots = add.gauge("admission_places", "Requests that may run at once.", "queue")
        self.admission_running = add.gauge("admission_running", "Requests that have a place.", "queue")
        self.admission_waiting = add.gauge("admission_waiting", "Requests that wait for one.", "queue")
        self.speech_capacity = add.gauge("speech_capacity", "Listeners that the stages can serve.", "queue")
        self.speech_playing = add.gauge("speech_listeners", "Listeners whose sound is being made.", "queue")
        self.speech_held = add.gauge("speech_held", "Newcomers whose first sound is held back.", "queue")
        self.admission_waits = Summary(
            "tutti_admission_wait_seconds", "Waits that have ended.", ["queue"], registry=add
        )
        labels = {"queue": ("replies", "pictures"), "reason": ("full", "timeout")}
        self.admission_refused = add.counter("admission_refused", "Requests that got no place.", **labels)

    def _declare_replies(self, add: Registry) -> None:
        self.first_token = add.histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.first_audio = add.histogram("time_to_first_audio_seconds", "Arrival to first sound.")
        self.between_tokens = add.histogram(
            "time_between_tokens_seconds", "From one token to the next.", buckets=_TOKEN_SECONDS
        )
        self.real_time_factor = add.histogram(
            "real_time_factor", "A reply's time over the length of its speech.", buckets=_FACTORS
        )
        self.bottlenecks = add.counter(
            "bottlenecks_total", "Replies by their slowest part.", part=BOTTLENECKS
        )
        self.audio_seconds = add.counter("audio_seconds_total", "Speech made.")
        self.spoken_replies = add.counter(
            "spoken_replies_total", "Replies that had speech.", playback=("smooth", "stuttered")
        )
        self.underruns = add.counter("playback_underruns_total", "Times that a listener ran out of speech.")
        self.underrun_seconds = add.counter("playback_underrun_seconds_total", "The silence of underruns.")

    def _declare_stages(self, add: Registry) -> None:
        self.stage_times = StageTimes(add, "stage", self._stages.roles)
        self.step_seconds = add.histogram("stage_step_seconds", "One step of one picture.", "stage")
        self.transfer_bytes = add.counter("transfer_bytes_total", "Bytes carried over a hop.", hop=())
        self.transfer_seconds = add.histogram(
            "transfer_seconds", "From holding a message to having passed it on.", "hop", buckets=_HOP_SECONDS
        )
        replicas = add.gauge("stage_replicas", "A stage's replicas.", "stage", "state")
        for flag in self._stages.pools:
            for state in STATES:
                replicas.labels(flag, state).set_function(functools.partial(self._count, flag, state))
        add.register(LoadCollector("stage", self._readings))

    @contextlib.contextmanager
    def request(self, call: Call, api: str, route: str) -> Iterator[None]:
        """Wraps a request. Counts, logs and traces it when it ends."""
        call.span.begin(f"{api} {route}")
        try:
            with self._in_flight.track_inprogress() if route in _ROUTES else contextlib.nullcontext():
                yield
        except BaseException as error:
            call.error = call.error or error
            raise
        finally:
            self._ended(call, api, route)

    def _ended(self, call: Call, api: str, route: str) -> None:
        error, seconds = call.error, call.elapsed()
        if route in _ROUTES:
            self._requests.labels(api, route, outcome_of(error)).inc()
            if error is None:
                self._seconds.labels(route).observe(seconds)
        if model := call.log_fields.get("model"):
            self._model_requests.labels(model, outcome_of(error)).inc()
            if error is None:
                self._model_seconds.labels(model).observe(seconds)
            if "first_text_seconds" in call.log_fields:
                self._model_first_token.labels(model).observe(call.log_fields["first_text_seconds"])
        if cause := cause_of(error):
            self._errors.labels((isinstance(error, TuttiError) and error.stage) or "gateway", cause).inc()
        if api == "rest" and isinstance(error, TuttiError):
            call.log_fields.setdefault("status", error.http_status)  # A refusal is logged before it is sent.
        stages = {role: call.stages[role] for role in self._stages.roles if role in call.stages}
        fields = {"door": api, "route": route, "seconds": seconds, **call.log_fields, "stages": stages}
        logs.request(call.id, error, fields)
        call.span.end(call.id, error, fields)

    def _count(self, flag: str, state: str) -> int:
        return sum(replica.state == state for replica in self._stages.pools[flag].replicas)

    def _readings(self) -> list[Reading]:
        return [
            Reading({"stage": flag, "replica": replica.address}, replica.info, replica.load)
            for flag, pool in self._stages.pools.items()
            for replica in pool.replicas
            if replica.load
        ]


class _ModelCollector(Collector):
    """Read at each scrape, so that a model's series end when it is no longer served."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        serving = GaugeMetricFamily("tutti_model_serving", "1 if all its stages serve.", labels=["model"])
        replicas = GaugeMetricFamily(
            "tutti_model_replica", "1 for each replica that a model uses.", labels=["model", "replica"]
        )
        for model in (model for model in self._models.all if model.name):
            serving.add_metric([model.name], not model.problem())
            for replica in (x for stage in model.stages.values() for x in stage.replicas if x.load):
                replicas.add_metric([model.name, replica.address], 1)
        yield from (serving, replicas)


class Hop:
    """The bytes and time of one request's transfers from one process to the next."""

    def __init__(self, metrics: Metrics, source: str, target: str) -> None:
        self.report = HopReport(source=source, target=target)
        self._bytes = metrics.transfer_bytes.labels(f"{source}_to_{target}")
        self._seconds = metrics.transfer_seconds.labels(f"{source}_to_{target}")

    def add(self, size: int, held_since: float) -> None:
        seconds = time.monotonic() - held_since
        self.report.messages += 1
        self.report.bytes += size
        self.report.seconds += seconds
        self._bytes.inc(size)
        self._seconds.observe(seconds)
