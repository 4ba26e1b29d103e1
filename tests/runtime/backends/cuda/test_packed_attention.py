"""Prefill and encoders on stand-ins for torch's CUDA attention."""

import pytest
import torch

from benchmarks.gpu.encoders import AttentionCalls, encoder_runs
from tests.support.cuda import operators
from tests.support.qwen import OMNI_KINDS
from tutti.settings import ComputeSettings
from tutti_runtime.backends.cuda import packed_attention
from tutti_runtime.doctor.conformance import CHECKS
from tutti_runtime.doctor.conformance.harness import TOLERANCES, share_of_tolerance


@pytest.fixture(autouse=True)
def stand_ins():
    library = operators.register()
    operators.calls.clear()
    yield
    library._destroy()


def backend_of(dtype, capability):
    backend = packed_attention.PackedAttention("cpu", ComputeSettings(dtype=dtype, threads=1))
    backend.capability = capability
    return backend


@pytest.mark.parametrize(
    ("dtype", "capability", "kernel"),
    [("bfloat16", (8, 0), "flash"), ("float16", (7, 5), "efficient"), ("float32", (9, 0), "efficient")],
)
def test_prefill_conforms_on_the_kernel_that_the_card_has(dtype, capability, kernel):
    for check in (x for x in CHECKS if x.operation == "attend" and not x.long):
        check.run(backend_of(dtype, capability))
    assert set(operators.calls) == {kernel}


def test_a_steps_prefills_share_a_call_until_their_keys_are_too_many(monkeypatch):
    check = next(x for x in CHECKS if x.name == "attend: 9/3x64")
    check.run(backend_of("float16", (8, 0)))
    assert operators.calls.pop("flash") == 4  # The steps that have a prefill.
    monkeypatch.setattr(packed_attention, "_GATHERED_ROWS", 40)
    check.run(backend_of("float16", (8, 0)))
    assert operators.calls["flash"] == 7


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("medium", "amount"), [("vision", 18), ("audio", 1730)])
@pytest.mark.parametrize("kind", OMNI_KINDS)
def test_an_encoder_makes_one_call_for_each_layer(kind, medium, amount, dtype):
    sizes = {"thinker_config": {"audio_config": {"encoder_layers": 3}, "vision_config": {"depth": 3}}}
    results, counts = [], []
    for encode in encoder_runs(kind, sizes, medium, amount, backend_of(dtype, (8, 0))):
        with torch.no_grad(), AttentionCalls() as calls:
            results.append(encode())
        counts.append(calls.count)
    share_of_tolerance(*results, TOLERANCES[dtype])
    assert counts[0] == operators.calls.total() == 3
    # Qwen3-Omni sees a picture as one window.
    assert counts[1] > 3 or (kind, medium) == ("qwen3_omni_moe", "vision")
