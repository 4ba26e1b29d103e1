"""Counts busy time and batch sizes. A stage is one process, so all of its threads share one meter."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tutti.v1.stage_pb2 import StageLoad


class LoadMeter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers = 0
        self._busy_since = 0.0
        self._busy_seconds = 0.0
        self._running = 0
        self._batches = 0
        self._batched = 0
        self._media_queries = 0
        self._media_hits = 0

    @contextlib.contextmanager
    def working(self, batch_size: int = 0) -> Iterator[None]:
        """Wraps one step of `batch_size` requests, or other computing. Time that overlaps counts once."""
        with self._lock:
            if not self._workers:
                self._busy_since = time.monotonic()
            self._workers += 1
            self._running += batch_size
            self._batches += bool(batch_size)
            self._batched += batch_size
        try:
            yield
        finally:
            with self._lock:
                self._workers -= 1
                self._running -= batch_size
                if not self._workers:
                    self._busy_seconds += time.monotonic() - self._busy_since

    def count_media(self, hit: bool) -> None:
        with self._lock:
            self._media_queries += 1
            self._media_hits += hit

    def read(self) -> StageLoad:
        with self._lock:
            # A picture's step may outlast a scrape, so the one in progress counts too.
            unfinished = time.monotonic() - self._busy_since if self._workers else 0.0
            return StageLoad(
                running=self._running,
                busy_seconds=self._busy_seconds + unfinished,
                batches=self._batches,
                batched_requests=self._batched,
                media_queries=self._media_queries,
                media_hits=self._media_hits,
            )


meter = LoadMeter()
