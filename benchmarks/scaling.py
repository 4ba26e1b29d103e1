"""What `compact` spends on a prompt, a recording, a reply and a reading of ten times the usual length.

Time is the CPU seconds of the server's processes, so other work on the machine matters little. Memory is the
sum of their peaks during the request. It needs Linux.
"""

import argparse
import itertools
import random
import sys
from pathlib import Path

import numpy as np
import psutil

from benchmarks.client import PLAIN_DECODING
from benchmarks.report import machine, peak_memory
from tests.support.clips import encode, spoken
from tests.support.processes import ServerProcess
from tutti.bench.prompts import THINGS

# Attention reads every earlier token, which at 2,000 adds about a third to this model's arithmetic.
MOST_TIME = 15
# The cache's blocks, and the samples of the recording or of the speech.
MOST_MEMORY = 1.25
# Each request differs from its first word on, so that no cache helps.
_numbers = itertools.count()


def sentences(count):
    draw = random.Random(next(_numbers))
    pairs = (draw.sample(THINGS, 2) for _ in range(count))
    return " ".join(f"She told me about {one}, and then about {other}." for one, other in pairs)


def chat(client, text, **options):
    messages = [{"role": "user", "content": f"{next(_numbers)}. {text}"}]
    return client.chat.completions.create(model="compact", messages=messages, seed=1, **options)


def prompt(client, times):
    return chat(client, sentences(14 * times), max_tokens=1).usage.prompt_tokens


def recording(client, times):
    samples, rate = spoken(" ".join(f"This part of the talk is about {thing}." for thing in THINGS))
    sound = np.resize(samples, 28 * rate * times + next(_numbers))
    client.audio.transcriptions.create(model="compact", file=("a.wav", encode(sound, rate)), language="en")
    return len(sound) / rate


def reply(client, times):
    """Spoken and streamed, with all that looks back over the text."""
    count = 100 * times
    for _ in chat(
        client,
        "Tell me a long story.",
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        stream=True,
        max_tokens=count,
        stop=["THE END OF IT ALL", "Goodbye!!"],
        frequency_penalty=0.1,
        extra_body={"min_tokens": count, "repetition_penalty": 1.1},
    ):
        pass
    return count


def reading(client, times):
    text = sentences(8 * times)
    client.audio.speech.create(model="compact", voice="alloy", input=text, response_format="wav")
    return len(text)


JOBS = {prompt: "tokens", recording: "seconds", reply: "tokens", reading: "characters"}


def measure(server, job, times):
    """The job's size, CPU seconds and peak bytes."""
    root = psutil.Process(server.popen.pid)
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the peak so far.
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    size = job(server.client().with_options(timeout=1800), times)
    seconds = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    return size, seconds, peak_memory(root.pid)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of each size; the medians are shown")
    rounds = parser.parse_args().rounds
    print(machine())
    print(f"\n| job | size | CPU seconds | for 10× the size | peak memory, MB | ratio |\n{'|---' * 6}|")
    missed = []
    # With one thread, no time is spent spinning in wait for another.
    with ServerProcess("serve", "--device", "cpu", "--threads", 1, *PLAIN_DECODING) as server:
        server.ready()
        for job, unit in JOBS.items():
            measure(server, job, 1)  # Warms up.
            usual, long = (
                np.median([measure(server, job, times) for _ in range(rounds)], axis=0) for times in (1, 10)
            )
            size, seconds, memory = (b / a for a, b in zip(usual, long, strict=True))
            growth, name = 10 * seconds / size, job.__name__
            print(
                f"| {name} | {usual[0]:.0f} → {long[0]:.0f} {unit} | {usual[1]:.2f} → {long[1]:.2f} "
                f"| {growth:.1f}× "
                f"| {usual[2] / 1e6:.0f} → {long[2] / 1e6:.0f} "
                f"| {memory:.2f}× |",
                flush=True,
            )
            if growth > MOST_TIME or memory > MOST_MEMORY:
                missed.append(name)
    if missed:
        sys.exit(f"\nOver {MOST_TIME}× the time or {MOST_MEMORY}× the memory: {', '.join(missed)}")


if __name__ == "__main__":
    main()
