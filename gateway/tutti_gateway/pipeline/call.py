"""One request in the gateway: what travels with it to every stage, and what its log line will say."""

import time

from tutti import logs, rpc
from tutti_gateway.routing.cache_affinity import CacheKeys

# No stage should work for ever on behalf of a client that sets no deadline.
MAX_SECONDS = 3600.0


class Call:
    def __init__(self, client_id: str = "", seconds: float | None = None) -> None:
        self.id = rpc.request_id(client_id)
        self.cache_keys = CacheKeys()
        self.is_admitted = False
        # What ended it, if that was not its answer.
        self.error: BaseException | None = None
        # For the log: numbers and words of our own, never the user's.
        self.log_fields: logs.Fields = {}
        self.stages: dict[str, logs.Fields] = {}
        self._arrived = time.monotonic()
        self._seconds = MAX_SECONDS if seconds is None else min(seconds, MAX_SECONDS)

    def elapsed(self) -> float:
        return time.monotonic() - self._arrived

    def remaining(self) -> float:
        return max(self._seconds - self.elapsed(), 0.0)
