"""A worker thread with earliest-deadline-first scheduling: see `Priorities.rank`."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tutti.activities import Activity
from tutti.v1.stage_pb2 import StageLoad
from tutti_runtime.backends import Backend
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.failures import exit_on_crash, run_batch
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.scheduling.priorities import POLL_SECONDS, Tier, priorities, wait_of
from tutti_runtime.stage.scheduling.speech_meter import speech_meter

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(eq=False)
class _Task(Generic[Job, Result]):
    job: Job
    clock: Clock
    group: Hashable
    future: Future[Result] = field(default_factory=Future)


class DeadlineWorker(Generic[Job, Result]):
    """Runs jobs in the order of their rank.

    A request awaits one job at a time. That bounds the queue, and keeps each request's jobs in order.
    """

    def __init__(
        self,
        backend: Backend,
        work: Callable[[list[Job]], Sequence[Result]],
        batch_size: int = 1,
        speech_seconds: Callable[[Result], float] = lambda _: 0.0,
    ) -> None:
        """`work` returns one result for each job. If it raises, it must be safe to run the jobs again."""
        self._backend, self._work, self._speech_seconds = backend, work, speech_seconds
        self._batch_size = batch_size
        self._changed = threading.Condition()
        self._waiting: list[_Task[Job, Result]] = []
        self._running = 0
        self._steps = 0
        threading.Thread(target=self._serve, name="deadline", daemon=True).start()

    async def run(self, job: Job, clock: Clock, group: Hashable = None) -> Result:
        """Only jobs of one `group` share a batch. Cancelling the call drops a job that has not begun."""
        task = self._submit(job, clock, group)
        try:
            return await asyncio.wrap_future(task.future)
        finally:
            clock.set_scheduled(None)
            with self._changed:
                if task in self._waiting:
                    self._waiting.remove(task)

    def warm_up(self, job: Job, copies: int = 1) -> Result:
        """Blocks. Thread pools and kernel caches belong to a thread, so warm-up must run on the worker's."""
        with self._changed:  # So that the copies make one batch.
            tasks = [self._submit(job, Clock(), None) for _ in range(copies)]
        results = [task.future.result() for task in tasks]
        return results[0]

    def current_load(self) -> StageLoad:
        with self._changed:
            waiting = len(self._waiting)
            return StageLoad(sequences=waiting + self._running, waiting=waiting, steps=self._steps)

    def _submit(self, job: Job, clock: Clock, group: Hashable) -> _Task[Job, Result]:
        clock.mark_input()
        clock.set_scheduled(Activity.QUEUE_WAIT)
        task: _Task[Job, Result] = _Task(job, clock, group)
        with self._changed:
            self._waiting.append(task)
            self._changed.notify()
        return task

    @exit_on_crash()
    def _serve(self) -> None:
        self._backend.enter_thread()
        while True:
            if batch := self._take():
                with meter.working(len(batch)):
                    run_batch(self._backend, batch, self._compute, self._fail)
            del batch  # An idle worker must not keep a finished request's state alive.

    def _take(self) -> list[_Task[Job, Result]]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            ranks = {task: priorities.rank(task.clock, task.clock.due) for task in self._waiting}
            for task, rank in ranks.items():
                task.clock.set_scheduled(wait_of(rank))
            ready = sorted((x for x in self._waiting if ranks[x][0] != Tier.PAUSED), key=ranks.__getitem__)
            if not ready or ranks[ready[0]][0] == Tier.YIELDING:
                self._changed.wait(POLL_SECONDS)
                ready = []
            chosen = [task for task in ready if task.group == ready[0].group][: self._batch_size]
            self._waiting = [task for task in self._waiting if task not in chosen]
            batch = [task for task in chosen if task.future.set_running_or_notify_cancel()]
            self._running = len(batch)
        for task in batch:
            task.clock.mark_work()
            task.clock.set_scheduled(Activity.WORK)
        return batch

    def _compute(self, batch: list[_Task[Job, Result]]) -> None:
        began = time.monotonic()
        results = list(zip(batch, self._work([task.job for task in batch]), strict=True))
        speech = sum(self._speech_seconds(result) for _, result in results)
        speech_meter.add(time.monotonic() - began, speech, len(batch))
        self._count_step(len(batch))
        for task, result in results:
            task.future.set_result(result)

    def _fail(self, task: _Task[Job, Result], error: Exception) -> None:
        self._count_step(1)
        task.future.set_exception(error)

    def _count_step(self, finished: int) -> None:
        with self._changed:
            self._running -= finished
            self._steps += 1
