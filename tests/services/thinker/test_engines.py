"""Choosing an engine, as far as that goes without vLLM. `make test-vllm` has the rest."""

import importlib.util
import types

import pytest
import torch

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_thinker.engines import choose_engine
from tutti_thinker.families.dense import DenseThinker
from tutti_thinker.families.minimind_o.thinker import MiniMindThinker
from tutti_thinker.vllm.arguments import engine_arguments


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        (DenseThinker, {"tensor_parallel_size": 2}, "--tensor-parallel-size is for vLLM"),
        (DenseThinker, {"engine_args": "{}"}, "--engine-args is for vLLM"),
        (MiniMindThinker, {"engine": "vllm"}, "cannot run MiniMindThinker.*Leave out --engine vllm"),
        (DenseThinker, {"engine": "vllm", "engine_args": '{"max-model-len": 9}'}, "Use --max-model-len"),
        (DenseThinker, {"engine": "vllm", "engine_args": '{"speculative_config": {}}'}, "does not speculate"),
        (DenseThinker, {"engine": "vllm", "engine_args": '{"trust-remote-code": true}'}, "runs no code"),
    ],
)
def test_what_an_engine_cannot_honour_is_refused_by_name(family, settings, words):
    with pytest.raises(SetupError, match=words):
        choose_engine(ComputeSettings(**settings), family)


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_without_vllm_the_error_says_what_to_install():
    with pytest.raises(SetupError, match="pip install vllm=="):
        choose_engine(ComputeSettings(engine="vllm"), DenseThinker)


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
