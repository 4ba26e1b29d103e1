"""`tutti doctor`, on the CPU and on faulty back ends that another package installs."""

import os
import re
from pathlib import Path

import pytest

from tests.runtime.doctor.faulty import hanging_checks
from tests.support.processes import run_tutti
from tutti.catalogue import Model
from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends import Backend
from tutti_runtime.doctor.check_runner import all_checks, run_isolated
from tutti_runtime.doctor.machine import Device
from tutti_runtime.doctor.model_fit import verdict
from tutti_runtime.doctor.report import run_doctor
from tutti_runtime.families.qwen_omni.spec import QWEN3_OMNI

ENTRY_POINTS = """[tutti.backends]
abacus = tests.runtime.doctor.faulty:Abacus
forgetful = tests.runtime.doctor.faulty:Forgetful
rusty = tests.runtime.doctor.faulty:Rusty
garbled = garbled:Backend
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Installs the back ends, and gives a way to run the command."""
    (metadata := tmp_path / "faulty-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "garbled.py").write_text("This is no Python.")
    monkeypatch.syspath_prepend(tmp_path)
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])])
    return lambda *flags: run_tutti("doctor", *flags, env={"PYTHONPATH": path})


def test_the_report_names_software_devices_and_models_and_outlives_broken_back_ends(doctor):
    done = doctor()
    assert (done.returncode, done.stderr) == (0, "")
    rows = r"torch +2\.", r"cpu +[\d.]+ GB, float32", r"abacus:0 +[\d.]+ GB", r"compact +0.7 GB  fits"
    for row in (*rows, "rusty +broken: OSError.*too old", "garbled +broken: SyntaxError"):
        assert re.search(f"^  {row}", done.stdout, re.MULTILINE), done.stdout


def test_a_wrong_result_fails_and_a_right_one_passes(doctor):
    done = doctor("--check", "--only", "rms_norm: width 24")  # `auto` passes over the garbled one.
    assert done.returncode == 1, done.stderr
    assert "  ok       rms_norm " in done.stdout and "  FAILED   add_rms_norm: width 24" in done.stdout
    assert "1 passed, 1 failed, 0 refused" in done.stdout


@pytest.mark.slow
def test_the_checks_go_on_after_one_has_killed_its_process(doctor):
    killed, after = run_isolated(ComputeSettings(device="abacus"), "repeat_ends")
    assert (killed.status, after.status) == ("failed", "ok")
    assert "ended by a signal" in killed.detail


def test_a_check_that_hangs_is_ended():
    (outcome,) = run_isolated(ComputeSettings(), checks=hanging_checks, timeout=1)
    assert (outcome.status, outcome.detail) == ("failed", "it did not end in 1 s")


@pytest.mark.parametrize(
    ("only", "healthy", "words"),
    [("snake: 17", True, "refused  snake"), ("vocoder chunk", False, "FAILED   capture")],
)
def test_a_refusal_is_no_failure_but_a_failed_recording_is(doctor, capsys, only, healthy, words):
    assert run_doctor(ComputeSettings(device="abacus"), True, only) == healthy
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("device", "only", "words"),
    [
        ("rusty", "", "cannot be opened.*too old"),
        ("slate", "", "There is no device 'slate'"),
        ("cpu", "juggling", "No check has 'juggling'"),
    ],
)
def test_what_cannot_be_checked_is_an_error(doctor, device, only, words):
    with pytest.raises(SetupError, match=words):
        run_doctor(ComputeSettings(device=device), True, only)


@pytest.mark.parametrize(
    ("gigabytes", "cards", "expected"),
    [(85, 1, "fits"), (72, 1, "text only"), (48, 1, "too large"), (48, 2, "over 2 cards")],
)
def test_whether_qwen3_omni_fits(gigabytes, cards, expected):
    model, device = Model("", "qwen3_omni_moe"), Device("card:0", "", Backend, gigabytes * 10**9)
    assert verdict(model, QWEN3_OMNI.sizes[0], device, cards) == expected


@pytest.mark.slow
def test_a_back_end_that_corrupts_a_model_fails_its_stages(doctor):
    done = doctor("--device", "forgetful", "--only", "er, MiniMind-O")
    assert done.returncode == 1, done.stderr
    assert "FAILED   thinker, MiniMind-O\n             log-probabilities are off" in done.stdout
    assert "FAILED   talker, MiniMind-O\n             a share of" in done.stdout


@pytest.mark.slow
def test_the_cpu_passes_the_whole_check_with_no_download(tmp_path):
    done = run_tutti(
        "doctor", "--check", "--device", "cpu", env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(all_checks())} passed, 0 failed, 0 refused" in done.stdout
