"""How a server ends. SIGTERM lets the calls in flight finish; Ctrl-C does not wait for them."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Iterator

logger = logging.getLogger(__name__)

# The error code of a call that a draining server refuses. It is safe to retry on another replica.
DRAINING = "draining"


class Shutdown:
    def __init__(self) -> None:
        self.begun = asyncio.Event()
        self.open_calls = 0
        self._may_end = asyncio.Event()

    def follow_signals(self) -> None:
        # A second SIGTERM changes nothing: systemd and a supervisor may each send one.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.begin)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self.hurry)

    def begin(self) -> None:
        self.begun.set()
        if not self.open_calls:
            self._may_end.set()

    def hurry(self) -> None:
        self.begun.set()
        self._may_end.set()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Wraps a call that a drain waits for."""
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1
            if self.begun.is_set() and not self.open_calls:
                self._may_end.set()

    async def drain(self, seconds: float) -> None:
        if self._may_end.is_set():
            return
        logger.info("draining: waiting up to %d s for %d open requests", seconds, self.open_calls)
        try:
            await asyncio.wait_for(self._may_end.wait(), seconds)
        except TimeoutError:
            logger.warning(
                "%d requests are cut off. Raise --drain-seconds to let such finish", self.open_calls
            )
