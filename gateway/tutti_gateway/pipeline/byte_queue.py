"""A queue that is bounded in bytes, since a message may be of ten bytes or of two million."""

import asyncio
import time
from collections import deque
from typing import Generic, Self, TypeVar

T = TypeVar("T")

# About what Python spends on holding a message, however small.
_OVERHEAD_BYTES = 512


class ByteQueue(Generic[T]):
    """Any number of writers, and one reader that iterates over it."""

    def __init__(self, limit_bytes: int) -> None:
        self._room = limit_bytes
        self._items: deque[tuple[T, int]] = deque()
        self._closed = False
        self._changed = asyncio.Event()
        # How long it has held its writers up, as of the last time that it had room.
        self.full_seconds = 0.0
        self._full_since = 0.0

    async def put(self, item: T, size: int) -> None:
        """Waits while the pipe is full. A closed pipe drops the item."""
        while self._room <= 0 and not self._closed:
            await self._change()
        if not self._closed:
            self._items.append((item, size + _OVERHEAD_BYTES))
            self._room -= size + _OVERHEAD_BYTES
            if self._room <= 0:
                self._full_since = time.monotonic()
            self._changed.set()

    def close(self) -> None:
        """The reader gets what is already in the pipe, and then its end."""
        self._closed = True
        self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._closed:
                raise StopAsyncIteration
            await self._change()
        item, size = self._items.popleft()
        if self._room <= 0 < self._room + size:
            self.full_seconds += time.monotonic() - self._full_since
        self._room += size
        self._changed.set()
        return item

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
