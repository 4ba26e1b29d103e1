"""Many streamed spoken requests at once, alone and beside a batch job: underruns, and speech a second.

`tutti serve` runs on default flags. The baseline is a second gateway on the same stages, which admits every
request at once. Underruns are counted at the client, for a player that has no buffer of its own.
"""

import argparse
import asyncio
import contextlib
import itertools
import sys
import time

import httpx
import numpy as np

from benchmarks.client import SPEECH, TOKENS, body, prompts_of, said
from benchmarks.report import Targets, machine, shown
from benchmarks.unlimited_gateway import ROLES
from tests.gateway.scripted import read_metrics
from tests.support.processes import ServerProcess
from tutti.bench.load import at_concurrency
from tutti.rest import CHAT, client_options

MIN_SHARE = 0.85
# As many whole replies as `tutti batch` keeps open.
BATCH_REQUESTS = 32
# The batch job has this long to fill the stages' queues.
BATCH_START_SECONDS = 4


@contextlib.asynccontextmanager
async def batch_job(http, bodies):
    async def work():
        for request in bodies:
            (await http.post(CHAT, content=request)).raise_for_status()

    workers = [asyncio.create_task(work()) for _ in range(BATCH_REQUESTS)]
    await asyncio.sleep(BATCH_START_SECONDS)
    yield
    assert not any(worker.done() for worker in workers), workers
    for worker in workers:
        worker.cancel()


async def speech_made(http):
    return read_metrics((await http.get("/metrics")).text)["tutti_audio_seconds_total",]


async def run(server, prompts, listeners, tokens, with_batch=False):
    """The listeners' measurements, and the speech a second that was made for them and for the batch job."""
    streamed = [body([said(x)], tokens, **SPEECH) for x in itertools.islice(prompts, listeners)]
    whole = (body([said(x)], tokens, **SPEECH, stream=False, stream_options=None) for x in prompts)
    async with (
        httpx.AsyncClient(**client_options(server.url, None)) as http,
        batch_job(http, whole) if with_batch else contextlib.nullcontext(),
    ):
        before, start = await speech_made(http), time.perf_counter()
        results = await at_concurrency(http, streamed, listeners)
        rate = (await speech_made(http) - before) / (time.perf_counter() - start)
    assert not any(result.error for result in results), results
    return results, rate


def row(name, results, rate):
    waits = ", ".join(map(shown, np.percentile([result.first_audio for result in results], (0, 50, 100))))
    dry = sum(result.underruns > 0 for result in results)
    silence = sum(result.underrun_seconds for result in results)
    return f"| {name} | {dry} of {len(results)} | {silence:.1f} s | {waits} | {rate:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listeners", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=TOKENS, help="in each reply")
    parser.add_argument("--only", choices=["alone", "batch"])
    args, prompts, targets = parser.parse_args(), prompts_of(TOKENS), Targets()
    with ServerProcess("serve", "--device", "cpu") as ours:
        stages = ours.ready().stages()
        flags = [x for role in ROLES for x in (f"--{role}", stages[role].address)]
        program = (sys.executable, "-m", "benchmarks.unlimited_gateway")
        with ServerProcess("gateway", *flags, program=program) as unlimited:
            for server in (unlimited.ready(), ours):
                asyncio.run(run(server, prompts, 1, args.tokens))
            print(
                f"{machine()}\n\n| admission | ran dry | silence | first audio: least, median, most ", end=""
            )
            print(f"| speech a second | share, at least {MIN_SHARE:.0%} |\n{'|---' * 6}|")
            for load in [args.only] if args.only else ["alone", "batch"]:
                compare(targets, load, ours, unlimited, prompts, args)
    targets.finish()


def compare(targets, load, ours, unlimited, prompts, args):
    runs = []
    for server in (unlimited, ours):
        runs.append(asyncio.run(run(server, prompts, args.listeners, args.tokens, load == "batch")))
        ours.wait_until_idle()
    (_, most), (results, rate) = runs
    beside = ", beside a batch job" if load == "batch" else ""
    targets.require(f"underruns{beside}", not any(result.underruns for result in results))
    mark = targets.require(f"throughput{beside}", rate >= MIN_SHARE * most)
    print(f"{row(f'unlimited{beside}', *runs[0])} |")
    print(f"{row(f'Tutti{beside}', *runs[1])} {rate / most:.0%}{mark} |", flush=True)


if __name__ == "__main__":
    main()
