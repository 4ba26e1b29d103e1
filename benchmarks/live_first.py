"""A short spoken question's wait for its first audio, alone and beside two long transcriptions."""

import argparse
import contextlib
import statistics
import time

import httpx
import numpy as np

from benchmarks.cascade import ASKED, Side
from benchmarks.report import Targets, machine, shown
from tests.support.clips import encode, question, spoken
from tests.support.processes import ServerProcess
from tutti.bench.prompts import THINGS, natural_prompts

MAX_RATIO = 2


@contextlib.contextmanager
def transcribing(url, recording):
    """Enters once its first words have come, and cancels it on leaving."""
    form = {"files": {"file": recording}, "data": {"stream": "true"}}
    with httpx.stream("POST", f"{url}/v1/audio/transcriptions", timeout=600, **form) as response:
        lines = response.raise_for_status().iter_lines()
        next(lines)
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, len(THINGS) // 2), metavar="N")
    rounds, prompts = parser.parse_args().rounds, natural_prompts(0)
    sounds = (question(ASKED[n % 3].format(thing)) for n, thing in enumerate(THINGS))
    samples, rate = spoken(" ".join(next(prompts) for _ in range(3)))
    recording = encode(np.resize(samples, 20 * 60 * rate), rate, to_rate=16_000)
    idle, busy, targets = [], [], Targets()
    with ServerProcess("serve", "--device", "cpu") as server:
        side = Side(server)
        side.first_audio(next(sounds))
        for number in range(rounds):
            one, other = next(sounds), next(sounds)
            time.sleep(1)  # The last round's transcriptions stop.
            idle.append(side.first_audio(one))
            with transcribing(server.url, recording), transcribing(server.url, recording):
                time.sleep(0.5 + number * 0.37)  # Each round meets another part of a window.
                busy.append(side.first_audio(other))
    ratio = statistics.median(busy) / statistics.median(idle)
    print(f"{machine()}\n\n| server | median wait for the first audio | longest |\n|---|---|---|")
    for name, waits in (("idle", idle), ("two long transcriptions", busy)):
        print(f"| {name} | {shown(statistics.median(waits))} | {shown(max(waits))} |")
    print(f"\nRatio: {ratio:.2f}, at most {MAX_RATIO}{targets.require('ratio', ratio <= MAX_RATIO)}")
    targets.finish()


if __name__ == "__main__":
    main()
