"""One request's context: its id and deadline, which go to every stage, and the fields of its log line."""

import time

from tutti import logs, rpc
from tutti_gateway.routing.cache_affinity import CacheKeys

# The deadline of a request whose client sets none.
MAX_SECONDS = 3600.0


class Call:
    def __init__(self, client_id: str = "", seconds: float | None = None) -> None:
        self.id = rpc.request_id(client_id)
        self.cache_keys = CacheKeys()
        # Set if the request failed or was cancelled.
        self.error: BaseException | None = None
        # Never put the user's text in these.
        self.log_fields: logs.Fields = {}
        self.stages: dict[str, logs.Fields] = {}
        self._arrived = time.monotonic()
        self._seconds = MAX_SECONDS if seconds is None else min(seconds, MAX_SECONDS)

    def elapsed(self) -> float:
        return time.monotonic() - self._arrived

    def remaining(self) -> float:
        return max(self._seconds - self.elapsed(), 0.0)
