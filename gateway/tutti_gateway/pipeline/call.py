"""One request's context: its id and deadline, which go to every stage, and the fields of its log line."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from tutti import logs, rpc, tracing
from tutti.errors import TuttiError
from tutti.priority import BACKGROUND
from tutti.v1.stage_pb2 import Loading
from tutti_gateway.media.uploads import Uploads
from tutti_gateway.pipeline.playback import Listener
from tutti_gateway.routing.cache_affinity import CacheKeys

# The deadline of a request whose client sets none.
MAX_SECONDS = 3600.0

LoadingListener = Callable[[Loading], Awaitable[None]]


class Call:
    def __init__(
        self, client_id: str = "", seconds: float | None = None, headers: tracing.Headers | None = None
    ) -> None:
        """`headers` may name the client's trace."""
        self.id, self.span = rpc.request_id(client_id), tracing.Span(headers)
        self.uploads = Uploads()
        self.cache_keys = CacheKeys()
        # Set if the request failed or was cancelled.
        self.error: BaseException | None = None
        # Never put the user's text in these.
        self.log_fields: logs.Fields = {}
        self.stages: dict[str, logs.Fields] = {}
        self.on_loading: LoadingListener | None = None
        # Its text is streamed in, so its latency and its gaps say little about the server.
        self.is_paced_by_client = False
        # False if the client gets the reply only when it is whole.
        self.is_streamed = True
        # Someone waits for it in a conversation; and it has sound that they hear as it is made.
        self.is_live = self.speaks_live = False
        # Admission sets these. `priority` goes to every stage.
        self.priority = BACKGROUND
        self.listener: Listener | None = None
        self.ran_alone = True
        self._arrived = time.monotonic()
        self._seconds = MAX_SECONDS if seconds is None else min(seconds, MAX_SECONDS)

    @contextlib.contextmanager
    def reporting_loads(self, listener: LoadingListener | None) -> Iterator[None]:
        """`listener` is told how far a stage is, while the request waits for it to load its model."""
        self.on_loading = listener
        try:
            yield
        finally:
            self.on_loading = None  # It refers to the request, so this breaks a reference cycle.

    def release(self) -> None:
        """Frees what the request holds. Its error's traceback refers to its body, and back to this object."""
        self.uploads.clear()
        error, self.error = self.error, None
        # A bug's traceback has yet to be logged.
        if isinstance(error, TuttiError | asyncio.CancelledError):
            error.__traceback__ = error.__context__ = None

    def elapsed(self) -> float:
        return time.monotonic() - self._arrived

    def remaining(self) -> float:
        return max(self._seconds - self.elapsed(), 0.0)
