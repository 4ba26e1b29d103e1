"""Kokoro against Piper: the time to the first sound of /v1/audio/speech, and how fast the rest follows.

Each is served alone, with no language model, and they take turns. Piper stays the default voice unless
Kokoro is as quick to its first sound.
"""

import argparse
import time

import httpx

from benchmarks.report import Table, machine, take_turns
from tests.support.kokoro import voices_folder
from tests.support.processes import ServerProcess
from tutti.bench.prompts import THINGS
from tutti.sound import SAMPLE_BYTES, SAMPLE_RATE


def speak(url, text):
    """The seconds to the first sound, for each second of speech, and that a listener then waits in gaps."""
    body = {"input": text, "response_format": "pcm"}
    start, first, seconds, gaps = time.perf_counter(), None, 0, 0
    with httpx.stream("POST", f"{url}/v1/audio/speech", json=body, timeout=300, trust_env=False) as response:
        for piece in response.raise_for_status().iter_bytes():
            now = time.perf_counter() - start
            first = first or now
            gaps = max(gaps, now - first - seconds)
            seconds += len(piece) / SAMPLE_BYTES / SAMPLE_RATE
    return first, now / seconds, gaps


def text_of(number):
    return (
        f"Here is a short story about {THINGS[number % len(THINGS)]}. It begins on a cold morning in early "
        "spring, when the streets were still empty, and it ends before anyone has had time for breakfast."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print(machine())
    with (
        ServerProcess("serve", "kokoro", "--voice", voices_folder()) as kokoro,
        ServerProcess("serve", "piper") as piper,
    ):
        kokoro.ready(), piper.ready()
        urls = {"Kokoro": kokoro.url, "Piper": piper.url}
        results = take_turns(
            {name: lambda n, url=url: speak(url, text_of(n)) for name, url in urls.items()}, rounds
        )
    ours, theirs = (list(zip(*results[name], strict=True)) for name in urls)
    print("In the table, Tutti is Kokoro.")
    table = Table("Piper")
    table.add("first sound", ours[0], theirs[0])
    table.add("time for a second of speech", ours[1], theirs[1])
    print(f"\nThe longest wait in gaps: Kokoro {max(ours[2]):.2f} s, Piper {max(theirs[2]):.2f} s")


if __name__ == "__main__":
    main()
