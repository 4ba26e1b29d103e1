"""Whole Qwen omni models on a CPU, with random weights of true size, through `tutti serve`.

Each model is written to a temporary folder, served twice, and deleted. The second server maps its weights
from the weight cache, hears a question and answers aloud. Flags after `--` go to `tutti serve`. The 30B needs
22 GiB of memory and 50 GB of disk. It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import transformers

from benchmarks.client import PLAIN_DECODING
from benchmarks.lower_bounds import reading_seconds
from benchmarks.qwen_models import EDITIONS, RandomModel
from benchmarks.qwen_runners import Stages
from benchmarks.report import Targets, machine, peak_memory, shown, timed
from tests.support.processes import ServerProcess

GIB = 1 << 30
MOST_MEMORY = 22 * GIB
THINKER_TOKENS = 32
# Codec frames: in a second, and in an answer. Qwen2.5-Omni's vocoder is too slow on a CPU for a longer one.
FRAMES = {"qwen2_5_omni": (50, 96), "qwen3_omni_moe": (12.5, 50)}
# What the weight cache leaves free, and a little more.
_SPARE_DISK = 2.2 * GIB
_START_SECONDS = 1800


def check_room(model, quantization, root):
    weights = model.packed_bytes(quantization)
    disk, free = model.stored_bytes() + weights + _SPARE_DISK, shutil.disk_usage(root).free
    if disk > free:
        sys.exit(
            f"It needs {disk / 1e9:.1f} GB in {root}, which has {free / 1e9:.1f}. Name another --folder."
        )
    if weights > (available := psutil.virtual_memory().available):
        sys.exit(
            f"Its weights take {weights / GIB:.1f} GiB, and {available / GIB:.1f} GiB of memory are free."
        )


@contextlib.contextmanager
def serving(folder, flags):
    """The server, and the seconds until it was healthy."""
    with ServerProcess("serve", folder, *flags) as server:
        server.wait_until(lambda: getattr(server.health(), "status_code", None) == 200, _START_SECONDS)
        yield server, time.monotonic() - server.started


def report(name, value):
    print(f"| {name} | {value} |", flush=True)


def report_memory(name, server, targets):
    peak = peak_memory(server.popen.pid)
    report(name, f"{peak / GIB:.1f} GiB{targets.require(name, peak <= MOST_MEMORY)}")


def report_stages(stages, model, quantization, bandwidth):
    def report_rate(stage, rate, steps_a_second):
        size = model.step_bytes(stage, quantization)
        share = steps_a_second * size / bandwidth
        report(f"{stage} alone", f"{rate}; {size / 1e9:.2f} GB a step, {share:.0%} of the bandwidth limit")

    frames_a_second, frames = FRAMES[model.kind]
    tokens = stages.think(THINKER_TOKENS)
    report_rate("thinker", f"{tokens:.1f} tokens/s", tokens)
    made = stages.talk(frames // 2)
    report_rate("talker", f"{made:.1f} frames/s, real-time factor {frames_a_second / made:.2f}", made)
    chunks, decoded = stages.vocode(frames)
    report_rate(
        "code2wav", f"{decoded:.1f} frames/s, real-time factor {frames_a_second / decoded:.2f}", chunks
    )


def report_conversation(stages, model):
    done = stages.converse(FRAMES[model.kind][1])
    heard = done.stages[0].done
    report(
        "hearing", f"{shown(heard.hearing_seconds)}, for {done.prompt_tokens - heard.cached_tokens} tokens"
    )
    report("first text", shown(done.first_text_seconds))
    report("first audio", shown(done.first_audio_seconds))
    whole = f"{shown(done.total_seconds)} for {shown(done.audio_seconds)} of speech"
    report("real-time factor of the answer", f"{done.total_seconds / done.audio_seconds:.2f} ({whole})")


def measure(edition, options, bandwidth, targets):
    model = RandomModel(edition, options.layers, options.tiny)
    quantization = options.quantization or edition.quantization
    check_room(model, quantization, options.folder)
    cut = ", tiny" if options.tiny else f", cut to {options.layers} layers" if options.layers else ""
    print(f"\n| {edition.name}{cut}, random weights | {quantization} |\n|---|---|", flush=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        folder = Path(root) / "model"
        seconds = timed(lambda: (model.save(folder), os.sync()))
        report("checkpoint", f"{model.stored_bytes() / 1e9:.1f} GB, written in {shown(seconds)}")
        flags = ["--device", "cpu", "--image-model", "none", "--weight-cache-dir", Path(root) / "cache"]
        flags += ["--thinker-quantization", quantization, "--talker-quantization", quantization]
        flags += ["--code2wav-dtype", "bfloat16", *PLAIN_DECODING, *options.flags]
        with serving(folder, flags) as (server, seconds):
            report("first start", shown(seconds))
            report_memory("peak memory of the first start", server, targets)
        os.sync()
        with serving(folder, flags) as (server, seconds):
            report("second start", shown(seconds))
            report_stages(stages := Stages(server), model, quantization, bandwidth)
            report_conversation(stages, model)
            report_memory("peak memory", server, targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=EDITIONS, default=list(EDITIONS))
    parser.add_argument("--quantization", choices=("int4", "int8", "none"), help="int8; int4 for the 30B")
    parser.add_argument("--layers", type=int, choices=range(1, 21), metavar="1..20", help="cut the decoders")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="where the files are written")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    parser.add_argument("flags", nargs="*", help="for `tutti serve`")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that the files are deleted.
    bandwidth = GIB / reading_seconds(GIB, psutil.cpu_count(logical=False), times=2)
    print(f"{machine()}; memory is read at {bandwidth / 1e9:.1f} GB/s")
    targets = Targets()
    for name in options.model:
        measure(EDITIONS[name], options, bandwidth, targets)
    targets.finish()


if __name__ == "__main__":
    main()
