"""What has been made from media, kept for the next question about it."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from tutti_runtime.media.cancel import Cancelled
from tutti_runtime.stage.meter import meter

# Counted for each entry's key and objects, so that many tiny ones are bounded too.
ENTRY_BYTES = 1024


class Weighed(Protocol):
    @property
    def nbytes(self) -> int: ...


V = TypeVar("V", bound=Weighed)


@dataclass
class _Making:
    task: asyncio.Task[Any]
    abandoned: threading.Event
    waiters: int = 0


class MediaCache:
    """Drops the least recently used. For one event loop; values are shared, so nobody may change them."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._kept: OrderedDict[Hashable, tuple[Weighed, int]] = OrderedDict()
        self._making: dict[Hashable, _Making] = {}

    async def get(self, key: Hashable, make: Callable[[Cancelled], Awaitable[V]]) -> V:
        """The value for `key`, made once however many ask.

        When the last of them leaves, `make` is cancelled, and the callable that it was given turns true for
        the threads that work for it.
        """
        meter.count_media(hit=key in self._kept or key in self._making)
        if key in self._kept:
            self._kept.move_to_end(key)
            return cast(V, self._kept[key][0])
        making = self._making.get(key)
        if making is None or making.task.done():
            abandoned = threading.Event()
            task = asyncio.create_task(self._make(key, make, abandoned.is_set))
            making = self._making[key] = _Making(task, abandoned)
        making.waiters += 1
        try:
            return cast(V, await asyncio.shield(making.task))
        finally:
            self._leave(key, making)

    async def _make(self, key: Hashable, make: Callable[[Cancelled], Awaitable[V]], left: Cancelled) -> V:
        value = await make(left)
        if not left():  # Work that was told to stop may have returned only a part.
            self._keep(key, value)
        return value

    def _leave(self, key: Hashable, making: _Making) -> None:
        making.waiters -= 1
        if making.waiters:
            return
        if self._making.get(key) is making:
            del self._making[key]
        if not making.task.done():
            making.abandoned.set()
            making.task.cancel()
            # Nobody is left to hear how it ends, and asyncio would log that.
            making.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def _keep(self, key: Hashable, value: Weighed) -> None:
        size = value.nbytes + ENTRY_BYTES
        if size > self.max_bytes:
            return
        self._kept[key] = value, size
        self.nbytes += size
        while self.nbytes > self.max_bytes:
            _, (_, dropped) = self._kept.popitem(last=False)
            self.nbytes -= dropped
