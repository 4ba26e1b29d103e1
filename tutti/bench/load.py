"""Sends requests at a fixed concurrency or at a fixed rate, and summarises the measurements."""

import asyncio
import collections
import random
import time
from collections.abc import Iterable, Sequence

import httpx
import numpy as np

from tutti.bench.measure import Measurement, measure
from tutti.rest import Json

PERCENTILES = (50, 90, 99)


async def at_concurrency(
    client: httpx.AsyncClient, bodies: Iterable[bytes], clients: int
) -> list[Measurement]:
    """Each client sends its next request when its last has ended."""
    waiting = iter(bodies)

    async def one_client() -> list[Measurement]:
        return [await measure(client, body) for body in waiting]

    return [x for own in await asyncio.gather(*(one_client() for _ in range(clients))) for x in own]


async def at_rate(
    client: httpx.AsyncClient, bodies: Iterable[bytes], rate: float, seed: int = 0
) -> list[Measurement]:
    """Requests arrive at random, `rate` a second on average, however slow the server is."""
    gaps, due, tasks = random.Random(seed), time.perf_counter(), []
    for body in bodies:
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(measure(client, body, due)))
        due += gaps.expovariate(rate)
    return await asyncio.gather(*tasks)


def summarize(measurements: Sequence[Measurement], seconds: float) -> Json:
    """A request that failed counts only as a failure."""
    good = [x for x in measurements if x.error is None]
    return {
        "requests": len(measurements),
        "failed": len(measurements) - len(good),
        "errors": dict(collections.Counter(x.error for x in measurements if x.error).most_common()),
        "seconds": seconds,
        "first_token_seconds": _statistics(x.first_token for x in good),
        "first_audio_seconds": _statistics(x.first_audio for x in good),
        "end_to_end_seconds": _statistics(x.total for x in good),
        "real_time_factor": _statistics(x.real_time_factor for x in good),
        "underruns": sum(x.underruns for x in good),
        "underrun_seconds": sum(x.underrun_seconds for x in good),
        "requests_with_underruns": sum(x.underruns > 0 for x in good),
        "requests_per_second": len(good) / seconds,
        "tokens_per_second": sum(x.tokens for x in good) / seconds,
        "audio_seconds_per_second": sum(x.audio_seconds for x in good) / seconds,
    }


def _statistics(values: Iterable[float | None]) -> Json | None:
    if not (known := [value for value in values if value is not None]):
        return None
    percentiles = {f"p{rank}": float(np.percentile(known, rank)) for rank in PERCENTILES}
    return {"mean": float(np.mean(known)), **percentiles, "max": max(known)}
