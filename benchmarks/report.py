"""What every benchmark prints: the machine, and ratios of runs that took turns."""

import os
import platform
import statistics
import sys
import time
from importlib.metadata import version
from pathlib import Path

# The last side's thread pools go on spinning for a moment.
_SETTLE_SECONDS = 0.25


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def machine():
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    cpu = names[0].partition(":")[2].strip() if names else platform.processor()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{cpu}, {os.cpu_count()} cores; {libraries}"


def add_dtype(parser):
    parser.add_argument(
        "--dtype", default="bfloat16", help="Tutti's; the peer's is its fastest of 16 bits or more"
    )


def peak_memory(pid, recursive=True):
    """The sum of each process's own peak, in bytes. It counts shared libraries once for each process."""
    import psutil  # Not at the top: `make check-gpu` runs without it.

    root = psutil.Process(pid)
    total = 0
    for process in (root, *root.children(recursive=True)) if recursive else (root,):
        status = Path(f"/proc/{process.pid}/status")
        if status.exists():
            total += int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
        else:
            total += process.memory_info().rss
    return total


def resident_memory(pid):
    """What a process and its children hold now, in bytes, with each shared page once. Only for Linux."""
    import psutil

    root, anonymous, files = psutil.Process(pid), 0, {}
    for process in (root, *root.children(recursive=True)):
        sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        anonymous += int(sizes.partition("Pss_Anon:")[2].split()[0]) * 1024
        # Other programs may map the same libraries, so a file's proportional size would be too small.
        for mapped in process.memory_maps():
            files[mapped.path] = max(files.get(mapped.path, 0), mapped.rss - mapped.anonymous)
    return anonymous + sum(files.values())


def shown(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def take_turns(sides, rounds, warm_up=True):
    """Each side's results, by its name. A side takes the round's number, and round 0 only warms up."""

    def turn(side, number):
        time.sleep(_SETTLE_SECONDS)
        return side(number)

    numbers = range(0 if warm_up else 1, rounds + 1)
    turns = [{name: turn(side, number) for name, side in sides.items()} for number in numbers]
    return {name: [turn[name] for turn in turns[-rounds:]] for name in sides}


class Targets:
    """Call `finish` last: it exits with 1 if a target was missed."""

    def __init__(self, others=None):
        """With `others`, a miss is recorded there."""
        self._missed = others._missed if others else []

    def require(self, name, is_met):
        """Records a target, and gives the mark to print after it."""
        if not is_met:
            self._missed.append(name)
        return "" if is_met else ", missed"

    def finish(self):
        if self._missed:
            sys.exit(f"\nMissed: {'; '.join(self._missed)}")


class Table(Targets):
    def __init__(self, peer, targets=None):
        super().__init__(targets)
        print(
            f"\n| measure | Tutti | {peer} | ratio | range of the ratio | target |\n{'|---' * 6}|", flush=True
        )

    def compare(self, name, ours, theirs, rounds, tokens=None, target=None):
        """`ours` and `theirs` take a round's number and give seconds. With `tokens`, rates are shown."""
        times = take_turns({"ours": ours, "theirs": theirs}, rounds)
        form = (lambda seconds: f"{tokens / seconds:.1f} tokens/s") if tokens else shown
        self.add(name, times["ours"], times["theirs"], form, target)

    def add(self, name, ours, theirs, form=shown, target=None, peer=""):
        """From each round's seconds. `form` writes them, and `peer` says which of several was the fastest."""
        ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
        cells = [form(statistics.median(ours)), form(statistics.median(theirs)) + (peer and f" ({peer})")]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        ratio = statistics.median(ratios)
        aim = "" if target is None else f"{target:g}×{self.require(name, ratio >= target)}"
        print(f"| {name} | {cells[0]} | {cells[1]} | {ratio:.2f}× | {spread} | {aim} |", flush=True)
