import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_benchmark_speaks_from_the_weight_cache_and_leaves_no_files(tmp_path):
    command = [sys.executable, "-m", "benchmarks.qwen", "--model", "30B", "--tiny", "--folder", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "for 3.98 s of speech" in result.stdout
    assert not any(tmp_path.iterdir())
