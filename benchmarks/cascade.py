"""`compact`'s speech beside the stock libraries: transformers' Whisper and `generate`, then Piper.

All use the same weights and all cores, and take turns. Tutti is asked over HTTP; the stock libraries are
called in this process. They have 16 bits or more, so the targets are for Tutti in bfloat16.
"""

import argparse
import contextlib
import itertools
import time
from pathlib import Path

import numpy as np

from benchmarks.client import (
    PLAIN_DECODING,
    SPEECH,
    TOKENS,
    Client,
    prompts_of,
    said,
    spoken,
    spoken_questions,
)
from benchmarks.peers.libraries import Stock
from benchmarks.plot import plot
from benchmarks.report import Table, machine, take_turns, timed
from tests.support.processes import ServerProcess
from tutti.bench.prompts import THINGS

OURS = {"bfloat16": ("--dtype", "bfloat16"), "int8": (), "float32": ("--quantization", "none")}
LISTENERS = 8
LOADS = (1, 2, 4, 8, 16, 32)


class Side(Client):
    gaps = 0

    def listen(self, questions, clients=None):
        contents = (spoken(x) if isinstance(x, bytes) else x for x in questions)
        return self.ask([[said(content)] for content in contents], clients=clients, **SPEECH)

    def first_audio(self, question):
        return self.listen([question])[0].first_audio

    def speech_seconds(self, prompts):
        results = self.listen(prompts)
        self.gaps += sum(result.underruns for result in results)
        return sum(result.audio_seconds for result in results)

    def at_load(self, prompts, clients):
        start = time.perf_counter()
        results = self.listen(itertools.islice(prompts, max(8, 3 * clients)), clients)
        rate = sum(result.audio_seconds for result in results) / (time.perf_counter() - start)
        return clients, rate, np.percentile([result.first_audio for result in results], 90)


def pace(speak, *arguments):
    """The time that one second of speech took to make."""
    start = time.perf_counter()
    made = speak(*arguments)
    return (time.perf_counter() - start) / made


def compare(table, sides, stock, inputs, ours, rows, **form):
    """`ours` takes a side and an input. Each of `rows` is the same for the stock libraries, and a target."""
    works = {name: lambda n, side=side: ours(side, inputs[n]) for name, side in sides.items()}
    works |= {name: lambda n, work=work: work(stock, inputs[n]) for name, (work, _) in rows.items()}
    times = take_turns(works, len(inputs) - 1)
    for (row, (_, target)), own in itertools.product(rows.items(), sides):
        table.add(
            f"{own}: {row}", times[own], times[row], target=target if own == "bfloat16" else None, **form
        )


def in_sequence(stock, asked):
    return timed(lambda: stock.first_audio(asked))


def by_sentence(stock, asked):
    return timed(lambda: stock.first_audio(asked, by_sentence=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, choices=range(3, len(THINGS)), metavar="N")
    parser.add_argument("--plots", type=Path, help="a folder for speech-load.png")
    args, prompts = parser.parse_args(), prompts_of(TOKENS)
    sounds = list(itertools.islice(spoken_questions(), args.rounds + 1))
    typed = list(itertools.islice(prompts, args.rounds + 1))
    crowds = [list(itertools.islice(prompts, LISTENERS)) for _ in range(args.rounds // 3 + 1)]
    stock = Stock(typed[0], sounds[0])
    print(f"{machine()}\nStock Whisper runs in {stock.whisper.dtype}, and generate in {stock.writer.dtype}.")
    with contextlib.ExitStack() as stack:
        serve = ("serve", "--device", "cpu", *PLAIN_DECODING)
        servers = ((name, ServerProcess(*serve, *flags)) for name, flags in OURS.items())
        sides = {name: Side(stack.enter_context(server)) for name, server in servers}
        table = Table("stock libraries")
        rows = {
            "first audio, spoken question": (in_sequence, 12),
            "the same, beside streaming by sentence": (by_sentence, 4),
        }
        compare(table, sides, stock, sounds, Side.first_audio, rows)
        compare(
            table, sides, stock, typed, Side.first_audio, {"first audio, typed question": (in_sequence, 20)}
        )
        rows = {
            "eight listeners": (lambda x, crowd: pace(x.speech_seconds, crowd), 4),
            "the same, beside one batch": (lambda x, crowd: pace(x.speech_seconds, crowd, LISTENERS), None),
        }
        form = "{:.1f} s of speech a second".format
        compare(table, sides, stock, crowds, rows["eight listeners"][0], rows, form=lambda x: form(1 / x))
        print("\n| Tutti | gaps in playback | start-up | peak memory |\n|---|---|---|---|")
        for name, side in sides.items():
            gaps = f"{side.gaps}{table.require(f'{name}: gaps', not side.gaps)}"
            print(f"| {name} | {gaps} | {side.costs()} |")
        if args.plots:
            lines = {
                f"Tutti {name}": [side.at_load(prompts, n) for n in LOADS] for name, side in sides.items()
            }
            labels = "seconds of speech made a second", "seconds to first audio (90th percentile)"
            plot(
                args.plots / "speech-load.png",
                f"Speech: typed questions, replies of {TOKENS} tokens",
                *labels,
                lines,
            )
    table.finish()


if __name__ == "__main__":
    main()
