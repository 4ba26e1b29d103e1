"""Background work gives way to live work. A test's clock stands still, so nothing here depends on speed."""

import asyncio
import queue
import threading
from types import SimpleNamespace

import pytest

from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.media.cancel import never
from tutti_runtime.stage.clock import call_clocks
from tutti_thinker.media.priority import Priority
from tutti_thinker.media.workers import Workers


class Watched(threading.Condition):
    """Says when a thread starts to wait, and never lets a wait time out."""

    def __init__(self):
        super().__init__()
        self.events = queue.SimpleQueue()

    def wait(self, timeout=None):
        self.events.put("paused")
        return super().wait()


@pytest.fixture
def world():
    world = SimpleNamespace(now=100.0)
    world.priority = Priority(lambda: world.now)
    changed = world.priority._changed = Watched()

    def advance(seconds):
        with changed:
            world.now += seconds
            changed.notify_all()

    def step():
        world.priority.pausing(never)()
        changed.events.put("stepped")

    world.advance, world.step = advance, step
    world.start = lambda: threading.Thread(target=step, daemon=True).start()
    world.next = lambda: changed.events.get(timeout=60)
    yield world
    advance(1000)


def test_background_work_pauses_until_shortly_after_the_live_work(world):
    world.start()
    assert world.next() == "stepped"
    with world.priority.live():
        world.start()
        assert world.next() == "paused"
    assert world.next() == "paused"
    world.advance(0.25)
    assert world.next() == "stepped"


def test_constant_live_work_does_not_starve_it(world):
    with world.priority.live():
        world.start()
        assert world.next() == "paused"
        world.advance(4)
        assert world.next() == "stepped"
        world.start()
        assert world.next() == "stepped"
        world.advance(1)
        world.start()
        assert world.next() == "paused"


async def test_only_the_work_on_a_replys_first_responses_is_live(world):
    async def responses():
        for _ in range(40):
            yield SimpleNamespace(was_live=bool(world.priority._live))

    seen = [(x.was_live, world.priority._live) async for x in world.priority.live_at_first(responses())]
    assert seen == [(True, 0)] * 24 + [(False, 0)] * 16


async def test_a_question_runs_while_two_long_jobs_are_paused_in_mid_step(world):
    workers = Workers(select_backend(ComputeSettings(device="cpu")))
    workers.priority, asked = world.priority, threading.Event()

    def long():
        asked.wait(60)
        world.step()

    def question():
        asked.set()
        return [world.next(), world.next()]

    jobs = [workers.run(long, background=True) for _ in range(2)]
    assert await workers.run(question) == ["paused", "paused"]
    world.advance(0.25)
    await asyncio.gather(*jobs)


async def test_the_next_job_of_an_older_call_passes_those_of_younger_ones():
    workers, order = Workers(select_backend(ComputeSettings(device="cpu"))), []
    busy, gates = threading.Barrier(3), [threading.Event(), threading.Event()]
    holders = [workers.run(lambda gate=gate: (busy.wait(60), gate.wait(60))) for gate in gates]
    await asyncio.to_thread(busy.wait, 60)

    def ask(arrived_at):
        call_clocks.set([SimpleNamespace(created_at=arrived_at)])
        return workers.run(lambda: order.append(arrived_at))

    jobs = [ask(arrived_at) for arrived_at in (3, 1, 0, 2)]
    jobs.pop(2).cancel()
    await asyncio.sleep(0)
    gates[0].set()
    await asyncio.gather(*jobs)
    gates[1].set()
    await asyncio.gather(*holders)
    assert order == [1, 2, 3]


async def test_spare_work_waits_for_live_work_however_long_that_takes(world):
    workers, done = Workers(select_backend(ComputeSettings(device="cpu"))), []
    workers.priority = world.priority
    with world.priority.live():
        job = workers.spare(lambda _: done.append(world.now), never)
        world.advance(60)
        await asyncio.sleep(0.05)
    world.advance(1)
    await job
    assert done == [161]


async def test_live_work_cancels_spare_work_that_cannot_pause(world):
    async def interrupted():
        with world.priority.live():
            await asyncio.Event().wait()

    assert await world.priority.run_if_idle(lambda: asyncio.sleep(0))
    assert not await world.priority.run_if_idle(interrupted)
    await asyncio.sleep(0)
    assert not world.priority._live
