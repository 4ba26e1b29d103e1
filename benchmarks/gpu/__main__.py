"""Checks the CUDA back end, and times it. Each check reports on its own, whatever became of the others.

It needs no network, and only torch, transformers, grpcio, protobuf and prometheus-client. The weights are
random and of true size. It takes 55 GB on the card, and 20 GB in the temporary folder.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.gpu import memory, models, operations
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.weights import random_weights
from benchmarks.gpu.workers import Worker, run_together
from tests.support.qwen import OMNI_KINDS
from tutti_runtime.doctor.conformance import CHECKS

# One layout for each way through the kernels.
MLP_LAYOUTS = ("int4", "AWQ", "GPTQ in activation order", "4 bits by channel", "Q5_K", "Q6_K", "Q8_0")
MLP_LAYOUTS += ("dynamic W8A8", "FP8 by channel", "block FP8")
EXPERT_LAYOUTS = (None, "AWQ", "GPTQ in activation order", "block FP8")
MODELS = ("Qwen2.5-Omni-7B", "Qwen3-Omni-30B-A3B-Instruct")
_MAX_WORKERS = 8


def correctness(bench, dtypes):
    """Checks by name. What comes before the colon names a group."""
    for kind in OMNI_KINDS:
        yield f"tiny models: {kind}", partial(models.agreement, bench, kind)
        yield f"tiny models: {kind} in AWQ", partial(models.agreement, bench, kind, "awq")
        for dtype in ("bfloat16", "float16"):
            yield f"tiny models: {kind} in {dtype}", partial(models.speaks, bench, kind, dtype)
    for dtype in dtypes:
        for number, check in enumerate(CHECKS):
            if not (bench.tiny and check.long):
                yield f"{dtype}: {check.name}", partial(operations.conforms, bench, dtype, number)


def measurements(bench):
    for layout in MLP_LAYOUTS:
        yield f"MLP, {layout}", partial(operations.quantized_mlp, bench, layout)
    for layout in EXPERT_LAYOUTS:
        yield f"experts, {layout or '16 bits'}", partial(operations.experts, bench, layout)
    for new in (8192, 2048):
        yield (
            f"prefill attention, {new} of 8192 rows",
            partial(operations.prefill_attention, bench, new, 8192),
        )
    yield "attention on a new shape", partial(operations.new_shapes, bench)
    for model, kind in zip(MODELS, OMNI_KINDS, strict=True):
        for medium in ("vision", "audio"):
            yield f"{medium} encoder, {kind}", partial(operations.encoder, bench, model, medium)
        yield f"transfers of a decode step, {kind}", partial(models.decode_transfers, bench, kind)


def whole_model(bench):
    """These also take the folder of the weights."""
    yield "7B, vocoder in TF32", partial(models.tf32, bench)
    for role in memory.ROLES:
        yield f"7B, {role}, GiB used of planned", partial(memory.stage_memory, bench, role=role)
    yield "7B, speed", partial(models.speed, bench)


def check_together(checks):
    """Prints each failure, and each group's count. Returns the names of those that failed."""
    failed, groups = [], {}
    results = run_together(checks.values(), max(1, min(_MAX_WORKERS, os.cpu_count() // 2)))
    for name, result in zip(checks, results, strict=True):
        groups.setdefault(name.partition(":")[0], []).append(result.passed)
        if not result.passed:
            failed += report(name, result)
    for group, passed in groups.items():
        print(f"{group}: {sum(passed)} of {len(passed)} checks passed", flush=True)
    return failed


def report(name, result):
    print(f"{'' if result.passed else 'FAILED '}{name}: {result.value}", flush=True)
    return [] if result.passed else [name]


def run(options, root):
    """The names of the checks that failed."""
    bench = Bench(options.device, options.tiny, options.rounds)
    first, second, third = (
        {name: check for name, check in checks if re.search(options.only, name)}
        for checks in (correctness(bench, options.dtype), measurements(bench), whole_model(bench))
    )
    if not (first or second or third):
        sys.exit(f"No check's name matches {options.only!r}. Leave --only out to see them all.")
    with Worker() as worker, Worker() as saver, ThreadPoolExecutor(1) as thread:
        if not (opened := worker.run(bench.summary)).passed:
            sys.exit(opened.value)
        print(opened.value, flush=True)
        # Making the weights takes about as long as the first checks. It must end before anything is timed.
        saving = third and thread.submit(saver.run, partial(random_weights, root, bench.tiny), 1200)
        failed, weights = check_together(first), saving and saving.result()
        print("\nIn brackets is the speed beside that of 16 bits, plain PyTorch, transformers or float32.")
        for name, check in second.items():
            failed += report(name, worker.run(check))
        for name, check in third.items():
            failed += report(
                name, worker.run(partial(check, weights.value), 600) if weights.passed else weights
            )
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cuda[:N], or cpu with --tiny")
    add("--dtype", nargs="+", default=["bfloat16", "float16", "float32"], help="of the conformance suite")
    add("--only", default="", metavar="PATTERN", help="the checks whose names match, as 'MLP|experts'")
    add("--rounds", type=int, default=3, choices=range(1, 10), metavar="1..9")
    add("--tiny", action="store_true", help="tiny weights, whose figures mean nothing")
    add("--weights", type=Path, help="keeps the random weights in this folder, for next time")
    options, began = parser.parse_args(), time.monotonic()
    if options.device == "cpu" and not options.tiny:
        parser.error("--device cpu only rehearses. Add --tiny.")
    with tempfile.TemporaryDirectory() as root:
        failed = run(options, options.weights or Path(root))
    print(f"\nAll this took {time.monotonic() - began:.0f} s.")
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
