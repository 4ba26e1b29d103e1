"""One chaos run: the load, the faults, and the verdict."""

import asyncio
import collections
import contextlib
import random
import time
from dataclasses import dataclass, field

import numpy as np

from tests.chaos.client import Client, StageUnavailableError
from tests.chaos.fleet import ROLES
from tests.chaos.scenarios import COMPACT
from tests.support.processes import wait_for

_CLIENTS = 6
_DROP_SHARE = 0.1
_HANG_SECONDS = 180
# For the last connections to close.
_SETTLE_SECONDS = 10
# Of 32,768. Batches of other shapes round differently; a click would be thousands.
_SAMPLE_ERROR = 8
_FAULTS = ("kill", "kill", "kill", "drain", "pause", "freeze", "freeze", "freeze survivor")
# Pools of threads grow to their sizes, and allocators keep what they once needed. A leak for each fault or
# each dropped client would be far more.
_MORE_THREADS, _MORE_FILES, _MORE_MEGABYTES, _MORE_MEMORY_SHARE = 8, 2, 30, 0.1


@dataclass
class Report:
    outcomes: collections.Counter = field(default_factory=collections.Counter)
    lines: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    moves: dict = field(default_factory=dict)

    def __str__(self):
        verdict = [f"FAILED: {problem}" for problem in self.problems] or ["passed"]
        return "\n".join([*self.lines, *verdict])


def random_faults(requests, seed):
    """A role and a fault for about every twentieth request, by that request's number."""
    rng = random.Random(seed)
    return {at: (rng.choice(ROLES), rng.choice(_FAULTS)) for at in range(10, requests, 20)}


class Run:
    def __init__(self, fleet, seed, variants, scenario=COMPACT):
        self._scenario = scenario
        self._fleet, self._rng, self._variants = fleet, random.Random(seed), variants
        self._expected = {}
        self.report = Report()

    async def run(self, requests, faults):
        fleet, report = self._fleet, self.report
        async with Client(fleet.gateway, self._variants, self._scenario.talker) as self._client:
            for kind in self._scenario.mix:
                for n in range(self._variants):
                    self._expected[kind, n] = await self._answer(kind, n)
            await self._load(requests // 10, {})  # So that caches and pools have their sizes.
            report.problems += await asyncio.to_thread(fleet.held)
            report.outcomes.clear()
            before, began = fleet.usage(), time.monotonic()
            await self._load(requests, faults)
            report.lines.append(
                f"{requests} requests in {time.monotonic() - began:.0f} s: {_listed(report.outcomes)}"
            )
            await asyncio.to_thread(fleet.wait_until_serving)
            report.problems += await asyncio.to_thread(fleet.held)
            metrics = fleet.metrics()
            report.moves = {role: int(metrics["tutti_retries_total", role]) for role in ROLES}
            report.lines += [f"faults: {_listed(fleet.faults)}", f"calls moved: {_listed(report.moves)}"]
            await asyncio.to_thread(self._check_usage, before)
        report.problems += [f"a log has a traceback:\n{log}" for log in fleet.tracebacks()]
        return report

    async def _load(self, requests, faults):
        kinds, weights = zip(*self._scenario.mix.items(), strict=True)
        rng = self._rng
        plan = [
            (
                kind,
                rng.randrange(self._variants),
                rng.random() ** 3 if rng.random() < _DROP_SHARE else None,
            )
            for kind in rng.choices(kinds, weights, k=requests)
        ]
        waiting = iter(enumerate(plan))

        async def worker():
            for number, job in waiting:
                if number in faults:
                    group.create_task(self._fleet.inject_fault(*faults[number]))
                self.report.outcomes[await self._outcome(*job)] += 1

        async with asyncio.TaskGroup() as group:
            for _ in range(_CLIENTS):
                group.create_task(worker())

    async def _outcome(self, kind, n, drop_after):
        began = time.monotonic()
        try:
            async with asyncio.timeout(_HANG_SECONDS if drop_after is None else drop_after):
                problem = _difference(await self._answer(kind, n), self._expected[kind, n])
        except TimeoutError:
            if drop_after is not None:
                return "dropped by the client"
            problem = "hung"
        except StageUnavailableError as error:
            if any(start < time.monotonic() and began < end for start, end in self._fleet.outages):
                return "clear error with no replica"
            problem = f"failed though a replica served: {error}"
        except Exception as error:
            problem = f"ended in {error!r}"
        if problem:
            self.report.problems.append(f"{kind} {n} {problem}")
        return "wrong" if problem else "right"

    async def _answer(self, kind, n):
        async with contextlib.aclosing(getattr(self._client, kind)(n)) as stream:
            parts = [part async for part in stream]
        text = "".join(part for part in parts if isinstance(part, str))
        sound = b"".join(part for part in parts if isinstance(part, bytes))
        assert text or sound
        return text, np.frombuffer(sound, "<i2").astype(int)

    def _check_usage(self, before):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not _leaks(before, self._fleet.usage()), _SETTLE_SECONDS)
        after = self._fleet.usage()
        self.report.problems += _leaks(before, after)
        self.report.lines += [
            f"{name}: " + ", ".join(map("{} {} to {}".format, old._fields, old, after[name]))
            for name, old in before.items()
        ]


def _leaks(before, after):
    leaks = []
    for name, (threads, files, megabytes) in before.items():
        most_megabytes = megabytes * (1 + _MORE_MEMORY_SHARE) + _MORE_MEGABYTES
        limits = (threads + _MORE_THREADS, files + _MORE_FILES, most_megabytes)
        readings = zip(after[name]._fields, after[name], limits, strict=True)
        leaks += [f"the {name} leaks {what}" for what, value, limit in readings if value > limit]
    return leaks


def _difference(answer, expected):
    (text, sound), (right_text, right_sound) = answer, expected
    if text != right_text:
        return f"said {text!r}, and not {right_text!r}"
    if len(sound) != len(right_sound):
        return f"has {len(sound)} samples, and not {len(right_sound)}"
    error = np.abs(sound - right_sound).max(initial=0)
    return f"has a sample that is off by {error}" if error > _SAMPLE_ERROR else ""


def _listed(counts):
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items(), key=lambda pair: -pair[1]))
