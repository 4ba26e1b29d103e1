"""`make check-gpu`, rehearsed on a CPU that has only the packages that it says it needs."""

import functools
import os
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.gpu.workers import Worker
from tests.support.processes import clean_environment

NEEDED = ("torch", "transformers", "grpcio", "protobuf", "prometheus-client")


def with_dependencies(names):
    found, waiting = {}, list(names)
    while waiting:
        package = metadata.distribution(waiting.pop())
        if found.setdefault(package.name, package) is package:
            wanted = map(Requirement, package.requires or ())
            waiting += [x.name for x in wanted if not x.marker or x.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.fixture
def bare_python(tmp_path):
    """Runs Python without its site-packages, but with links to those packages' files."""
    for package in with_dependencies(NEEDED):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (tmp_path / top).exists():
                (tmp_path / top).symlink_to(package.locate_file(top))

    def run(*arguments):
        options = {"env": clean_environment(PYTHONPATH=str(tmp_path)), "cwd": Path(__file__).parents[2]}
        return subprocess.run([sys.executable, "-S", *arguments], capture_output=True, text=True, **options)

    return run


@pytest.mark.parametrize("module", ["tutti_runtime", "psutil", "av", "PIL", "ml_dtypes", "pytest"])
def test_the_bare_python_lacks(bare_python, module):
    assert f"No module named '{module}'" in bare_python("-c", f"import {module}").stderr


@pytest.mark.slow
def test_it_starts_there_and_says_what_an_absent_card_needs(bare_python):
    done = bare_python("-m", "benchmarks.gpu", "--device", "cuda:99")
    assert done.returncode == 1
    assert done.stderr.startswith(("The device cuda:99 cannot be used", "There is no device")), done.stderr


@pytest.mark.slow
def test_the_rehearsal_runs_to_its_end(bare_python):
    done = bare_python(
        "-m", "benchmarks.gpu", "--tiny", "--device", "cpu", "--rounds", "1", "--dtype", "float32"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tiny models: 8 of 8 checks passed" in done.stdout
    for name in ("MLP, AWQ", "experts, 16", "prefill attention", "vision encoder", "transfers", "7B, talker"):
        assert f"\n{name}" in done.stdout
    assert done.stdout.count("tokens/s") == 8
    assert "| first audio |" in done.stdout


@pytest.mark.slow
def test_a_check_that_fails_crashes_or_hangs_does_not_hide_the_next():
    with Worker() as worker:
        assert worker.run(functools.partial(int, "x")).value.startswith("ValueError")
        assert worker.run(functools.partial(os._exit, 1)) == (False, "its process died")
        assert worker.run(functools.partial(time.sleep, 600), seconds=1) == (False, "it took more than 1 s")
        assert worker.run(functools.partial(int, "7")) == (True, 7)
