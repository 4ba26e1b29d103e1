"""Ascend on its simulator. That changes a whole process, so the tests in on_*.py run in a child."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import clean_environment
from tests.support.simulator import simulated
from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends import found_cards, select_backend
from tutti_runtime.backends.ascend import Ascend910Backend

QUICK = "simulator+backend+quantized+models+steps"
SLOW = [("910", "backend"), ("910", "models"), ("910", "pictures"), ("310p", "models")]


@pytest.mark.parametrize(
    ("chip", "names", "marks"),
    [(chip, QUICK, "not slow") for chip in ("910", "310p")]
    + [pytest.param(*case, "slow", marks=pytest.mark.slow) for case in SLOW],
)
def test_on_the_simulator(pytestconfig, chip, names, marks):
    files = [Path(__file__).with_name(f"on_{name}.py") for name in names.split("+")]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks, *files],
        cwd=pytestconfig.rootpath,
        env=clean_environment(OMP_NUM_THREADS="1", **simulated(chip)),
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.parametrize("device", ["ascend910", "ascend310p:0"])
def test_without_torch_npu_the_error_says_what_to_install(monkeypatch, device):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert not {"ascend910", "ascend310p"} & set(found_cards())
    with pytest.raises(SetupError, match=f"{device} cannot be used.*CANN.*torch-npu.*make install DEVICE="):
        select_backend(ComputeSettings(device=device))


def test_the_version_of_cann_is_read_without_a_device(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert "CANN" not in Ascend910Backend.drivers()
    (folder := tmp_path / f"{platform.machine()}-linux").mkdir()
    (folder / "ascend_toolkit_install.info").write_text("innerversion=V100\nversion=9.1.0\n")
    assert Ascend910Backend.drivers()["CANN"] == "9.1.0"
