"""How a request's time is split. The tests move the time themselves."""

import asyncio
import types

import pytest

from tests.runtime.stage.scheduling.test_deadline_worker import Bench
from tutti.activities import Activity, seconds_spent
from tutti.v1.tensor_pb2 import Frame
from tutti_runtime.stage import clock as clocks
from tutti_runtime.stage.clock import Clock, call_clocks, spending
from tutti_runtime.stage.frames import read_rows
from tutti_runtime.stage.scheduling.deadline_worker import DeadlineWorker
from tutti_runtime.stage.scheduling.priorities import Tier, priorities


@pytest.fixture
def time(monkeypatch):
    time = types.SimpleNamespace(now=100.0, monotonic=lambda: time.now)
    monkeypatch.setattr(clocks, "time", time)
    return time


def spent(clock):
    return {activity: seconds for activity, seconds in seconds_spent(clock.done(0)).items() if seconds}


async def test_waiting_for_the_stage_before_is_not_work(time):
    async def slow_stage():
        for position in range(3):
            time.now += 10
            yield Frame(text="a", position=position)

    call_clocks.set([])
    clock = Clock()
    async for _ in read_rows(slow_stage(), []):
        clock.mark_input()
        time.now += 1
        with spending(Activity.OUTPUT_WAIT):
            time.now += 2
    assert spent(clock) == {"input_wait": 20, "work": 3, "output_wait": 6}
    assert clock.result.total_seconds == 29


async def test_each_wait_for_a_busy_worker_is_queue_time(time):
    def work(jobs):
        bench.holding.set()
        bench.gate.wait()
        time.now += jobs[0]
        return jobs

    bench, clock = Bench(), Clock()
    worker = DeadlineWorker(bench, work)
    for _ in range(2):
        bench.holding.clear()
        bench.gate.clear()
        other = asyncio.create_task(worker.run(5, Clock()))
        await asyncio.to_thread(bench.holding.wait)
        own = asyncio.create_task(worker.run(1, clock))
        await asyncio.sleep(0)
        bench.gate.set()
        await asyncio.gather(other, own)
    assert spent(clock) == {"queue_wait": 10, "work": 2}
    assert clock.result.queue_seconds == 5


async def test_a_pause_is_not_the_stages_own_queue(time, monkeypatch):
    # The worker looks at the queue three times, a second apart.
    tiers = iter([Tier.PAUSED, Tier.YIELDING, Tier.NEWCOMER])

    def rank(clock, due):
        time.now += 1
        return next(tiers), due

    monkeypatch.setattr(priorities, "rank", rank)
    await DeadlineWorker(Bench(), list).run(0, clock := Clock())
    assert spent(clock) == {"queue_wait": 1, "paused": 2}


def test_a_step_counts_as_work_while_more_input_is_awaited(time):
    clock = Clock()
    clock.mark_input()
    with clock.spending(Activity.INPUT_WAIT):
        time.now += 1
        clock.set_scheduled(Activity.WORK)
        time.now += 2
    assert spent(clock) == {"input_wait": 1, "work": 2}


def test_hearing_and_an_external_engines_queue_are_not_work(time):
    clock = Clock()
    clock.mark_input()
    with clock.spending(Activity.HEARING):
        time.now += 4
    clock.mark_prepared()
    time.now += 5
    clock.mark_work(at=time.now - 2)
    assert spent(clock) == {"hearing": 4, "queue_wait": 3, "work": 2}
