"""The engine's thread, and the asyncio interface to it."""

import asyncio
import contextlib
import functools
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from tutti.activities import Activity
from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.request import MAX_UNREAD, AnyRequest, Out, Request
from tutti_runtime.engine.scheduler import Span
from tutti_runtime.stage.failures import exit_on_crash, run_batch
from tutti_runtime.stage.scheduling.priorities import POLL_SECONDS

# A change to a request, to be made on the engine's thread.
Update = Callable[[], None]

# On a small machine, sending each token separately takes a third of the cores from a fast model.
_COALESCE_SECONDS = 0.04


@dataclass
class _Delivery:
    """Messages of one request that are sent from the engine's thread together."""

    messages: list[Any] = field(default_factory=list)
    is_last: bool = False
    error: Exception | None = None


@dataclass(frozen=True, eq=False)
class _Reader:
    loop: asyncio.AbstractEventLoop
    deliveries: asyncio.Queue[_Delivery] = field(default_factory=asyncio.Queue)


class StepLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: queue.SimpleQueue[Update] = queue.SimpleQueue()
        self._readers: dict[AnyRequest, _Reader] = {}
        # Messages that are not sent yet, and the time by which they must be.
        self._pending: dict[_Reader, _Delivery] = defaultdict(_Delivery)
        self._send_by = math.inf
        self._step_seconds = 0.0
        # Sending wakes the event loop, which would take the GIL while a card waits for its next step.
        engine.meanwhile = self._send_if_due
        threading.Thread(target=self._run, name="step", daemon=True).start()

    async def stream(
        self, request: Request[Out], updates: AsyncIterator[Update]
    ) -> AsyncGenerator[Out, None]:
        """Runs the request and yields what it emits. Closing the generator removes it within a step."""
        reader = _Reader(asyncio.get_running_loop())
        request.clock.set_scheduled(Activity.QUEUE_WAIT)
        self._commands.put(functools.partial(self._add, request, reader))
        feeding = asyncio.create_task(self._feed(request, updates, reader))
        try:
            while True:
                delivery = await reader.deliveries.get()
                for message in request.packed(delivery.messages):
                    yield message
                if delivery.error:
                    raise delivery.error
                if delivery.is_last:
                    return
                request.read += len(delivery.messages)
                if 0 < MAX_UNREAD - (request.sent - request.read) <= len(delivery.messages):
                    self._commands.put(lambda: None)  # It can run again, and the loop may be asleep.
        finally:
            feeding.cancel()
            self._commands.put(functools.partial(self._drop, request))

    async def _feed(self, request: AnyRequest, updates: AsyncIterator[Update], reader: _Reader) -> None:
        try:
            async for update in updates:
                self._commands.put(functools.partial(self._apply, request, update))
        except Exception as error:
            reader.deliveries.put_nowait(_Delivery(error=error))

    # The rest runs on the engine's thread.

    @exit_on_crash()
    def _run(self) -> None:
        self._engine.backend.enter_thread()
        while True:
            while not self._commands.empty():
                self._commands.get()()
            if not self._step():
                # Paused requests wait for no command.
                with contextlib.suppress(queue.Empty):
                    self._commands.get(timeout=POLL_SECONDS if self._engine.scheduler.waiting else None)()

    def _step(self) -> bool:
        spans, start = self._engine.schedule(), time.monotonic()
        self._record_activities(spans)
        has_prefill = any(len(span) > 1 for span in spans)
        if not spans or has_prefill:  # Before sleeping, or a slow prefill.
            self._send()
        elif not self._engine.backend.is_asynchronous:
            self._send_if_due()
        if not spans:
            return False
        run_batch(self._engine.backend, spans, self._engine.run, self._fail)
        self._step_seconds = time.monotonic() - start
        for span in spans:
            self._apply(span.sequence)
        if has_prefill:  # A first token must not wait for the next launch, which may have to record a graph.
            self._send_if_due()
        return True

    def _record_activities(self, spans: list[Span[AnyRequest]]) -> None:
        running = {span.sequence for span in spans}
        for request in self._readers:
            request.clock.set_scheduled(Activity.WORK if request in running else request.waits_for)

    def _fail(self, span: Span[AnyRequest], error: Exception) -> None:
        self._end(span.sequence, error)

    def _add(self, request: AnyRequest, reader: _Reader) -> None:
        self._readers[request] = reader
        self._apply(request, functools.partial(self._engine.add, request))

    def _drop(self, request: AnyRequest) -> None:
        self._readers.pop(request, None)
        self._engine.remove(request)

    def _apply(self, request: AnyRequest, update: Update = lambda: None) -> None:
        if request not in self._readers:
            return
        failure = None
        try:
            update()
            self._engine.settle(request)
        except Exception as error:
            failure = error  # What it had emitted by then is still sent.
        if request.outbox:
            self._delivery(request, _COALESCE_SECONDS if request.is_patient else 0).messages += request.outbox
            request.sent += len(request.outbox)
            request.outbox = []
        if failure or request.finished:
            self._end(request, failure)

    def _end(self, request: AnyRequest, error: Exception | None = None) -> None:
        delivery = self._delivery(request, 0)
        delivery.is_last, delivery.error = True, error
        self._drop(request)

    def _delivery(self, request: AnyRequest, seconds: float) -> _Delivery:
        """The request's next delivery, which will be sent within `seconds`."""
        self._send_by = min(self._send_by, time.monotonic() + seconds)
        return self._pending[self._readers[request]]

    def _send_if_due(self) -> None:
        """Sends if one more step would be too late."""
        if time.monotonic() + self._step_seconds >= self._send_by:
            self._send()

    def _send(self) -> None:
        for reader, delivery in self._pending.items():
            with contextlib.suppress(RuntimeError):  # The event loop has closed: the stage is shutting down.
                reader.loop.call_soon_threadsafe(reader.deliveries.put_nowait, delivery)
        self._pending.clear()
        self._send_by = math.inf
