"""Text beside llama.cpp's server, OpenVINO GenAI and vLLM: each over HTTP, on the same weights and cores.

All stay up, and take turns. Replies are greedy, and nobody speculates. No two prompts begin alike, so no
prefix cache helps, except in the row for a second turn. A row shows the fastest peer that has at least as
many bits as Tutti. The sizes are SmolLM2's 135M and 360M, and random weights of Qwen2.5-1.5B's sizes.
"""

import argparse
import contextlib
import functools
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.client import PLAIN_DECODING, TOKENS, Client, conversations_of, said
from benchmarks.lower_bounds import Floors
from benchmarks.peers import models
from benchmarks.peers.servers import CLIENTS, CONTEXT, llama_cpp, openvino, vllm
from benchmarks.plot import plot
from benchmarks.report import Table, Targets, machine, peak_memory, shown, take_turns
from tests.support.processes import ServerProcess

# Each size's model, and its usual precisions and rounds.
SIZES = {
    "135M": (models.COMPACT, ["int8", "bfloat16", "float32"], 5),
    "360M": (models.SMOLLM2, ["q4_0"], 3),
    "1.5B": (models.RANDOM_QWEN, ["int8"], 2),
}
# The bits of each one's weights, and its settings. With q4_0, Tutti runs llama.cpp's own file.
OURS = {
    "q4_0": (4, {"max-model-len": CONTEXT, "max-num-seqs": CLIENTS}),
    "int8": (8, {"quantization": "int8"}),
    "bfloat16": (16, {"dtype": "bfloat16", "quantization": "none"}),
    "float32": (16, {"quantization": "none"}),
}


def uncached_llama_cpp(model, weights, flash_attention, *flags):
    """Its cache has no blocks, so it would reuse even the first few tokens of the chat template."""
    return llama_cpp(model, weights, "--no-cache-prompt", "--flash-attn", flash_attention, *flags)


# The bits of each one's weights, what starts it, and the arguments that follow the model.
PEERS = {
    "llama.cpp q4_0, -fa on": (4, uncached_llama_cpp, "Q4_0", "on"),
    # It copies the weights that it repacks. Unless it is told not to map the file, it holds both.
    "llama.cpp q4_0, -fa off, unmapped": (4, uncached_llama_cpp, "Q4_0", "off", "--load-mode", "none"),
    **{
        f"llama.cpp {kind.lower()}, -fa {flash}": (bits, uncached_llama_cpp, kind, flash)
        for kind, bits in (("Q8_0", 8), ("f16", 16), ("bf16", 16))
        for flash in ("on", "off")
    },
    "OpenVINO int8": (8, openvino),
    # It starts in a fraction of the time, and a large model's prefill gains little from compiling.
    "vLLM eager int8": (8, vllm, "int8", "--enforce-eager"),
    **{f"vLLM {x}": (bits, vllm, x) for x, bits in (("int8", 8), ("bfloat16", 16), ("float32", 16))},
}
LONG = 1000
LOADS = (1, 2, 4, 8)
# The share of a token's time that reading the weights should take in int8.
MIN_READING = {"135M": 0.8, "1.5B": 0.9}
MAX_OUTSIDE = 0.08


class Side(Client):
    """One server. Each is asked the same prompts in the same order."""

    def __init__(self, server, model):
        super().__init__(server)
        folder = models.checkpoint(model)
        self._short, self._long = conversations_of(TOKENS, folder), conversations_of(LONG, folder, seed=1)
        self.ask([next(self._short), next(self._short)], tokens=4)

    def replies(self, count, clients=None):
        return self.ask([next(self._short) for _ in range(count)], clients=clients)

    def slowest_of(self, count):
        return max(result.total for result in self.replies(count))

    def between_tokens(self):
        (result,) = self.replies(1)
        return (result.total - result.first_token) / (TOKENS - 1)

    def first_token(self):
        return self.ask([next(self._long)], tokens=4)[0].first_token

    def two_turns(self):
        """The seconds to the first token of a long prompt, and to that of the turn after it."""
        first = next(self._long)
        more = [said("Here is the answer.", "assistant"), said("Thank you. Can you say that more briefly?")]
        return [self.ask([messages], tokens=4)[0].first_token for messages in (first, first + more)]

    def model_memory(self):
        """The peak of the one process that runs the model, with the pages of files that it has mapped."""
        root = psutil.Process(self.server.popen.pid)
        return max(peak_memory(x.pid, recursive=False) for x in (root, *root.children(recursive=True)))

    def at_load(self, clients):
        start = time.perf_counter()
        results = self.replies(3 * clients, clients)
        rate = len(results) * TOKENS / (time.perf_counter() - start)
        return clients, rate, statistics.median(result.total for result in results)


