"""The engine's thread, and the way to it from asyncio."""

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

from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.request import MAX_UNREAD, AnyRequest, Out, Request
from tutti_runtime.engine.scheduler import Span
from tutti_runtime.stage.failures import exit_on_crash, run_batch

# A change to a request, to be made on the engine's thread.
Update = Callable[[], None]

# On a small machine, passing each token on by itself takes a third of the cores from a fast model.
_GATHER_SECONDS = 0.04


@dataclass
class _Parcel:
    """Messages of one request that leave the engine's thread together."""

    messages: list[Any] = field(default_factory=list)
    is_last: bool = False
    error: Exception | None = None


@dataclass(frozen=True, eq=False)
class _Reader:
    loop: asyncio.AbstractEventLoop
    parcels: asyncio.Queue[_Parcel] = field(default_factory=asyncio.Queue)


class StepLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: queue.SimpleQueue[Update] = queue.SimpleQueue()
        self._readers: dict[AnyRequest, _Reader] = {}
        # What waits to leave, and by when it must.
        self._parcels: dict[_Reader, _Parcel] = defaultdict(_Parcel)
        self._send_by = math.inf
        self._step_seconds = 0.0
        threading.Thread(target=self._run, name="step", daemon=True).start()

    async def stream(
        self, request: Request[Out], updates: AsyncIterator[Update]
    ) -> AsyncGenerator[Out, None]:
        """Runs the request and yields what it emits. Closing the generator frees its place within a step."""
        reader = _Reader(asyncio.get_running_loop())
        self._commands.put(functools.partial(self._add, request, reader))
        feeding = asyncio.create_task(self._feed(request, updates, reader))
        try:
            while True:
                parcel = await reader.parcels.get()
                for message in request.packed(parcel.messages):
                    yield message
                if parcel.error:
                    raise parcel.error
                if parcel.is_last:
                    return
                request.read += len(parcel.messages)
                if 0 < MAX_UNREAD - (request.sent - request.read) <= len(parcel.messages):
                    self._commands.put(lambda: None)  # It can run again, and the loop may be asleep.
        finally:
            feeding.cancel()
            self._commands.put(functools.partial(self._drop, request))

    async def _feed(self, request: AnyRequest, updates: AsyncIterator[Update], reader: _Reader) -> None:
        try:
            async for update in updates:
                self._commands.put(functools.partial(self._apply, request, update))
        except Exception as error:
            reader.parcels.put_nowait(_Parcel(error=error))

    # The rest runs on the engine's thread.

    @exit_on_crash()
    def _run(self) -> None:
        self._engine.backend.enter_thread()
        while True:
            while not self._commands.empty():
                self._commands.get()()
            if not self._step():
                self._commands.get()()

    def _step(self) -> bool:
        spans, start = self._engine.schedule(), time.monotonic()
        # A step that reads a prompt may take long, any other as long as the last. With none, the loop sleeps.
        if not spans or len(spans[-1]) > 1 or start + self._step_seconds >= self._send_by:
            self._send()
        if not spans:
            return False
        run_batch(self._engine.backend, spans, self._engine.run, self._fail)
        self._step_seconds = time.monotonic() - start
        for span in spans:
            self._apply(span.sequence)
        return True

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
        try:
            update()
            self._engine.settle(request)
        except Exception as error:
            self._end(request, error)
            return
        if request.outbox:
            self._parcel(request, _GATHER_SECONDS if request.is_patient else 0).messages += request.outbox
            request.sent += len(request.outbox)
            request.outbox = []
        if request.finished:
            self._end(request)

    def _end(self, request: AnyRequest, error: Exception | None = None) -> None:
        parcel = self._parcel(request, 0)
        parcel.is_last, parcel.error = True, error
        self._drop(request)

    def _parcel(self, request: AnyRequest, seconds: float) -> _Parcel:
        """The request's next parcel, which will leave within that time."""
        self._send_by = min(self._send_by, time.monotonic() + seconds)
        return self._parcels[self._readers[request]]

    def _send(self) -> None:
        for reader, parcel in self._parcels.items():
            with contextlib.suppress(RuntimeError):  # The event loop has closed: the stage is shutting down.
                reader.loop.call_soon_threadsafe(reader.parcels.put_nowait, parcel)
        self._parcels.clear()
        self._send_by = math.inf
