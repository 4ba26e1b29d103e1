"""`tutti doctor MODEL`."""

import re

import pytest

from tests.support.plans import LARGE, MOE, save_published
from tutti.cli import main


@pytest.fixture
def doctor(tmp_path, capsys):
    def run(name, *flags):
        status = main(["doctor", save_published(tmp_path, name), *flags])
        return status, "".join(capsys.readouterr())

    return run


def test_a_plan_for_a_card_that_is_elsewhere(doctor):
    status, text = doctor(LARGE, "--card-memory", "24564MiB")
    assert status == 0 and "cuda:0, 24.0 GiB" in text and "--max-input-pixels" in text
    assert re.search(r"thinker +16\.6\d", text) and re.search(r"code2wav +1\.1\d", text)


def test_what_does_not_fit_fails_with_advice_that_does(doctor):
    status, text = doctor(MOE, "--card-memory", "48GB")
    assert status == 1
    flags = re.search(r"2 such cards: (.*)", text)[1].split()
    status, text = doctor(MOE, "--card-memory", "48GB", *flags)
    assert status == 0 and "cuda:1, 48.0 GiB" in text


@pytest.mark.parametrize(("flags", "working"), [([], "2.3"), (["--device", "ascend910"], "0.7")])
def test_a_large_gpu_is_planned_with_its_larger_steps(doctor, flags, working):
    assert re.search(rf"thinker( +\S+){{2}} +{working}", doctor(LARGE, "--card-memory", "80", *flags)[1])


def test_a_card_size_with_no_stage_on_a_card(doctor):
    status, text = doctor(LARGE, "--card-memory", "80", "--device", "cpu")
    assert status == 1 and "--device is cpu" in text


def test_a_chips_own_refusal_is_reported(doctor):
    status, text = doctor(LARGE, "--card-memory", "44", "--device", "ascend310p")
    assert status == 1 and "An ascend310p cannot run the thinker" in text


def test_a_plan_for_this_machines_cpu(doctor):
    status, text = doctor(LARGE, "--device", "torch:cpu")
    assert status == 0 and re.search(r"thinker +16\.6 GiB", text)


@pytest.mark.parametrize("size", ["0", "24564", "large"])
def test_a_card_size_that_cannot_be_meant(doctor, capsys, size):
    with pytest.raises(SystemExit):
        doctor(LARGE, "--card-memory", size)
    assert "must be the card's memory in GiB" in capsys.readouterr().err
