"""Which requests the gateway takes on."""

import contextlib
from collections.abc import Iterator

from tutti.errors import UnavailableError
from tutti.settings import GatewaySettings
from tutti.shutdown import DRAINING, Shutdown
from tutti_gateway.stages import Stages

SHUTTING_DOWN = "The gateway is shutting down. Send the request again."


class Admission:
    def __init__(self, settings: GatewaySettings, stages: Stages, shutdown: Shutdown) -> None:
        self._shutdown = shutdown

    @contextlib.contextmanager
    def admitting(self) -> Iterator[None]:
        """Wraps each request: refuses it during a drain, and makes a later drain wait for it."""
        if self._shutdown.begun.is_set():
            raise UnavailableError(SHUTTING_DOWN, code=DRAINING)
        with self._shutdown.holding():
            yield
