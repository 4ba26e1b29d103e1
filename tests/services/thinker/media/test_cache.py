import asyncio
import random
from dataclasses import dataclass

import pytest

from tutti_thinker.media.cache import ENTRY_BYTES, MediaCache


@dataclass(frozen=True)
class Value:
    key: object
    nbytes: int = 0


class Maker:
    """Returns only after `gate` is set."""

    def __init__(self, result):
        self.result, self.gate, self.calls = result, asyncio.Event(), []

    async def __call__(self, cancelled):
        self.calls.append(cancelled)
        await self.gate.wait()
        if isinstance(self.result, Exception):
            raise self.result
        return self.result


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def ask(cache, key, make):
    task = asyncio.create_task(cache.get(key, make))
    await settle()
    return task


async def is_made(cache, key, nbytes=0):
    maker = Maker(Value(key, nbytes))
    maker.gate.set()
    assert await cache.get(key, maker) == maker.result
    return bool(maker.calls)


@pytest.mark.parametrize("seed", range(5))
async def test_it_keeps_the_most_recently_used_that_fit(seed):
    rng = random.Random(seed)
    sizes = [0, 0, 100, 2000, 3000, 5000, 8000 - ENTRY_BYTES, 8001 - ENTRY_BYTES]
    cache, kept = MediaCache(8000), []
    for key in rng.choices(range(len(sizes)), k=300):
        assert await is_made(cache, key, sizes[key]) == (key not in kept)
        if sizes[key] + ENTRY_BYTES <= 8000:
            kept = [other for other in kept if other != key] + [key]
        while (total := sum(sizes[other] + ENTRY_BYTES for other in kept)) > 8000:
            del kept[0]
        assert cache.nbytes == total


async def test_work_is_shared_and_outlives_the_one_who_began_it():
    cache, maker = MediaCache(0), Maker(Value("a"))
    first, second = await ask(cache, "a", maker), await ask(cache, "a", maker)
    first.cancel()
    await settle()
    assert [cancelled() for cancelled in maker.calls] == [False]
    maker.gate.set()
    assert await second is maker.result


async def test_work_that_every_caller_cancelled_is_stopped_and_never_served():
    cache, calls = MediaCache(10_000), []

    async def stubborn(cancelled):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            calls.append(cancelled())
        return Value("half")

    for task in [await ask(cache, "a", stubborn) for _ in range(2)]:
        task.cancel()
    await settle()
    assert calls == [True]
    assert await is_made(cache, "a")


async def test_a_failure_reaches_every_waiter_and_is_not_kept():
    cache, maker = MediaCache(10_000), Maker(ValueError("damaged"))
    tasks = [await ask(cache, "a", maker) for _ in range(2)]
    maker.gate.set()
    assert await asyncio.gather(*tasks, return_exceptions=True) == [maker.result] * 2
    assert await is_made(cache, "a")


@pytest.mark.parametrize("seed", range(30))
async def test_any_order_of_requests_failures_and_cancellations_gives_each_its_own_value(seed):
    rng = random.Random(seed)
    cache, tasks, left, running = MediaCache(rng.choice([0, 3000, 9000])), [], set(), {}

    async def make(key, cancelled):
        assert key not in running or running[key]()
        running[key] = cancelled
        try:
            for _ in range(rng.randrange(8)):
                await asyncio.sleep(0)
            if rng.random() < 0.2:
                raise LookupError(key)
            return Value(key, key * 700)
        finally:
            if running.get(key) is cancelled:
                del running[key]

    for _ in range(200):
        key = rng.randrange(5)
        tasks.append((key, asyncio.create_task(cache.get(key, lambda stop, key=key: make(key, stop)))))
        if rng.random() < 0.4 and (task := rng.choice(tasks[-4:])[1]).cancel():
            left.add(task)
        for _ in range(rng.randrange(3)):
            await asyncio.sleep(0)
        assert 0 <= cache.nbytes <= cache.max_bytes
    await asyncio.wait([task for _, task in tasks])
    await settle()
    assert not running
    for key, task in tasks:
        assert task.cancelled() == (task in left)
        if task not in left:
            error = task.exception()
            assert error.args == (key,) if error else task.result() == Value(key, key * 700)
