"""A limit on the bytes that all clients together make the gateway hold."""

import contextlib
from collections.abc import Callable, Iterator

from tutti.errors import OverloadedError
from tutti_gateway.allocator import return_memory

_RETRY_SECONDS = 5


class MemoryBudget:
    """A holder of at most `small_bytes` is never refused, so large ones cannot shut it out."""

    def __init__(self, holders: str, max_bytes: int, small_bytes: int, remedy: str) -> None:
        self._max_bytes, self._small_bytes = max_bytes, small_bytes
        self._refusal = f"The {holders} hold the gateway's limit of {max_bytes >> 20} MiB. {remedy}"
        self._held = 0

    @contextlib.contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Wraps one holder. Yields a function to call with each change in its size."""
        own = 0

        def count(change: int) -> None:
            nonlocal own
            if change > 0 and own + change > self._small_bytes and self._held + change > self._max_bytes:
                raise OverloadedError(self._refusal, retry_after=_RETRY_SECONDS)
            own += change
            self._held += change

        try:
            yield count
        finally:
            self._held -= own
            return_memory(own)
