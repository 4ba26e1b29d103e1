"""What vLLM reports after each step: its load, and the states that `StatesConnector` read."""

from collections.abc import Callable

from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from tutti.v1.stage_pb2 import StageLoad


class StatLogger(StatLoggerBase):
    def __init__(self, receive_states: Callable[[str, bytes], None]) -> None:
        self._receive_states = receive_states
        # Replaced and never changed, as another thread reads it.
        self.load = StageLoad()

    def set_blocks(self, blocks: int) -> None:
        self.load = StageLoad(blocks_total=blocks)

    def log_engine_initialized(self) -> None:
        pass

    def record(
        self, scheduler_stats: SchedulerStats | None, iteration_stats: IterationStats | None, **_: object
    ) -> None:
        if (stats := scheduler_stats) is None:
            return
        for name, rows in (stats.kv_connector_stats or {}).items():
            self._receive_states(name, rows)
        last, waiting = self.load, stats.num_waiting_reqs + stats.num_skipped_waiting_reqs
        tokens = iteration_stats.num_generation_tokens if iteration_stats else 0
        self.load = StageLoad(
            sequences=stats.num_running_reqs + waiting,
            running=stats.num_running_reqs,
            waiting=waiting,
            blocks_used=round(stats.kv_cache_usage * last.blocks_total),
            blocks_total=last.blocks_total,
            steps=last.steps + bool(tokens or stats.num_running_reqs),
            batches=last.batches + bool(tokens),
            batched_requests=last.batched_requests + tokens,
            preemptions=last.preemptions + (iteration_stats.num_preempted_reqs if iteration_stats else 0),
            prefix_queries=last.prefix_queries + stats.prefix_cache_stats.queries,
            prefix_hits=last.prefix_hits + stats.prefix_cache_stats.hits,
        )
