"""The metrics that the gateway and a stage have in common. Every label has a few fixed values.

The gateway names them `tutti_stage_*` and a stage `tutti_replica_*`, so no sum counts anything twice.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.registry import Collector

from tutti.activities import Activity, seconds_spent
from tutti.v1.stage_pb2 import StageDone, StageInfo, StageLoad

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Registry(CollectorRegistry):
    def __init__(self) -> None:
        super().__init__()
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=self)

    def counter(self, name: str, text: str, **labels: Iterable[str]) -> Counter:
        """Each series begins at 0, since `rate()` misses the first increase of a new series."""
        counter = Counter(f"tutti_{name}", text, labels, registry=self)
        for values in itertools.product(*labels.values()) if labels else ():
            counter.labels(*values)
        return counter

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"tutti_{name}", text, labels, registry=self)

    def histogram(self, name: str, text: str, *labels: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        return Histogram(f"tutti_{name}", text, labels, registry=self, buckets=buckets)


class StageTimes:
    """The timings that stages report for finished requests, each measured on the stage's own clock."""

    def __init__(self, registry: Registry, prefix: str, roles: Sequence[str]) -> None:
        self._latency, self._first_output, self._queue = histograms = [
            registry.histogram(f"{prefix}_{name}_seconds", text, "stage")
            for name, text in (
                ("latency", "A stage's first input to its end."),
                ("first_output", "A stage's first input to its first output."),
                ("queue", "Waiting before a stage began work."),
            )
        ]
        for histogram, role in itertools.product(histograms, roles):
            histogram.labels(role)
        self._tokens = registry.counter(f"{prefix}_tokens_total", "Tokens or rows made.", stage=roles)
        self._spent = registry.counter(
            f"{prefix}_time_seconds_total",
            "What requests spent their time on.",
            stage=roles,
            activity=Activity,
        )

    def add(self, role: str, done: StageDone) -> None:
        self._latency.labels(role).observe(done.total_seconds)
        self._queue.labels(role).observe(done.queue_seconds)
        self._tokens.labels(role).inc(done.tokens)
        for activity, seconds in seconds_spent(done).items():
            self._spent.labels(role, activity).inc(max(seconds, 0))
        if done.HasField("first_output_seconds"):
            self._first_output.labels(role).observe(done.first_output_seconds)


class Reading(NamedTuple):
    labels: dict[str, str]
    info: StageInfo
    load: StageLoad


_LOAD_METRICS = {
    "busy_seconds": ("counter", "Time spent computing. Its rate is the busy share."),
    "requests_open": ("gauge", "Streams that are open."),
    "requests_running": ("gauge", "Requests in the step that is being computed."),
    "requests_waiting": ("gauge", "Requests that could run, but wait for room."),
    "batch_size": ("summary", "Requests in each step."),
    "batch_size_limit": ("gauge", "The most requests in one step."),
    "kv_cache_usage_ratio": ("gauge", "The share of the KV cache that requests hold."),
    "preemptions": ("counter", "Times that a request lost its cache blocks to another."),
    "prefix_cache_queries": ("counter", "Prompt tokens looked for in the prefix cache."),
    "prefix_cache_hits": ("counter", "Prompt tokens found in the prefix cache."),
    "spec_decode_num_drafts": ("counter", "Drafts of speculative decoding."),
    "spec_decode_num_draft_tokens": ("counter", "Tokens in those drafts."),
    "spec_decode_num_accepted_tokens": ("counter", "Drafted tokens that were accepted."),
    "media_cache_queries": ("counter", "Lookups in the media cache."),
    "media_cache_hits": ("counter", "Lookups that the media cache answered."),
    "device_memory_used_bytes": ("gauge", "The device's memory that the process holds."),
    "device_memory_total_bytes": ("gauge", "All of the device's memory."),
}


class LoadCollector(Collector):
    """Turns StageLoads into metrics at each scrape, so a step pays only for a few plain counters."""

    def __init__(self, prefix: str, read: Callable[[], Iterable[Reading]]) -> None:
        self._prefix = f"tutti_{prefix}"
        self._read = read

    def collect(self) -> Iterable[Metric]:
        families = {
            name: Metric(f"{self._prefix}_{name}", text, kind) for name, (kind, text) in _LOAD_METRICS.items()
        }
        for labels, info, load in self._read():
            for name, suffix, value in _samples(info, load):
                device = {"device": info.device or "cpu"} if name.startswith("device_") else {}
                families[name].add_sample(f"{self._prefix}_{name}{suffix}", labels | device, value)
        return families.values()


def _samples(info: StageInfo, load: StageLoad) -> Iterator[tuple[str, str, float]]:
    yield "busy_seconds", "_total", load.busy_seconds
    yield "requests_open", "", load.streams
    yield "requests_running", "", load.running
    yield "requests_waiting", "", load.waiting
    yield "batch_size", "_sum", load.batched_requests
    yield "batch_size", "_count", load.batches
    if info.max_num_seqs:
        yield "batch_size_limit", "", info.max_num_seqs
    if load.blocks_total:
        yield "kv_cache_usage_ratio", "", load.blocks_used / load.blocks_total
        yield "preemptions", "_total", load.preemptions
        yield "prefix_cache_queries", "_total", load.prefix_queries
        yield "prefix_cache_hits", "_total", load.prefix_hits
    if load.blocks_total and info.inputs:
        yield "spec_decode_num_drafts", "_total", load.drafts
        yield "spec_decode_num_draft_tokens", "_total", load.draft_tokens
        yield "spec_decode_num_accepted_tokens", "_total", load.accepted_tokens
    if info.inputs:
        yield "media_cache_queries", "_total", load.media_queries
        yield "media_cache_hits", "_total", load.media_hits
    if load.memory_total_bytes:
        yield "device_memory_used_bytes", "", load.memory_used_bytes
        yield "device_memory_total_bytes", "", load.memory_total_bytes
