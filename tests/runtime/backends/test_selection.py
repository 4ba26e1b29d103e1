"""Choosing a back end, among Tutti's own and one that another package installs."""

import logging
import sys

import pytest
import torch

from tests.support.engines import LocalThinker
from tests.support.golden import CASE, MINIMIND
from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends import Backend, found_cards, select_backend

OUTSIDE = """
from tutti_runtime.backends import Backend

class Abacus(Backend):
    products = 0

    def __init__(self, device, settings, core_share):
        super().__init__("cpu", settings, core_share)

    @classmethod
    def device_count(cls):
        return 1

    @classmethod
    def refusal(cls, role, family, settings):
        return "An abacus cannot draw." if role == "diffusion" else None

    def linear(self, weight, bias=None):
        Abacus.products += 1
        return super().linear(weight, bias)
"""
ENTRY_POINTS = "[tutti.backends]\nabacus = abacus:Abacus\naardvark = no_such_module:Broken\n"


@pytest.fixture
def outside(tmp_path, monkeypatch):
    metadata = tmp_path / "abacus-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: abacus\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "abacus.py").write_text(OUTSIDE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("abacus", None)


def select(device, role="thinker"):
    return select_backend(ComputeSettings(device=device), stage=(role, "any"))


def test_an_outside_back_end_runs_a_model(outside):
    thinker = LocalThinker(MINIMIND, device="abacus")
    assert thinker.answer(CASE["prompt_ids"]).tokens == CASE["text_ids"]
    assert thinker.backend.products > 0


def test_auto_asks_every_back_end_and_logs_its_choice(outside, caplog):
    with caplog.at_level(logging.INFO, "tutti_runtime"):
        assert type(select("auto")).__name__ == "Abacus"
    assert "auto chose abacus" in caplog.text
    assert "aardvark is passed over" in caplog.text


def test_only_auto_falls_back(outside, caplog):
    with caplog.at_level(logging.INFO, "tutti_runtime"):
        assert type(select("auto", "diffusion")).__name__ != "Abacus"
    assert "passes over abacus: An abacus cannot draw." in caplog.text
    with pytest.raises(SetupError, match="cannot draw"):
        select("abacus", "diffusion")
    with pytest.raises(SetupError, match=r"no_such_module.*Install what it needs"):
        select("aardvark")


def test_an_absent_card_says_what_to_install():
    if "cuda" in found_cards():
        pytest.skip("needs a machine without CUDA")
    with pytest.raises(SetupError, match="Install NVIDIA's driver and a CUDA build of torch"):
        select("cuda:0,cuda:1")


@pytest.mark.parametrize(
    ("device", "role", "message"),
    [
        ("cuda:0,cuda:1", "talker", "The talker cannot be split"),
        ("cuda:0,cpu", "thinker", "several of one kind"),
        (",", "thinker", "Name one device"),
        ("cpu,cpu", "thinker", "names a device twice"),
    ],
)
def test_a_bad_list_is_refused(device, role, message):
    with pytest.raises(SetupError, match=message):
        select(device, role)


def test_a_list_gives_one_part_for_each_device():
    assert [str(part.device) for part in select("torch:cpu, torch:meta").parts] == ["cpu", "meta"]


@pytest.mark.parametrize(
    ("family", "dtype", "expected"),
    [
        ("QwenImagePipeline", "auto", "float32"),
        ("QwenImagePipeline", "float16", "float16"),
        ("DiffusionPipeline", "auto", "float16"),
    ],
)
def test_a_model_that_overflows_float16_gets_it_only_by_name(monkeypatch, family, dtype, expected):
    monkeypatch.setattr(Backend, "auto_dtype", lambda _: torch.float16)
    settings = ComputeSettings(device="torch:cpu", dtype=dtype)
    assert select_backend(settings, stage=("diffusion", family)).dtype_name == expected
