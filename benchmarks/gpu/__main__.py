"""Checks the CUDA back end, then times Qwen2.5-Omni-7B on it beside transformers' `generate`.

It needs no network, and only torch, transformers, grpcio, protobuf and prometheus-client. The weights are
random and of true size. It takes 55 GB on the card, and 20 GB in the temporary folder.
"""

import argparse
import functools
import os
import random
import statistics
import string
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.chain import Chain
from benchmarks.gpu.peer import Peer
from benchmarks.gpu.weights import random_weights
from benchmarks.report import Table, machine
from tests.support.qwen import OMNI_KINDS, tiny
from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import Backend
from tutti_runtime.backends.cuda import CudaBackend
from tutti_runtime.doctor.conformance import CHECKS, Mismatch, attempt, run_checks
from tutti_runtime.doctor.conformance.harness import share_of_tolerance

SPEED_UP, FIRST_AUDIO_SECONDS = 3, 0.3


def new_backend(device, dtype):
    settings = ComputeSettings(dtype=dtype, max_model_len=512)
    if device != "cpu":
        return CudaBackend(device, settings)
    # Given these, a CPU needs no psutil.
    given = {"threads": min(4, os.cpu_count()), "kv_cache_memory_bytes": 16 << 20}
    return Backend("cpu", ComputeSettings(**vars(settings) | given))


def prompts(folder, name, count):
    """The same for the same name. They differ from their first block on, so no cache helps."""
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(folder), random.Random(name)
    questions = ("".join(draw.choices(string.ascii_uppercase, k=48)) for _ in range(count))
    return [tokenizer.encode(f"<|im_start|>user\n{x}<|im_end|>\n<|im_start|>assistant\n") for x in questions]


def agreement(kind, device):
    """A tiny model's greedy speech, from the prompt to the first samples, against the CPU's."""
    (prompt,) = prompts(tiny(kind), kind, 1)
    chains = [Chain(tiny(kind), functools.partial(new_backend, x), "float32") for x in (device, "cpu")]
    # The second run replays what the first recorded.
    *runs, (_, codes, samples) = (chains[n].first_audio(prompt, 8, 64, temperature=0) for n in (0, 0, 1))
    if any(found != codes for _, found, _ in runs):
        raise Mismatch("the talker's codes differ from the CPU's")
    return max(share_of_tolerance(found, samples, 1e-2) for *_, found in runs)


def check(options):
    """Whether everything passed."""
    passed = True
    checks = [x for x in CHECKS if not (options.tiny and x.long)]
    groups = {x: run_checks(new_backend(options.device, x), checks) for x in options.dtype}
    groups["tiny models"] = (attempt(x, functools.partial(agreement, x, options.device)) for x in OMNI_KINDS)
    for name, outcomes in groups.items():
        outcomes = list(outcomes)
        wrong = [outcome for outcome in outcomes if outcome.status != "ok"]
        print(f"{name}: {len(outcomes) - len(wrong)} of {len(outcomes)} checks passed", flush=True)
        for outcome in wrong:
            print(f"  {outcome.name}: {outcome.detail}", flush=True)
        passed &= not wrong
    return passed


def compare(folder, backend, options):
    tokens, steps = (8, 48) if options.tiny else (64, 200)
    ours = Chain(folder, functools.partial(new_backend, options.device))
    peer = Peer(folder, backend.device, backend.dtype)

    def asked(clients, number, use=""):
        return prompts(folder, f"{clients} {number} {use}", clients)

    own = functools.cache(lambda *round_: ours.rates(asked(*round_), tokens, steps))
    theirs = functools.cache(lambda *round_: peer.seconds(asked(*round_), tokens, steps))
    first = functools.cache(lambda number: ours.first_audio(*asked(1, number, "audio"), tokens, steps)[0])
    table, aimed = Table("transformers"), not options.tiny
    for clients in (1, 8):
        for at, (stage, count) in enumerate({"thinker": tokens, "talker": steps}.items()):
            table.compare(
                f"{stage}, {clients} at once, {count} tokens each",
                lambda number, at=at, clients=clients: own(clients, number)[at],
                lambda number, at=at, clients=clients: theirs(clients, number)[at],
                options.rounds,
                tokens=clients * count,
                target=SPEED_UP if aimed and clients == 1 else None,
            )
    table.compare("first audio", first, lambda number: sum(theirs(1, number)), options.rounds)
    seconds = statistics.median(map(first, range(1, options.rounds + 1)))
    mark = table.require("first audio", seconds < FIRST_AUDIO_SECONDS or not aimed)
    print(f"\nFirst audio, without gRPC: {seconds * 1e3:.0f} ms (aim: {FIRST_AUDIO_SECONDS * 1e3:.0f}{mark})")
    return table


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda[:N], or cpu with --tiny")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float32"], help="of the checks")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="1..9")
    parser.add_argument("--tiny", action="store_true", help="tiny weights, whose figures mean nothing")
    parser.add_argument("--weights", type=Path, help="keeps the random weights in this folder, for next time")
    options = parser.parse_args()
    if options.device == "cpu" and not options.tiny:
        parser.error("--device cpu only rehearses. Add --tiny.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="transformers")
    torch.set_grad_enabled(False)
    began, backend = time.monotonic(), new_backend(options.device, "auto")
    print(f"{machine()}\n{backend.summary()}\n", flush=True)
    pool = ProcessPoolExecutor(1, get_context("spawn"), transformers.logging.set_verbosity_error)
    with tempfile.TemporaryDirectory() as root, pool:
        # Making the weights takes about as long as the checks.
        saving = pool.submit(random_weights, options.weights or Path(root), options.tiny)
        passed = check(options)
        table = compare(saving.result(), backend, options)
    print(f"All this took {time.monotonic() - began:.0f} s.")
    if not passed:
        sys.exit("Checks failed: see the top.")
    table.finish()


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(error.message)
