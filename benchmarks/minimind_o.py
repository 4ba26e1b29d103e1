"""Dense MiniMind-O at its true size, on random weights, beside a plain loop that takes one request at a time.

Both use the same weights, the authors' sampling and all cores, and take turns. Tutti is asked over gRPC. The
plain loop runs in this process, and gives all of a reply's codes to transformers' Mimi at the end.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import grpc
import torch
import transformers

from benchmarks import minimind_o_plain as plain
from benchmarks.client import PLAIN_DECODING
from benchmarks.report import Table, add_dtype, machine, peak_memory, timed
from tests.support import mimi
from tests.support.processes import ServerProcess
from tutti.v1.gateway_pb2 import ChatRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti_runtime.families.minimind_o.tiny import save_minimind_o

PROMPT, TOKENS, STEPS = 32, 40, 100
FRAMES = STEPS - plain.CODEBOOKS
SECONDS = FRAMES * 0.08
CROWD = 8
DTYPES = (torch.float32, torch.bfloat16)
TINY = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "talker_hidden_size": 32}


def prompts():
    """No two share a block, so no cache helps."""
    generator = torch.Generator().manual_seed(0)
    while True:
        yield torch.randint(300, 6400, (PROMPT,), generator=generator).tolist()


class Loop:
    name = "plain loop"
    load = staticmethod(plain.load)

    def __init__(self, root, dtype, codec_dtype):
        self.model = self.load(root / "model", dtype)
        self.mimi = transformers.MimiModel.from_pretrained(
            root / "mimi", dtype=codec_dtype, encoder_config=None
        )

    @torch.inference_mode()
    def decode(self, frames):
        return self.mimi.decode(torch.stack(frames).T[None]).audio_values

    @torch.inference_mode()
    def frames(self, prompt, steps):
        return [item for item in self.model.steps(prompt, TOKENS, steps) if torch.is_tensor(item)]

    @torch.inference_mode()
    def first_token(self, prompt):
        next(self.model.steps(prompt, TOKENS, STEPS))

    def reply(self, prompt, steps=STEPS):
        assert (
            self.decode(self.frames(prompt, steps)).numel() == (steps - plain.CODEBOOKS) * mimi.FRAME_SAMPLES
        )

    def times(self, prompt):
        """For its first audio it stops at one frame and decodes that, as if it could stream."""
        return {
            "first token": timed(lambda: self.first_token(prompt)),
            "first audio": timed(lambda: self.reply(prompt, plain.CODEBOOKS + 1)),
            "end to end": timed(lambda: self.reply(prompt)),
        }


def save_models(root, tiny):
    save_minimind_o(root / "model", plain.TRUE_SIZE | (TINY if tiny else {}), plain.RANK)
    mimi.save_mimi(root / "mimi", **(mimi.TINY if tiny else {}))


def prepare(kind, root, tiny):
    """Saves the checkpoints, and gives the dtypes in which the loop and its Mimi are fastest on this CPU."""
    set_up(tiny)
    save_models(root, tiny)
    prompt, trials = next(prompts()), {}
    for dtype in DTYPES:
        loop = kind(root, dtype, dtype)
        frames = loop.frames(prompt, plain.CODEBOOKS + 1) * 8
        loop.decode(frames)
        # The prompt's share is scaled to what it is in a whole reply.
        start, some = (timed(functools.partial(loop.frames, prompt, steps)) for steps in (1, 21))
        trials[dtype] = start + (some - start) * STEPS / 20, timed(functools.partial(loop.decode, frames))
    return [min(DTYPES, key=lambda dtype, part=part: trials[dtype][part]) for part in (0, 1)]


def set_up(tiny):
    if tiny:  # At this size, threads only wait for each other.
        torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def ask(stub, prompt):
    request = {
        "prompt": {"token_ids": prompt},
        "modalities": [MODALITY_AUDIO],
        "sampling": {"temperature": 0.75, "top_p": 0.9, "ignore_eos": True, "max_tokens": TOKENS},
        "speech": {"talker_sampling": {"ignore_eos": True, "max_tokens": STEPS}},
    }
    start, firsts, sound = time.perf_counter(), {}, 0
    for event in stub.Chat(iter([ChatRequest(start=request)])):
        firsts.setdefault(event.WhichOneof("kind"), time.perf_counter() - start)
        sound += len(event.audio)
    assert (event.done.completion_tokens, sound) == (TOKENS, 2 * FRAMES * mimi.FRAME_SAMPLES)
    return {"first token": firsts["delta"], "first audio": firsts["audio"], "end to end": firsts["done"]}


def compare(stub, loop, rounds):
    fresh, table = prompts(), Table(loop.name)
    runs = [(ask(stub, prompt), loop.times(prompt)) for prompt in itertools.islice(fresh, rounds + 1)]
    for key in runs[0][0]:
        sides = (lambda n, side=side, key=key: runs[n][side][key] for side in (0, 1))
        table.compare(f"{key}, 1 client", *sides, rounds, target=2 if key == "end to end" else None)
    crowds = [list(itertools.islice(fresh, CROWD)) for _ in range(max(1, rounds // 2) + 1)]
    with ThreadPoolExecutor(CROWD) as clients:
        crowd_runs = [
            (
                timed(lambda crowd=crowd: list(clients.map(functools.partial(ask, stub), crowd))),
                # The first round only warms up, and the loop is warm already.
                timed(lambda crowd=crowd: list(map(loop.reply, crowd))) if number else 0,
            )
            for number, crowd in enumerate(crowds)
        ]
    sides = (lambda n, side=side: crowd_runs[n][side] for side in (0, 1))
    table.compare(f"all replies, {CROWD} clients", *sides, len(crowds) - 1, target=5)
    print()
    for side, name in enumerate(("Tutti", loop.name)):
        alone = SECONDS / statistics.median(run[side]["end to end"] for run in runs[1:])
        together = CROWD * SECONDS / statistics.median(run[side] for run in crowd_runs[1:])
        mark = "" if side else table.require("faster than real time", alone > 1)
        print(
            f"Seconds of speech a second, {name}: {alone:.2f} for 1 client{mark}, {together:.2f} for {CROWD}"
        )
    return table


def main(kind=Loop):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, choices=range(1, 10), metavar="1..9")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    add_dtype(parser)
    options = parser.parse_args()
    set_up(options.tiny)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        # In a process of its own, or its memory would count as the loop's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            dtypes = pool.submit(prepare, kind, root, options.tiny).result()
        print(machine())
        print(f"{PROMPT} tokens in, {TOKENS} out, {STEPS} speech steps ({SECONDS:.2f} s of sound)")
        print(f"The {kind.name} runs in {dtypes[0]}, and its Mimi in {dtypes[1]}: the faster here for each")
        flags = ("--codec-model", root / "mimi", "--device", "cpu", "--image-model", "none", *PLAIN_DECODING)
        with ServerProcess("serve", root / "model", "--dtype", options.dtype, *flags) as server:
            loop = kind(root, *dtypes)
            with grpc.insecure_channel(server.ready().grpc_address) as channel:
                table = compare(GatewayServiceStub(channel), loop, options.rounds)
            ours = peak_memory(server.popen.pid)
    theirs = peak_memory(os.getpid())
    print(f"Peak memory: Tutti's processes {ours / 1e9:.2f} GB, {kind.name} {theirs / 1e9:.2f} GB")
    if not options.tiny:
        table.finish()


if __name__ == "__main__":
    main()
