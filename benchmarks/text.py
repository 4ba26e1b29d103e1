"""The default model's text beside llama.cpp's server and vLLM, each over HTTP and in each of its settings.

All servers stay up, and take turns. A row shows the peer's setting that was fastest in that row.
With --gguf, Tutti and llama.cpp's server run the same Q4_0 file instead.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.client import TOKENS, Client, prompts_of, said
from benchmarks.lower_bounds import Floors
from benchmarks.peers.gguf_models import random_qwen, smollm2
from benchmarks.peers.servers import CLIENTS, CONTEXT, llama_cpp, llama_server, vllm
from benchmarks.plot import plot
from benchmarks.report import Table, machine, peak_memory, shown, take_turns
from tests.support.processes import ServerProcess

# The bits of each one's weights, and its settings.
OURS = {
    "int8": (8, {"quantization": "int8"}),
    "bfloat16": (16, {"dtype": "bfloat16", "quantization": "none"}),
    "float32": (16, {"quantization": "none"}),
}
PEERS = {
    f"llama.cpp {kind}, -fa {flash}": (bits, functools.partial(llama_cpp, kind, "--flash-attn", flash))
    for kind, bits in (("q8_0", 8), ("f16", 16), ("bf16", 16))
    for flash in ("on", "off")
} | {
    f"vLLM {kind}": (bits, functools.partial(vllm, kind))
    for kind, bits in (("int8", 8), ("bfloat16", 16), ("float32", 16))
}
# For --gguf: what makes the file, and the rounds that fit in four minutes on two cores.
GGUF_MODELS = {"360M": (functools.partial(smollm2, "Q4_0"), 3), "1.5B": (random_qwen, 1)}
# llama.cpp copies the weights that it repacks. Unless it is told not to map the file, it holds both.
GGUF_PEERS = {
    "llama.cpp, -fa on": ("--flash-attn", "on"),
    "llama.cpp, -fa off, unmapped": ("--flash-attn", "off", "--load-mode", "none"),
}
LONG = 1000
LOADS = (1, 2, 4, 8)


def tutti(settings, **options):
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    return ServerProcess("serve", "--device", "cpu", "--text-only", "--asr-model", "none", *flags, **options)


class Side(Client):
    """One server. Each is asked the same prompts in the same order."""

    def __init__(self, server):
        super().__init__(server)
        self._short, self._long = prompts_of(TOKENS), prompts_of(LONG, seed=1)

    def replies(self, count, clients=None):
        return self.ask([[said(next(self._short))] for _ in range(count)], clients=clients)

    def slowest_of(self, count):
        return max(result.total for result in self.replies(count))

    def between_tokens(self):
        (result,) = self.replies(1)
        return (result.total - result.first_token) / (TOKENS - 1)

    def first_token(self):
        return self.ask([[said(next(self._long))]], tokens=4)[0].first_token

    def model_memory(self):
        """The peak of the one process that runs the model, with the pages of files that it has mapped."""
        root = psutil.Process(self._server.popen.pid)
        return peak_memory(next((x for x in root.children() if "thinker" in x.cmdline()), root).pid)

    def two_turns(self):
        """The seconds to the first token of a long prompt, and to that of the turn after it."""
        messages = [said(next(self._long))]
        (first,) = self.ask([messages], tokens=4)
        messages += [
            said("Here is the answer.", "assistant"),
            said("Thank you. Can you say that more briefly?"),
        ]
        return first.first_token, self.ask([messages], tokens=4)[0].first_token

    def at_load(self, clients):
        start = time.perf_counter()
        results = self.replies(3 * clients, clients)
        rate = len(results) * TOKENS / (time.perf_counter() - start)
        return clients, rate, statistics.median(result.total for result in results)


def fastest_peer(times, bits=8, kind=""):
    """A peer may use more bits than Tutti, where that is faster for it."""
    rivals = (name for name in times if name.startswith(kind) and name in PEERS and PEERS[name][0] >= bits)
    return min(rivals, key=lambda name: statistics.median(times[name]))


def compare(table, sides, rounds):
    def measure(work):
        return take_turns({name: lambda _, side=side: work(side) for name, side in sides.items()}, rounds)

    turns = measure(Side.two_turns)
    rows = {
        "one client": (measure(lambda x: x.slowest_of(1)), lambda x: f"{TOKENS / x:.0f} tokens/s", 1.1),
        "eight clients": (
            measure(lambda x: x.slowest_of(8)),
            lambda x: f"{8 * TOKENS / x:.0f} tokens/s",
            1.5,
        ),
        f"first token of {LONG:,}": (
            {name: [x for x, _ in pairs] for name, pairs in turns.items()},
            shown,
            1,
        ),
    }
    for own, (bits, _) in OURS.items():
        for work, (times, form, target) in rows.items():
            peer = fastest_peer(times, bits)
            # Targets are for the fastest setting of each class, as the peer's are.
            table.add(
                f"{own}: {work}", times[own], times[peer], form, None if own == "float32" else target, peer
            )
        first, second = zip(*turns[own], strict=True)
        table.add(f"{own}: first token of the second turn", second, first, target=10, peer="our first turn")
    return rows


def print_floors(table, sides, rounds):
    print("\n| a token | at the client | forward pass | outside it | reading the weights | share of that |")
    print("|---" * 6 + "|")
    for own, (_, settings) in OURS.items():
        floors = Floors(**settings)
        works = (sides[own].between_tokens, floors.forward, floors.reading)
        whole, forward, reading = take_turns(
            {n: lambda _, x=x: x() for n, x in enumerate(works)}, rounds
        ).values()
        outside = statistics.median(a / b - 1 for a, b in zip(whole, forward, strict=True))
        share = statistics.median(b / a for a, b in zip(whole, reading, strict=True))
        whole, forward, reading = map(statistics.median, (whole, forward, reading))
        mark = table.require(f"{own}: time outside the model", outside < 0.05)
        limit = f"{shown(reading)}, at {floors.weight_bytes / reading / 1e9:.0f} GB/s"
        print(f"| {own} | {shown(whole)} | {shown(forward)} | {outside:.1%}{mark} | {limit} | {share:.0%} |")


def print_servers(sides, rows):
    print(f"\n| server | {' | '.join(rows)} | start-up | peak memory |\n{'|---' * (len(rows) + 3)}|")
    for name, side in sides.items():
        cells = " | ".join(form(statistics.median(times[name])) for times, form, _ in rows.values())
        print(f"| {name} | {cells} | {side.costs()} |")


def start_on_gguf(stack, path, without):
    """Each side, and the seconds of its first start. It is started again, and then finds its caches full."""
    settings = {"model": path, "max-model-len": CONTEXT, "max-num-seqs": CLIENTS}
    cache = stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent))
    starters = {"Tutti": functools.partial(tutti, settings, env={"TUTTI_WEIGHT_CACHE_DIR": cache})}
    starters |= {
        name: functools.partial(llama_server, path, CLIENTS, *flags)
        for name, flags in GGUF_PEERS.items()
        if not any(text in name for text in without)
    }
    sides, first_starts = {}, {}
    for name, start in starters.items():
        with start() as server:
            first_starts[name] = Side(server).start_up
        sides[name] = Side(stack.enter_context(start()))
        sides[name].ask([[said("Hello.")]] * 2, tokens=4)
    return sides, first_starts


def compare_on_gguf(size, rounds, without):
    make, usual_rounds = GGUF_MODELS[size]
    path = make()
    print(f"{machine()}\n{path.name}, {path.stat().st_size / 1e6:.0f} MB")
    works = {
        "one client": (lambda x: x.slowest_of(1), lambda x: f"{TOKENS / x:.1f} tokens/s", 1.25),
        "eight clients": (lambda x: x.slowest_of(8), lambda x: f"{8 * TOKENS / x:.1f} tokens/s", 1.5),
        f"first token of {LONG:,}": (Side.first_token, shown, 1),
    }
    with contextlib.ExitStack() as stack:
        sides, first_starts = start_on_gguf(stack, path, without)
        table, cells = Table("fastest llama.cpp"), {name: [] for name in sides}
        for title, (work, form, target) in works.items():
            turns = {name: lambda _, side=side, work=work: work(side) for name, side in sides.items()}
            times = take_turns(turns, rounds or usual_rounds, warm_up=False)
            medians = {name: statistics.median(each) for name, each in times.items()}
            if peer := min(medians.keys() - {"Tutti"}, key=medians.get, default=None):
                table.add(title, times["Tutti"], times[peer], form, target, peer)
            cells = {name: [*cells[name], form(medians[name])] for name in sides}
        memory = {name: side.model_memory() for name, side in sides.items()}
    print(
        f"\n| server | {' | '.join(works)} | first start | second start | thinker's memory |\n{'|---' * 7}|"
    )
    for name, side in sides.items():
        costs = f"{first_starts[name]:.1f} s | {side.start_up:.1f} s | {memory[name] / 1e9:.2f} GB"
        print(f"| {name} | {' | '.join(cells[name])} | {costs} |")
    for name in list(sides)[1:]:
        ratio = memory["Tutti"] / memory[name]
        mark = table.require(f"memory beside {name}", ratio <= 1.2) if size == "1.5B" else ""
        print(f"\nThe thinker takes {ratio:.2f}× the memory of {name}{mark}.")
    table.require("second start", size != "1.5B" or sides["Tutti"].start_up < 6)
    table.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="(default: 5, and fewer with --gguf)")
    parser.add_argument(
        "--gguf", choices=GGUF_MODELS, help="the real SmolLM2-360M, or random weights of Qwen2.5-1.5B's sizes"
    )
    parser.add_argument("--plots", type=Path, help="a folder for text-load.png")
    parser.add_argument(
        "--without", nargs="*", default=[], metavar="TEXT", help="leave out the peers so named"
    )
    args = parser.parse_args()
    if args.gguf:
        compare_on_gguf(args.gguf, args.rounds, args.without)
        return
    rounds = args.rounds or 5
    starters = {name: functools.partial(tutti, settings) for name, (_, settings) in OURS.items()}
    starters |= {
        name: start for name, (_, start) in PEERS.items() if not any(x in name for x in args.without)
    }
    with contextlib.ExitStack() as stack:
        sides = {name: Side(stack.enter_context(start())) for name, start in starters.items()}
        print(machine())
        table = Table("fastest peer")
        rows = compare(table, sides, rounds)
        print_servers(sides, rows)
        print_floors(table, sides, 2 * rounds)
        if args.plots:
            kinds = {name.split()[0] for name in sides if name in PEERS}
            names = {f"Tutti {own}": own for own in OURS if own != "float32"}
            names |= {
                x: x for x in (fastest_peer(rows["eight clients"][0], kind=kind) for kind in sorted(kinds))
            }
            lines = {label: [sides[name].at_load(n) for n in LOADS] for label, name in names.items()}
            title = f"Text: {TOKENS} tokens in and {TOKENS} out"
            plot(
                args.plots / "text-load.png", title, "tokens a second", "seconds for a reply (median)", lines
            )
    table.finish()


if __name__ == "__main__":
    main()
