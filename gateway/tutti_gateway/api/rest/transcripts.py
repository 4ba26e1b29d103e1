"""The transcripts of recent spoken replies, for a later turn that gives only `audio.id`."""

import time
from collections import OrderedDict
from collections.abc import Callable

LIFETIME_SECONDS = 3600
_MAX_CHARACTERS = 16 << 20
# Counted for each entry, so that short ones are bounded too.
_ENTRY_COST = 256


class Transcripts:
    def __init__(self, capacity: int = _MAX_CHARACTERS, clock: Callable[[], float] = time.time) -> None:
        self._entries: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self._free = capacity
        self._clock = clock

    def keep(self, audio_id: str, text: str) -> int:
        """Returns when it expires, as a Unix time. If the store is full, the oldest are evicted sooner."""
        expires_at = int(self._clock()) + LIFETIME_SECONDS
        self._entries[audio_id] = (text, expires_at)
        self._free -= len(text) + _ENTRY_COST
        while self._entries and (self._free < 0 or self.find(next(iter(self._entries))) is None):
            _, (dropped, _) = self._entries.popitem(last=False)
            self._free += len(dropped) + _ENTRY_COST
        return expires_at

    def find(self, audio_id: str) -> str | None:
        text, expires_at = self._entries.get(audio_id, ("", 0))
        return text if self._clock() < expires_at else None
