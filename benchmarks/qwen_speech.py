"""Qwen3-Omni's whole talker and vocoder on a CPU, one stream each, against the machine's limits.

The weights are random and of true size, and the thinker is left out. Each stage is a `tutti stage`, timed
over gRPC. The talker is held against a loop that only reads as many bytes as its step does, and the vocoder
against a loop of float32 multiply-adds. It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import signal
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.lower_bounds import multiply_adds_a_second, reading_seconds
from benchmarks.qwen_models import RandomModel, speech_edition
from benchmarks.qwen_runners import talk, vocode
from benchmarks.report import Targets, machine, take_turns
from tests.support.processes import StageProcess
from tutti.v1.tensor_pb2 import Frame
from tutti_runtime.stage.frames import to_wire

_TARGET = 0.7
_FRAMES_A_SECOND = 12.5
# Four seconds of speech. The vocoder's small first chunks are among them.
_FRAMES = 50


def thinker_frame(config, talker):
    """What a thinker would send: the lead rows, the assistant's header, and a row for each codec frame."""
    prompt = [*talker.lead_token_ids, config["im_start_token_id"], *[config["assistant_token_id"]] * 2]
    tokens = torch.tensor(prompt + [0] * _FRAMES, dtype=torch.int32)[:, None]
    states, positions, ids = talker.takes
    tensors = {
        states.name: torch.randn(len(tokens), states.width, generator=torch.Generator().manual_seed(0)),
        positions.name: torch.zeros(len(tokens), positions.width),
        ids.name: tokens,
    }
    return Frame(prompt_rows=len(prompt), tensors={name: to_wire(x) for name, x in tensors.items()})


def compare(name, stage, limit, work, options, targets):
    """`stage` and `limit` give codec frames a second."""
    rates = take_turns({"limit": lambda _: limit(), "stage": lambda _: stage()}, options.rounds, False)
    shares = [own / most for own, most in zip(rates["stage"], rates["limit"], strict=True)]
    share, factors = (
        statistics.median(shares),
        [_FRAMES_A_SECOND / statistics.median(rates[x]) for x in rates],
    )
    mark = targets.require(name, options.tiny or share >= _TARGET)
    print(
        f"| {name} | {work} | {factors[1]:.3f} | {factors[0]:.3f} | {share:.0%} "
        f"| {min(shares):.0%} to {max(shares):.0%} | {_TARGET:.0%}{mark} |",
        flush=True,
    )


def measure(model, folder, options, targets):
    cores = psutil.cpu_count(logical=False)
    flags = ["--model", folder, "--device", "cpu", "--weight-cache-dir", folder.with_name("cache")]
    step_bytes, multiply_adds = int(model.step_bytes("talker", options.quantization)), model.multiply_adds()
    with (
        StageProcess("talker", *flags, "--quantization", options.quantization) as talker,
        StageProcess("code2wav", *flags) as code2wav,
    ):
        thought = [thinker_frame(model.config, talker.ready().describe().info)]
        (codes,) = code2wav.ready().describe().info.takes
        print(f"\n| stage | a codec frame | RTF | RTF at the limit | share | range | target |\n{'|---' * 7}|")
        compare(
            f"talker, {options.quantization}",
            lambda: talk(talker.address, thought, _FRAMES),
            lambda: 1 / reading_seconds(step_bytes, cores, times=4),
            f"{step_bytes / 1e9:.2f} GB read",
            options,
            targets,
        )
        compare(
            "code2wav, float32",
            lambda: vocode(code2wav.address, codes, _FRAMES),
            lambda: multiply_adds_a_second(cores) / multiply_adds,
            f"{multiply_adds / 1e9:.2f} billion multiply-adds",
            options,
            targets,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quantization", choices=("int4", "int8", "none"), default="int4", help="the talker's"
    )
    parser.add_argument("--layers", type=int, choices=range(1, 21), metavar="1..20", help="cut the talker")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="1..9")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the checkpoint for the next run")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that the files are deleted.
    print(machine())
    model, targets = (
        RandomModel(speech_edition(options.quantization), options.layers, options.tiny),
        Targets(),
    )
    with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as root:
        folder = Path(root) / f"{'tiny-' * options.tiny}{options.quantization}-{options.layers or 'all'}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as unfinished:
                model.save(Path(unfinished) / "model").rename(folder)
        measure(model, folder, options, targets)
    targets.finish()


if __name__ == "__main__":
    main()
