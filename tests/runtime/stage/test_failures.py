"""The engine's loop, the deadline worker and the diffusion loop share one failure policy."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.step_loops import LOOPS, GatedBackend


@pytest.mark.parametrize("loop", LOOPS)
async def test_a_failed_batch_fails_only_the_request_at_fault(loop):
    assert await LOOPS[loop](GatedBackend()) == ["ok", "failed", "ok"]


@pytest.mark.parametrize(
    ("loop", "fault", "reason", "error"),
    [
        *((loop, "lost", "the device is lost", "IndexError") for loop in LOOPS),
        *((loop, "crash", "the step loop failed", "ZeroDivisionError") for loop in LOOPS),
        ("diffusion", "load", "the device is lost", "IndexError"),
    ],
)
def test_a_fault_that_would_fail_every_request_ends_the_stage(loop, fault, reason, error):
    command = [sys.executable, "-m", "tests.support.step_loops", loop, fault]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 1
    assert f"{reason}, so the stage ends" in done.stderr and error in done.stderr
