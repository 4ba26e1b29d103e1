"""After some faults a card fails all further work, and only a new process can use it again."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.fake_accelerator import Card

STEP_LOOP = """
from tests.support.engines import LocalThinker
from tests.support.golden import MINIMIND
from tutti_runtime.engine.loop import StepLoop

async def nothing():
    return
    yield

async def main():
    thinker = LocalThinker(MINIMIND, Lost("cpu", ComputeSettings()))
    async for _ in StepLoop(thinker.engine).stream(thinker.reply([999_999]), nothing()):
        pass
"""
DEADLINE_WORKER = """
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.deadline_worker import DeadlineWorker

async def main():
    await DeadlineWorker(Lost("cpu", ComputeSettings()), lambda jobs: jobs[1]).run("job", Clock())
"""
PROGRAM = """
import asyncio, contextlib
from tutti.settings import ComputeSettings
from tutti_runtime.backends import Backend

class Lost(Backend):
    def is_lost(self):
        return True
{}
with contextlib.suppress(IndexError):
    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("error", "lost"),
    [(None, False), (torch.OutOfMemoryError(), False), (RuntimeError("illegal memory access"), True)],
)
def test_a_back_end_is_lost_if_any_of_its_cards_fails_the_least_work(error, lost):
    first, second = Card(), Card(name="card:1")
    first.further_parts = [second]
    with mock.patch.object(second, "zeros", side_effect=error):
        assert first.is_lost() == lost


@pytest.mark.parametrize("main", [STEP_LOOP, DEADLINE_WORKER], ids=["step loop", "deadline worker"])
def test_a_stage_whose_device_is_lost_ends(main):
    command = [sys.executable, "-c", PROGRAM.format(main)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 1
    assert "so the stage ends" in done.stderr and "IndexError" in done.stderr
