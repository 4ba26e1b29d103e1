"""Tutti leaves other libraries as they were. tests/vllm holds vLLM to the same."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.qwen import tiny

SCRIPT = """
import sys
from tests.support.bindings import rebound

def answer():
    from tests.support.engines import LocalThinker
    assert LocalThinker(sys.argv[1]).answer([40, 41], max_tokens=2).tokens

print(rebound(answer))
"""


@pytest.mark.slow
def test_importing_and_running_tutti_rebinds_nothing_in_torch_or_transformers():
    command = [sys.executable, "-c", SCRIPT, tiny("qwen2_5_omni")]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stdout + result.stderr
