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
_MIN_CPU_SHARE = 0.001


@dataclass(frozen=True)
class HangLimits:
    # A slow step uses the CPU, and a deadlocked one does not.
    idle_seconds: float = 120
    # A thread that waits for a card may spin, so there is a limit on any step.
    step_seconds: float = 600
    poll_seconds: float = 1


async def watch(limits: HangLimits) -> None:
    reason = await _wait_for_hang(limits)
    stacks = sys._current_frames()
    where = (f"{t.name}:\n{''.join(traceback.format_stack(stacks.get(t.ident or 0)))}" for t in _workers())
    logger.error("a step %s, so the stage ends. Its threads are at:\n%s", reason, "".join(where).rstrip())
    os._exit(1)


async def _wait_for_hang(limits: HangLimits) -> str:
    """Counts polls and not wall time, so that time when the process was suspended does not count."""
    step, age, idle, cpu_before = -1, 0.0, 0.0, None
    while True:
        await asyncio.sleep(limits.poll_seconds)
        load = meter.read()
        if not load.running or load.batches != step:
            step, age, idle, cpu_before = load.batches, 0.0, 0.0, None
            continue
        age, idle, now = age + limits.poll_seconds, idle + limits.poll_seconds, _cpu_seconds()
        if now is None or cpu_before is None or abs(now - cpu_before) > _MIN_CPU_SHARE * limits.idle_seconds:
            idle, cpu_before = 0.0, now
        if idle >= limits.idle_seconds:
            return f"has computed nothing for {idle:.0f} s"
        if age >= limits.step_seconds:
            return f"has run for {age:.0f} s"


def _workers() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread is not threading.current_thread()]


def _cpu_seconds() -> float | None:
    """CPU time of all Python threads except the event loop's. None if the system does not report it."""
    if not psutil.LINUX:
        return None
    ids = {thread.native_id for thread in _workers()}
    return sum(x.user_time + x.system_time for x in psutil.Process().threads() if x.id in ids)
