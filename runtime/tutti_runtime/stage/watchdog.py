"""Ends a stage whose step hangs. Its event loop still answers, so nothing outside it could tell."""

import asyncio
import logging
import os
import sys
import threading
import traceback
from dataclasses import dataclass

import psutil

from tutti_runtime.stage.load_meter import meter

logger = logging.getLogger(__name__)

# More than idle threads use, and less than a step gets at the lowest priority on a full machine.
_LEAST_SHARE = 0.001


@dataclass(frozen=True)
class Patience:
    # A slow step computes, and one that is deadlocked does not.
    idle_seconds: float = 120
    # A thread that waits for a card may spin, so there is a limit on any step.
    step_seconds: float = 600
    look_seconds: float = 1


async def watch(patience: Patience) -> None:
    reason = await _hang(patience)
    stacks = sys._current_frames()
    where = (f"{t.name}:\n{''.join(traceback.format_stack(stacks.get(t.ident or 0)))}" for t in _workers())
    logger.error("a step %s, so the stage ends. Its threads are at:\n%s", reason, "".join(where).rstrip())
    os._exit(1)


async def _hang(patience: Patience) -> str:
    """Counts its own looks and not the clock, so time that the whole process slept is no part of a step."""
    step, age, idle, worked = -1, 0.0, 0.0, None
    while True:
        await asyncio.sleep(patience.look_seconds)
        load = meter.read()
        if not load.running or load.batches != step:
            step, age, idle, worked = load.batches, 0.0, 0.0, None
            continue
        age, idle, now = age + patience.look_seconds, idle + patience.look_seconds, _cpu_seconds()
        if now is None or worked is None or abs(now - worked) > _LEAST_SHARE * patience.idle_seconds:
            idle, worked = 0.0, now
        if idle >= patience.idle_seconds:
            return f"has computed nothing for {idle:.0f} s"
        if age >= patience.step_seconds:
            return f"has run for {age:.0f} s"


def _workers() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread is not threading.current_thread()]


def _cpu_seconds() -> float | None:
    """What all Python threads but the event loop's have used. None where the system does not tell."""
    if not psutil.LINUX:
        return None
    ids = {thread.native_id for thread in _workers()}
    return sum(x.user_time + x.system_time for x in psutil.Process().threads() if x.id in ids)
