import asyncio
import threading

import pytest

from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.scheduling.deadline_worker import DeadlineWorker


class Bench:
    """A worker, and the back end that it enters. The job "hold" keeps it busy until `gate` opens."""

    def __init__(self, batch_size=1):
        self.batches = []
        self.holding, self.gate = threading.Event(), threading.Event()
        self.worker = DeadlineWorker(self, self._work, batch_size)

    def enter_thread(self):
        self.thread = threading.current_thread()

    def is_lost(self):
        return False

    def _work(self, jobs):
        assert threading.current_thread() is self.thread
        if jobs == ["hold"]:
            self.holding.set()
            self.gate.wait()
        else:
            self.batches.append(jobs)
        if "bad" in jobs:
            raise ValueError("bad job")
        return [job.upper() for job in jobs if job != "lost"]

    async def queue(self, *jobs):
        """Each job is (name, seconds of buffered speech, group). The first task returned is the holder's."""
        tasks = [asyncio.create_task(self.worker.run("hold", Clock()))]
        await asyncio.to_thread(self.holding.wait)
        for name, seconds, group in jobs:
            clock = Clock()
            clock.mark_output(seconds)
            tasks.append(asyncio.create_task(self.worker.run(name, clock, group)))
        await asyncio.sleep(0)
        return tasks

    async def finish(self, tasks):
        self.gate.set()
        return (await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 60))[1:]


async def test_the_listener_with_least_speech_buffered_goes_first():
    bench = Bench()
    tasks = await bench.queue(("a", 300, 0), ("b", 100, 0), ("c", 200, 0))
    assert await bench.finish(tasks) == ["A", "B", "C"]
    assert bench.batches == [["b"], ["c"], ["a"]]


async def test_a_batch_holds_the_most_urgent_jobs_of_one_group():
    bench = Bench(batch_size=2)
    tasks = await bench.queue(("a", 400, "x"), ("b", 100, "x"), ("c", 200, "y"), ("d", 300, "x"))
    assert await bench.finish(tasks) == ["A", "B", "C", "D"]
    assert bench.batches == [["b", "d"], ["c"], ["a"]]


async def test_cancelling_drops_a_queued_job_and_lets_a_running_one_end():
    bench = Bench()
    tasks = await bench.queue(("a", 100, 0), ("b", 200, 0))
    assert bench.worker.current_load().sequences == 3
    tasks[0].cancel()
    tasks[1].cancel()
    await asyncio.wait(tasks[:2])
    assert bench.worker.current_load().sequences == 2
    assert (await bench.finish(tasks))[1] == "B"
    assert bench.batches == [["b"]]
    load = bench.worker.current_load()
    assert (load.sequences, load.steps) == (0, 2)


@pytest.mark.parametrize("culprit", ["bad", "lost"])
async def test_only_the_job_at_fault_fails(culprit):
    bench = Bench(batch_size=4)
    first, failure, last = await bench.finish(await bench.queue(("a", 1, 0), (culprit, 2, 0), ("b", 3, 0)))
    assert (first, type(failure), last) == ("A", ValueError, "B")
    assert bench.worker.current_load().sequences == 0
    assert bench.worker.warm_up("c") == "C"