# Each row's title, work, form and targets. float32 has none, since bfloat16 is the fastest of its class.
COMPARED = {
    "one": (
        "one client",
        lambda side: side.slowest_of(1),
        lambda seconds: f"{TOKENS / seconds:.1f} tokens/s",
        {"q4_0": 1.25, "int8": 1.1, "bfloat16": 1.1},
    ),
    "eight": (
        "eight clients",
        lambda side: side.slowest_of(8),
        lambda seconds: f"{8 * TOKENS / seconds:.1f} tokens/s",
        {"q4_0": 1.5, "int8": 1.5, "bfloat16": 1.5},
    ),
    "first": (f"first token of {LONG:,}", Side.first_token, shown, {"q4_0": 1, "int8": 1.2, "bfloat16": 1}),
}
ROWS = (*COMPARED, "second", "token", "start")


def tutti(model, precision):
    path = models.gguf(model, "Q4_0") if precision == "q4_0" else models.checkpoint(model)
    flags = [part for name, value in OURS[precision][1].items() for part in (f"--{name}", value)]
    lean = ("--device", "cpu", "--text-only", "--asr-model", "none")
    return ServerProcess("serve", path, *lean, *PLAIN_DECODING, *flags)


class Comparison:
    """One size's servers, which end with `stack`."""

    def __init__(self, size, options, targets, stack):
        self._size, self._targets, self._times, self._sides = size, targets, {}, {}
        self._model, precisions, rounds = SIZES[size]
        self._ours, self._rounds = options.precisions or precisions, options.rounds or rounds
        for own in self._ours:
            if "start" in options.rows:  # The start that is reported finds its caches full.
                with tutti(self._model, own) as server:
                    server.ready()
            self._sides[own] = Side(stack.enter_context(tutti(self._model, own)), self._model)
        bits = {OURS[own][0] for own in self._ours} if COMPARED.keys() & options.rows else ()
        for name, (width, start, *arguments) in PEERS.items():
            is_chosen = any(x in name for x in options.peers) and not any(x in name for x in options.without)
            if is_chosen and width in bits:
                self._sides[name] = Side(stack.enter_context(start(self._model, *arguments)), self._model)

    def _take_turns(self, works, rounds):
        # At the larger sizes, a first run costs too little beside the work to be worth a round.
        return take_turns(
            {name: lambda _, x=x: x() for name, x in works.items()}, rounds, self._size == "135M"
        )

    def _fastest_peer(self, row, bits=0, kind=""):
        times = self._times[row]
        rivals = (
            name for name in times if name in PEERS and name.startswith(kind) and PEERS[name][0] >= bits
        )
        return min(rivals, key=lambda name: statistics.median(times[name]), default=None)

    def print_ratios(self, rows):
        table = Table("fastest peer", self._targets)
        for row in (row for row in COMPARED if row in rows):
            title, work, form, aims = COMPARED[row]
            works = {name: functools.partial(work, side) for name, side in self._sides.items()}
            times = self._times[row] = self._take_turns(works, self._rounds)
            for own in self._ours:
                if peer := self._fastest_peer(row, OURS[own][0]):
                    table.add(
                        f"{self._size} {own}: {title}", times[own], times[peer], form, aims.get(own), peer
                    )
        for own in self._ours if "second" in rows else ():
            first, second = zip(
                *self._take_turns({own: self._sides[own].two_turns}, self._rounds)[own], strict=True
            )
            title = f"{self._size} {own}: first token of the second turn"
            table.add(title, second, first, target=10, peer="our first turn")

    def print_servers(self, has_second_start):
        titles = [
            *(COMPARED[row][0] for row in self._times),
            "start-up",
            "peak memory",
            "the model's process",
        ]
        print(f"\n| server | {' | '.join(titles)} |\n{'|---' * (len(titles) + 1)}|")
        memory = {name: side.model_memory() for name, side in self._sides.items()}
        for name, side in self._sides.items():
            cells = [COMPARED[row][2](statistics.median(times[name])) for row, times in self._times.items()]
            print(f"| {' | '.join([name, *cells, side.costs()])} | {memory[name] / 1e9:.2f} GB |", flush=True)
        if has_second_start and self._size == "1.5B" and "q4_0" in self._ours:
            self._targets.require("1.5B q4_0: second start under 6 s", self._sides["q4_0"].start_up < 6)
            for name in (name for name in memory if name.startswith("llama.cpp q4_0")):
                self._targets.require(
                    f"at most 1.2× the memory of {name}", memory["q4_0"] <= 1.2 * memory[name]
                )

    def print_floors(self):
        """One client's token, beside the forward pass in this process and a loop that only reads."""
        print(
            "\n| a token | at the client | forward pass | outside it | reading the weights | share of that |"
        )
        print("|---" * 6 + "|")
        for own in (own for own in self._ours if own != "q4_0"):
            floors, name = Floors(models.checkpoint(self._model), **OURS[own][1]), f"{self._size} {own}"
            works = dict(enumerate((self._sides[own].between_tokens, floors.forward, floors.reading)))
            whole, forward, reading = self._take_turns(works, 2 * self._rounds).values()
            outside = statistics.median(a / b - 1 for a, b in zip(whole, forward, strict=True))
            share = statistics.median(b / a for a, b in zip(whole, reading, strict=True))
            whole, forward, reading = map(statistics.median, (whole, forward, reading))
            least = MIN_READING.get(self._size, 0) if own == "int8" else 0
            marks = (
                self._targets.require(f"{name}: time outside the model", outside < MAX_OUTSIDE),
                self._targets.require(f"{name}: share of reading the weights", share >= least),
            )
            cells = (
                shown(whole),
                shown(forward),
                f"{outside:.1%}{marks[0]}",
                f"{shown(reading)}, at {floors.weight_bytes / reading / 1e9:.0f} GB/s",
                f"{share:.0%}{marks[1]}",
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)

    def plot_load(self, path):
        kinds = sorted({name.split()[0] for name in self._sides if name in PEERS})
        names = {f"Tutti {own}": own for own in self._ours if own != "float32"}
        names |= {x: x for x in (self._fastest_peer("eight", kind=kind) for kind in kinds)}
        lines = {label: [self._sides[name].at_load(n) for n in LOADS] for label, name in names.items()}
        title = f"Text: {TOKENS} tokens in and {TOKENS} out"
        plot(path, title, "tokens a second", "seconds for a reply (median)", lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["135M", "1.5B"])
    parser.add_argument("--precisions", nargs="+", choices=OURS, help="and so which peers (default: by size)")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, help="(default: by size)")
    parser.add_argument("--peers", nargs="*", default=[""], metavar="TEXT", help="only the peers so named")
    parser.add_argument(
        "--without", nargs="*", default=[], metavar="TEXT", help="leave out the peers so named"
    )
    parser.add_argument("--plots", type=Path, help="a folder for text-load.png, which is of 135M")
    options, targets = parser.parse_args(), Targets()
    if options.plots and "eight" not in options.rows:
        parser.error("--plots shows the peers that are fastest in the row `eight`. Add it to --rows.")
    print(machine(), flush=True)
    for size in options.sizes:
        with contextlib.ExitStack() as stack:
            comparison = Comparison(size, options, targets, stack)
            comparison.print_ratios(options.rows)
            comparison.print_servers("start" in options.rows)
            if "token" in options.rows:
                comparison.print_floors()
            if options.plots and size == "135M":
                comparison.plot_load(options.plots / "text-load.png")
    targets.finish()


if __name__ == "__main__":
    main()
