"""A session's background tasks. Their requests are counted and logged like those of the other APIs."""

import asyncio
import contextlib
import itertools
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from tutti import logs, tracing
from tutti.errors import TuttiError
from tutti_gateway.gateway import Gateway
from tutti_gateway.pipeline.call import Call
from tutti_gateway.routing.model import Model, Task

T = TypeVar("T")

API_NAME = "realtime"
_MAX_CONCURRENT_TRANSCRIPTIONS = 4


class SessionTasks:
    def __init__(self, gateway: Gateway, request_id: str, model_name: str, headers: tracing.Headers) -> None:
        self.gateway = gateway
        # Empty for the default model, which a rolling update may replace during the session.
        self.model_name = model_name
        # What the session uses its model for. With a Whisper that is served alone, it can only transcribe.
        able = {model.task for model in gateway.models.all if not model_name or model_name in model.names}
        self.task: Task = "transcription" if "transcription" in able and "chat" not in able else "chat"
        self.transcription_slots = asyncio.Semaphore(_MAX_CONCURRENT_TRANSCRIPTIONS)
        self.request_id, self._headers = request_id, headers
        self._numbers = itertools.count(1)
        self._tasks: set[asyncio.Task[Any]] = set()
        # Closed when the session ends.
        self.resources = contextlib.ExitStack()

    @property
    def model(self) -> Model:
        return self.gateway.models.find(self.model_name, self.task)

    def start(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts a task that is cancelled when the session ends."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @contextlib.contextmanager
    def request(self, route: str) -> Iterator[Call]:
        call = Call(f"{self.request_id}-{next(self._numbers)}", headers=self._headers)
        with self.gateway.open_request(call, API_NAME, route):
            yield call

    def uncounted_call(self) -> Call:
        """For work that is part of the session, and no request of its own."""
        return Call(self.request_id, headers=self._headers)

    def explained(self, error: Exception) -> TuttiError:
        return logs.for_caller(self.request_id, error)

    async def cancel_all(self) -> None:
        self.resources.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
