"""An LRU cache of embeddings, transcripts and video metadata, for later requests about the same file."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from tutti_runtime.media.cancel import Cancelled
from tutti_runtime.stage.load_meter import meter

# Counted for each entry's key and objects, so that many tiny ones are bounded too.
ENTRY_BYTES = 1024


class _HasSize(Protocol):
    @property
    def nbytes(self) -> int: ...


V = TypeVar("V", bound=_HasSize)
_Compute = Callable[[Cancelled], Awaitable[V]]


@dataclass
class _Pending:
    task: asyncio.Task[Any]
    abandoned: threading.Event
    waiters: int = 0


class MediaCache:
    """For use on one event loop. Values are shared, so callers must not change them."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._entries: OrderedDict[Hashable, tuple[_HasSize, int]] = OrderedDict()
        self._pending: dict[Hashable, _Pending] = {}

    async def get(self, key: Hashable, compute: _Compute[V]) -> V:
        """The value for `key`, computed once for all concurrent callers.

        If every caller is cancelled, so is `compute`. Its argument then returns True, which tells its worker
        threads to stop.
        """
        meter.count_media(hit=key in self._entries or key in self._pending)
        if (value := self.find(key)) is not None:
            return cast(V, value)
        pending = self._pending.get(key)
        if pending is None or pending.task.done():
            abandoned = threading.Event()
            task = asyncio.create_task(self._run(key, compute, abandoned.is_set))
            pending = self._pending[key] = _Pending(task, abandoned)
        pending.waiters += 1
        try:
            return cast(V, await asyncio.shield(pending.task))
        finally:
            self._remove_waiter(key, pending)

    def find(self, key: Hashable) -> Any:
        """The stored value, or None. It does not wait for one that is being computed."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    async def _run(self, key: Hashable, compute: _Compute[V], cancelled: Cancelled) -> V:
        value = await compute(cancelled)
        if not cancelled():  # Work that was told to stop may have returned only a part.
            self.store(key, value)
        return value

    def _remove_waiter(self, key: Hashable, pending: _Pending) -> None:
        pending.waiters -= 1
        if pending.waiters:
            return
        if self._pending.get(key) is pending:
            del self._pending[key]
        if not pending.task.done():
            pending.abandoned.set()
            pending.task.cancel()
            # No caller is left to retrieve its exception, and asyncio would log that.
            pending.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def store(self, key: Hashable, value: _HasSize) -> None:
        size = value.nbytes + ENTRY_BYTES
        if size > self.max_bytes or key in self._entries:
            return
        self._entries[key] = value, size
        self.nbytes += size
        while self.nbytes > self.max_bytes:
            _, (_, dropped) = self._entries.popitem(last=False)
            self.nbytes -= dropped
