"""Choosing an engine, as far as that goes without vLLM. `make test-vllm` has the rest."""

import importlib.util
import json
import os
import types

import pytest
import torch

from tests.support.engines import LocalThinker
from tests.support.golden import MINIMIND
from tests.support.tiny import save_tiny
from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends.cpu.build import load_kernels
from tutti_runtime.backends.cpu.native_backend import NativeCpuBackend
from tutti_thinker.engines import NativeEngine, choose_engine
from tutti_thinker.families.dense import DenseThinker
from tutti_thinker.families.minimind_o.thinker import MiniMindThinker
from tutti_thinker.vllm.arguments import engine_arguments, show_only
from tutti_thinker.vllm.loader import check_versions


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        (DenseThinker, {"tensor_parallel_size": 2}, "--tensor-parallel-size is for vLLM"),
        (DenseThinker, {"engine_args": "{}"}, "--engine-args is for vLLM"),
        (MiniMindThinker, {"engine": "vllm"}, "cannot run MiniMindThinker.*Leave out --engine vllm"),
        (DenseThinker, {"engine": "vllm", "engine_args": '{"max-model-len": 9}'}, "Use --max-model-len"),
        (DenseThinker, {"engine": "vllm", "engine_args": '{"speculative_config": {}}'}, "does not speculate"),
        (DenseThinker, {"engine": "vllm", "engine_args": '{"trust-remote-code": true}'}, "runs no code"),
        (DenseThinker, {"engine": "vllm", "quantization": "int4"}, "int4 is for the native engine"),
        (
            DenseThinker,
            {"engine": "vllm", "speculative_config": "{}"},
            "--speculative-config is for the native",
        ),
    ],
)
def test_what_an_engine_cannot_honour_is_refused_by_name(family, settings, words):
    with pytest.raises(SetupError, match=words):
        choose_engine(ComputeSettings(**settings), family)


@pytest.mark.parametrize(
    ("device", "config", "drafts"),
    [("cpu", None, True), ("cpu", "none", False), ("torch:cpu", None, False), ("torch:cpu", "{}", True)],
)
def test_prompt_lookup_is_the_default_only_where_it_changes_no_bit(device, config, drafts):
    thinker = LocalThinker(MINIMIND, device=device, speculative_config=config)
    engine = NativeEngine(thinker.family, None)
    engine.start(thinker.reply([7] * 20, logit_bias={7: 100}, max_tokens=20))
    assert bool(engine.load().accepted_tokens) == drafts


@pytest.mark.parametrize("claim", [{}, {"is_batch_invariant": True}], ids=["silent", "declared"])
def test_a_plugins_subclass_of_the_cpu_kernels_speculates_only_if_it_says_that_it_may(claim):
    backend = type("Own", (NativeCpuBackend,), claim)("cpu", ComputeSettings(), 1.0, load_kernels())
    thinker = LocalThinker(MINIMIND, backend)
    engine = NativeEngine(thinker.family, None)
    engine.start(thinker.reply([7] * 20, logit_bias={7: 100}, max_tokens=20))
    assert bool(engine.load().drafts) == bool(claim)


def test_a_draft_model_that_cannot_serve_is_refused(tmp_path):
    save_tiny(tmp_path)
    for model, words in [
        (tmp_path, "has 211 tokens"),
        ("piper", "not a language model"),
        ("x", "not a preset"),
    ]:
        thinker = LocalThinker(MINIMIND, speculative_config=json.dumps({"model": str(model)}))
        with pytest.raises(SetupError, match=f"{words}.*Give --speculative-config a smaller"):
            NativeEngine(thinker.family, None)


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_without_vllm_the_error_says_what_to_install():
    with pytest.raises(SetupError, match="pip install vllm=="):
        choose_engine(ComputeSettings(engine="vllm"), DenseThinker)


def test_only_the_versions_that_were_checked_are_accepted():
    for checked in (("0.32.0", None), ("0.32.0+cpu", None), ("0.23.0+empty", "0.23.0")):
        check_versions(*checked)
    for vllm, ascend in (
        ("0.33.0", None),
        ("0.32.0", "0.23.0"),
        ("0.32.0", "0.32.0"),
        ("0.23.0", "0.24.0rc1"),
    ):
        with pytest.raises(SetupError, match=f"not been checked with vLLM {vllm}.*make install-vllm"):
            check_versions(vllm, ascend)


@pytest.mark.parametrize(("before", "after"), [("", "1,2"), ("4,5, 7", "5,7")])
def test_a_vllm_without_device_ids_sees_only_its_cards(monkeypatch, before, after):
    monkeypatch.setenv("VISIBLE", before)
    show_only([2, 1], "VISIBLE")
    assert os.environ["VISIBLE"] == after
    with pytest.raises(SetupError, match="VISIBLE lists 2"):
        show_only([1, 2], "VISIBLE")


def arguments_on(cards, held=4, **settings):
    """For cards of 80 units each, where the encoders hold some of the first."""
    backend = types.SimpleNamespace(
        settings=ComputeSettings(**settings),
        dtype_name="bfloat16",
        parts=[types.SimpleNamespace(device=torch.device("cuda", index)) for index in cards],
        release_spare_memory=lambda: None,
        memory_use=lambda: (held, 80 * len(cards)),
    )
    return engine_arguments(backend, spare_rows=1)


@pytest.mark.parametrize(
    ("cards", "ranks", "ids"), [([0], 2, None), ([1], 1, [1]), ([2], 2, [2, 3]), ([3, 1], 2, [3, 1])]
)
def test_vllm_gets_the_cards_and_the_memory_that_the_encoders_leave(cards, ranks, ids):
    arguments = arguments_on(cards, tensor_parallel_size=ranks, engine_args='{"cpu-offload-gb": 2}')
    assert (arguments.get("device_ids"), arguments["cpu_offload_gb"]) == (ids, 2)
    assert arguments["gpu_memory_utilization"] == pytest.approx(0.85)


def test_cards_and_shares_that_do_not_fit_are_refused():
    with pytest.raises(SetupError, match="Add --tensor-parallel-size 2"):
        arguments_on([0, 1])
    with pytest.raises(SetupError, match="Raise --gpu-memory-utilization"):
        arguments_on([0], held=10, gpu_memory_utilization=0.1)
