"""The package's conformance suite, on every back end that can run in this process."""

import functools
import inspect

import pytest
import torch
import torch.nn.functional as F

from tests.support.graphs import ReplayingBackend
from tests.support.kernels import BUILDS, native
from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends import Backend, found_cards, select_backend
from tutti_runtime.backends.cpu import TorchCpuBackend
from tutti_runtime.doctor.conformance import CHECKS, run_checks

OPERATIONS = sorted({check.operation for check in CHECKS})


def card(dtype):
    if not found_cards():
        pytest.skip("needs a card")
    return select_backend(ComputeSettings(dtype=dtype))


BACKENDS = {
    "plain": lambda: Backend("cpu", ComputeSettings()),
    "torch": lambda: TorchCpuBackend("cpu", ComputeSettings()),
    "torch-bfloat16": lambda: TorchCpuBackend("cpu", ComputeSettings(dtype="bfloat16")),
    "torch-float16": lambda: TorchCpuBackend("cpu", ComputeSettings(dtype="float16")),
    **{f"kernels-{build}": functools.partial(native, build) for build in BUILDS},
    "kernels-bfloat16": lambda: native(dtype="bfloat16"),
    "kernels-bfloat16-without-amx": lambda: native("without-amx", dtype="bfloat16"),
    "kernels-int8": lambda: native(quantization="int8"),
    "replaying": ReplayingBackend,
    "card": lambda: card("auto"),
    "card-float32": lambda: card("float32"),
}


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]()


def checks_of(*operations, long=True):
    return [check for check in CHECKS if check.operation in operations and (long or not check.long)]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_back_end_conforms(backend, operation):
    outcomes = run_checks(backend, checks_of(operation))
    assert [outcome for outcome in outcomes if outcome.status != "ok"] == []


def test_every_operation_is_checked():
    """An operation is a method that gives a tensor or a layer."""
    gives = {
        name: str(inspect.signature(method).return_annotation)
        for name, method in inspect.getmembers(Backend, inspect.isfunction)
    }
    operations = {name for name, kind in gives.items() if "Tensor" in kind and not name.startswith("_")}
    reached_through_others = {"place", "upload", "zeros", "attend_decode", "attend_prefill"}
    reached_through_others |= {"cast", "mixture", "packed_linear", "packed_experts", "mixed_grouped_linear"}
    reached_through_others |= {"attend_counted", "packed_encoder_linear"}
    # What is fused has its own tests: in test_cpu.py, test_qwen_talkers.py and test_network.py.
    assert operations - reached_through_others - {"fuse", "fuse_predictor", "fuse_cross_blocks"} == set(
        OPERATIONS
    ) - {"capture"}


def frozen_replay(self, step):
    """A graph that kept the plan that it was recorded with."""
    first = []

    def replay(inputs, *rest):
        first.append(rest)
        return step(inputs, *first[0])

    return replay


def mask_cut_at_2048(self, q, kv, table, total):
    return Backend.attend_prefill(self, q, kv, table, max(len(q), min(total, 2048)))


def multiplies_by_the_mask(self, q, kv, tables, lengths):
    """Stale NaN in the unused end of a block gets through."""
    stale = kv[:, tables].sum((0, 2, 3, 4, 5)) * 0
    return Backend.attend_decode(self, q, kv, tables, lengths) + stale[:, None]


BREAKAGES = [
    ("rms_norm", "rms_norm", lambda self, x, weight, eps: F.rms_norm(x, weight.shape, weight, 1e-6)),
    ("swiglu", "swiglu", lambda self, x: Backend.swiglu(self, x.roll(x.shape[1] // 2, 1))),
    ("swiglu", "swiglu", lambda self, x: Backend.swiglu(self, x).double()),
    ("rotate", "rotate", lambda self, q, k, cos, sin: Backend.rotate(self, q, k, cos, -sin)),
    ("linear", "linear", lambda self, weight, bias=None: Backend.linear(self, weight)),
    ("attend", "attend_decode", lambda self, *rest: Backend.attend_decode(self, *rest[:3], rest[3] - 1)),
    ("attend", "attend_decode", multiplies_by_the_mask),
    ("attend", "attend_prefill", mask_cut_at_2048),
    ("attend_all", "attend_all", lambda self, q, k, v, mask=None: Backend.attend_all(self, q, k, v)),
    ("counted_keys", "counted_keys", lambda self, k, v: lambda counts: self.attend_to(k, v)),
    ("repeat_ends", "repeat_ends", lambda self, x, before, after: F.pad(x, (0, 0, before, after))),
    ("capture", "capture", frozen_replay),
]


@pytest.mark.parametrize(("operation", "method", "broken"), BREAKAGES)
def test_a_broken_back_end_fails_even_at_the_widest_tolerance(operation, method, broken):
    backend = type("Broken", (Backend,), {method: broken})("cpu", ComputeSettings(dtype="bfloat16"))
    outcomes = run_checks(backend, checks_of(operation, long=broken is mask_cut_at_2048))
    assert any(outcome.status == "failed" and not outcome.crashed for outcome in outcomes)


def test_a_refusal_is_told_from_a_crash_and_neither_stops_the_rest():
    class Limited(Backend):
        def embedding(self, weight):
            raise SetupError("This chip has no tables.")

        def swiglu(self, gate_up):
            raise torch.OutOfMemoryError("out\nof memory")

    outcomes = run_checks(Limited("cpu", ComputeSettings()), checks_of("embedding", "swiglu", "rotate"))
    assert {
        (outcome.name.partition(":")[0], outcome.status, outcome.detail[:31]) for outcome in outcomes
    } == {
        ("embedding", "refused", "This chip has no tables."),
        ("swiglu", "failed", "OutOfMemoryError: out of memory"),
        ("rotate", "ok", ""),
    }
