"""A queue with a limit in bytes, since messages range from ten bytes to megabytes."""

import asyncio
import time
from collections import deque
from typing import Generic, Self, TypeVar

T = TypeVar("T")

# Roughly Python's memory overhead for one message.
_OVERHEAD_BYTES = 512


class ByteQueue(Generic[T]):
    """Any number of writers, and one reader that iterates over it."""

    def __init__(self, limit_bytes: int) -> None:
        self._free_bytes = limit_bytes
        self._items: deque[tuple[T, int]] = deque()
        self._closed = False
        self._changed = asyncio.Event()
        # The total time spent full. It is updated each time that space becomes free.
        self.full_seconds = 0.0
        self._full_since = 0.0

    async def put(self, item: T, size: int) -> None:
        """Waits while the queue is full. A closed queue drops the item."""
        while self.is_full() and not self._closed:
            await self._wait_for_change()
        if not self._closed:
            self._items.append((item, size + _OVERHEAD_BYTES))
            self._free_bytes -= size + _OVERHEAD_BYTES
            if self.is_full():
                self._full_since = time.monotonic()
            self._changed.set()

    def is_full(self) -> bool:
        return self._free_bytes <= 0

    def close(self) -> None:
        """The reader gets what is already in the queue, and then its end."""
        self._closed = True
        self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._closed:
                raise StopAsyncIteration
            await self._wait_for_change()
        item, size = self._items.popleft()
        if self._free_bytes <= 0 < self._free_bytes + size:
            self.full_seconds += time.monotonic() - self._full_since
        self._free_bytes += size
        self._changed.set()
        return item

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
