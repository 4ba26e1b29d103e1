"""The engine's thread, and the way to it from asyncio."""

import asyncio
import contextlib
import functools
import logging
import os
import queue
import threading
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.request import MAX_UNREAD, AnyRequest, Out, Request
from tutti_runtime.engine.scheduler import Span

logger = logging.getLogger(__name__)

# A change to a request, to be made on the engine's thread.
Update = Callable[[], None]

_END = object()


@dataclass(frozen=True)
class _Reader:
    loop: asyncio.AbstractEventLoop
    messages: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)

    def receive(self, messages: list[Any]) -> None:
        for message in messages:
            self.messages.put_nowait(message)


class StepLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: queue.SimpleQueue[Update] = queue.SimpleQueue()
        self._readers: dict[AnyRequest, _Reader] = {}
        threading.Thread(target=self._run, name="step", daemon=True).start()

    async def stream(
        self, request: Request[Out], updates: AsyncIterator[Update]
    ) -> AsyncGenerator[Out, None]:
        """Runs the request and yields what it emits. Closing the generator frees its place within a step."""
        reader = _Reader(asyncio.get_running_loop())
        self._commands.put(functools.partial(self._add, request, reader))
        feeding = asyncio.create_task(self._feed(request, updates, reader))
        try:
            while (message := await reader.messages.get()) is not _END:
                if isinstance(message, Exception):
                    raise message
                yield message
                request.read += 1
                if request.sent - request.read == MAX_UNREAD - 1:
                    self._commands.put(lambda: None)  # It can run again, and the loop may be asleep.
        finally:
            feeding.cancel()
            self._commands.put(functools.partial(self._drop, request))

    async def _feed(self, request: AnyRequest, updates: AsyncIterator[Update], reader: _Reader) -> None:
        try:
            async for update in updates:
                self._commands.put(functools.partial(self._apply, request, update))
        except Exception as error:
            reader.receive([error])

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            self._engine.backend.enter_thread()
            while True:
                while not self._commands.empty():
                    self._commands.get()()
                if not self._step():
                    self._commands.get()()
        except Exception:
            # Without this thread the stage would look healthy while every request hung.
            logger.exception("the step loop failed, so the stage ends")
            os._exit(1)

    def _step(self) -> bool:
        spans = self._engine.schedule()
        if not spans:
            return False
        self._compute(spans)
        for span in spans:
            self._apply(span.sequence)
        return True

    def _compute(self, spans: list[Span[AnyRequest]]) -> None:
        try:
            return self._engine.run(spans)
        except Exception as error:
            if self._engine.backend.is_lost():
                raise
            if len(spans) == 1:
                traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
                return self._end(spans[0].sequence, [error])
        # Run alone, only the request at fault fails, and a batch that was too large for memory gets through.
        for span in spans:
            self._compute([span])
        return None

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
            self._end(request, [error])
            return
        messages, request.outbox = request.outbox, []
        request.sent += len(messages)
        if request.finished:
            self._end(request, [*messages, _END])
        elif messages:
            _deliver(self._readers[request], messages)

    def _end(self, request: AnyRequest, messages: list[Any]) -> None:
        reader = self._readers[request]
        self._drop(request)
        _deliver(reader, messages)


def _deliver(reader: _Reader, messages: list[Any]) -> None:
    with contextlib.suppress(RuntimeError):  # The event loop has closed: the stage is shutting down.
        reader.loop.call_soon_threadsafe(reader.receive, messages)
