"""Counts busy time and batch sizes. A stage is one process, so all of its threads share one meter."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tutti.v1.stage_pb2 import StageLoad


class LoadMeter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers = 0
        self._busy_since = 0.0
        self._busy_seconds = 0.0
        self._counts: dict[str, Any] = defaultdict(int)  # By the name of their field in `StageLoad`.

    @contextlib.contextmanager
    def working(self, batch_size: int = 0) -> Iterator[None]:
        """Wraps one step of `batch_size` requests, or other computing. Time that overlaps counts once."""
        with self._lock:
            if not self._workers:
                self._busy_since = time.monotonic()
            self._workers += 1
            self._counts["running"] += batch_size
            self._counts["batches"] += bool(batch_size)
            self._counts["batched_requests"] += batch_size
        try:
            yield
        finally:
            with self._lock:
                self._workers -= 1
                self._counts["running"] -= batch_size
                if not self._workers:
                    self._busy_seconds += time.monotonic() - self._busy_since

    def count_media(self, hit: bool) -> None:
        with self._lock:
            self._counts["media_queries"] += 1
            self._counts["media_hits"] += hit

    def read(self) -> StageLoad:
        with self._lock:
            # A picture's step may outlast a scrape, so the one in progress counts too.
            unfinished = time.monotonic() - self._busy_since if self._workers else 0.0
            return StageLoad(busy_seconds=self._busy_seconds + unfinished, **self._counts)


meter = LoadMeter()
