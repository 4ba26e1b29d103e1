"""Recordings share a bounded room for their samples."""

import asyncio

import pytest

from tests.support.qwen_media import RATE, sound
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.media.cancel import never
from tutti_thinker.media.workers import Workers


class InOrder(Workers):
    """Does its work at once, so that a task that has had its turn and holds nothing is waiting for room."""

    def run(self, work):
        done = asyncio.get_running_loop().create_future()
        done.set_result(work())
        return done


@pytest.mark.parametrize("leaver", ["holder", "waiter"])
async def test_a_long_recording_waits_for_room_and_a_short_one_passes_it(leaver):
    workers, held = InOrder(select_backend(ComputeSettings(device="cpu")), max_audio_seconds=6), []

    async def hold(seconds):
        async with workers.decoded(sound(seconds=seconds), RATE, never) as samples:
            held.append(len(samples) / RATE)
            await asyncio.Event().wait()

    async def settle():
        for _ in range(5):
            await asyncio.sleep(0)

    holder, waiter, short = (asyncio.create_task(hold(seconds)) for seconds in (3.5, 2.5, 0.5))
    await settle()
    assert held == [3.5, 0.5]
    {"holder": holder, "waiter": waiter}[leaver].cancel()
    await settle()
    assert held == [3.5, 0.5] + [2.5] * (leaver == "holder")
    for task in (holder, waiter, short):
        task.cancel()
    await settle()
    async with asyncio.timeout(60), workers.decoded(sound(seconds=5.5), RATE, never) as samples:
        assert len(samples) == 5.5 * RATE
