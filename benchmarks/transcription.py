"""A long recording of a person, with whisper-base in 8 bits, beside faster-whisper and OpenVINO GenAI.

Each server gets the same WAV file over HTTP, and is told its language. Tutti has its default flags, and the
peers decode greedily. Each round has a new recording: sentences in a new order, over new hiss. The word error
rate is that of all rounds together, and Tutti's may be one point above the best peer's.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks import human_speech
from benchmarks.peers.models import WHISPER
from benchmarks.peers.servers import faster_whisper, openvino
from benchmarks.report import Table, machine, shown, take_turns
from tests.support.asterisk import RATE, joined
from tests.support.clips import encode
from tests.support.processes import ServerProcess

PEERS = {"faster-whisper": faster_whisper, "OpenVINO": openvino}
TARGET = 2
# Over one window, so that each side has run its code for long recordings.
WARM_UP_SECONDS = 35


def sentences(manifest):
    if not manifest:
        return human_speech.sentences("en")
    clips = itertools.chain(*human_speech.manifest_sets(manifest).values())
    return [(clip.text, clip.samples) for clip in clips if clip.language == "en"]


def recording(parts, seconds, seed):
    """Of at least that length. A part comes again only when all have been used."""
    random, chosen = np.random.default_rng(seed), []
    order = itertools.chain.from_iterable(random.permutation(len(parts)) for _ in itertools.count())
    while sum(len(samples) for _, samples in chosen) < seconds * RATE:
        chosen.append(parts[next(order)])
    text, samples = joined(*chosen, pause=0.2)
    return human_speech.Clip(text, samples + random.normal(0, 0.001, len(samples)).astype(np.float32))


def transcribe(http, files, number):
    """The seconds, and the text."""
    start, form = time.perf_counter(), {"model": "whisper-1", "language": "en"}
    response = http.post("/v1/audio/transcriptions", data=form, files={"file": ("talk.wav", files[number])})
    assert response.is_success, response.text
    return time.perf_counter() - start, response.json()["text"]


def report(results, clips):
    times = {name: [seconds for seconds, _ in rounds] for name, rounds in results.items()}
    errors = {
        name: human_speech.word_error_rate(clips, [text for _, text in rounds])
        for name, rounds in results.items()
    }
    length, peers = statistics.mean(len(clip.samples) for clip in clips) / RATE, list(results)[1:]
    words = sum(len(clip.text.split()) for clip in clips)
    print(f"\n| server | {length:.0f} s of speech | each round | WER of {words:,} words |\n{'|---' * 4}|")
    for name, each in times.items():
        cells = name, shown(statistics.median(each)), ", ".join(map(shown, each)), f"{errors[name]:.1f}%"
        print(f"| {' | '.join(cells)} |")
    if peers:
        table, peer = Table("fastest peer"), min(peers, key=lambda name: statistics.median(times[name]))
        table.add("a long recording", times["Tutti"], times[peer], target=TARGET, peer=peer)
        table.require("word error rate", errors["Tutti"] <= min(errors[name] for name in peers) + 1)
        table.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=200, help="of sentences in a recording, pauses aside"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--manifest",
        type=Path,
        metavar="FOLDER",
        help="its English recordings, in place of Asterisk's prompts",
    )
    options = parser.parse_args()
    if not (parts := sentences(options.manifest)):
        parser.error("The manifest lists no recording in English.")
    lengths = [min(WARM_UP_SECONDS, options.seconds), *[options.seconds] * options.rounds]
    clips = [recording(parts, seconds, seed) for seed, seconds in enumerate(lengths)]
    files = [encode(clip.samples.clip(-1, 1), RATE) for clip in clips]
    starters = {"Tutti": functools.partial(ServerProcess, "serve", "--device", "cpu", "--text-only")}
    starters |= {name: functools.partial(PEERS[name], WHISPER) for name in options.peers}
    print(machine(), flush=True)
    with contextlib.ExitStack() as stack:
        sides = {}
        for name, start in starters.items():
            url = stack.enter_context(start()).ready().url
            http = stack.enter_context(httpx.Client(base_url=url, timeout=None))
            sides[name] = functools.partial(transcribe, http, files)
        results = take_turns(sides, options.rounds)
    report(results, clips[1:])


if __name__ == "__main__":
    main()
