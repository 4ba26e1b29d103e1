"""Decoded recordings share a memory budget."""

import asyncio

import pytest

from tests.support.qwen_media import RATE, sound
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.media.cancel import never
from tutti_thinker.media.priority import Priority
from tutti_thinker.media.workers import Workers


class InOrder(Workers):
    """Runs jobs at once, so a task that has run and holds no samples must be waiting for the budget."""

    def run(self, work, background=False, lingers=True):
        done = asyncio.get_running_loop().create_future()
        done.set_result(work())
        return done


@pytest.mark.parametrize("cancelled", ["holder", "waiter"])
async def test_a_long_recording_waits_for_the_budget_and_a_short_one_does_not(cancelled):
    workers, held = InOrder(select_backend(ComputeSettings(device="cpu")), max_audio_seconds=6), []

    async def hold(seconds):
        async with workers.decoded(sound(seconds=seconds), never) as samples:
            held.append(len(samples) / RATE)
            await asyncio.Event().wait()

    async def settle():
        for _ in range(5):
            await asyncio.sleep(0)

    holder, waiter, short = (asyncio.create_task(hold(seconds)) for seconds in (3.5, 2.5, 0.5))
    await settle()
    assert held == [3.5, 0.5]
    {"holder": holder, "waiter": waiter}[cancelled].cancel()
    await settle()
    assert held == [3.5, 0.5] + [2.5] * (cancelled == "holder")
    for task in (holder, waiter, short):
        task.cancel()
    await settle()
    async with asyncio.timeout(60), workers.decoded(sound(seconds=5.5), never) as samples:
        assert len(samples) == 5.5 * RATE


@pytest.mark.parametrize(("seconds", "is_idle"), [(2, False), (31, True)])
async def test_a_long_recording_does_not_pause_for_its_own_probe(seconds, is_idle):
    workers = Workers(select_backend(ComputeSettings(device="cpu")))
    workers.priority = Priority(clock=lambda: 1.0)
    workers.priority._wait = lambda: None
    async with workers.decoded(sound(seconds=seconds), never):
        assert workers.priority.is_idle == is_idle
