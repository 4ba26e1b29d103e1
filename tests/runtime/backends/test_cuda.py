"""The CUDA back end without a card: its kernels interpreted and compiled, and its calls against torch's."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.processes import clean_environment
from tutti.settings import ComputeSettings
from tutti_runtime.backends.cuda import CudaBackend

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]
KERNELS = {"rms_norm", "swiglu", "rotate", "write_kv", "attend", "merge", "grouped_product"}
# What one program may use on the cards that have least.
SHARED_BYTES = 99 << 10


def job(*arguments, **variables):
    command = [sys.executable, "-m", "tests.support.triton_kernels", *map(str, arguments)]
    done = subprocess.run(
        command, env=clean_environment(**variables), cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_conforms(*arguments):
    outcomes = job("conform", *arguments, TRITON_INTERPRET="1")
    assert [outcome for outcome in outcomes if outcome["status"] != "ok"] == []
    assert {"attend", "rotate", "grouped_linear", "swiglu"} <= {x["name"].split(":")[0] for x in outcomes}


def test_the_interpreted_kernels_conform():
    rows = [f"{name}: width 101" for name in ("rms_norm", "add_rms_norm", "swiglu")]
    others = ["grouped_linear: 64", "rotate: 5/1x10", "attend: 7/1x24", "capture: decode step, 4/2"]
    assert_conforms("float32", *rows, *others)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("dtype", ["float32", "float16"])  # The interpreter has no bfloat16 arithmetic.
def test_the_interpreted_kernels_pass_every_check(dtype):
    assert_conforms(dtype)


@pytest.mark.slow
def test_whole_thinkers_on_the_interpreted_kernels_give_plain_pytorchs_logits():
    errors = job("think", "qwen2_5_omni", "qwen3_omni_moe", TRITON_INTERPRET="1")
    assert max(errors.values()) < 2e-4


@pytest.mark.parametrize(
    ("capability", "dtype", "shapes"),
    [
        (90, "bfloat16", ["28x4x128"]),
        *(
            pytest.param(
                capability, dtype, ["32x4x128", "8x4x96", "9x3x64", "8x1x256"], marks=pytest.mark.slow
            )
            for capability in (80, 90)
            for dtype in ("bfloat16", "float16", "float32")
        ),
    ],
)
def test_the_kernels_compile_and_no_later_step_compiles_again(tmp_path, capability, dtype, shapes):
    compiled = job("compile_for", capability, dtype, *shapes, TRITON_CACHE_DIR=str(tmp_path))
    names = [name for name, _, _ in compiled]
    assert set(names) == KERNELS
    assert all(shared <= SHARED_BYTES and code for _, shared, code in compiled), compiled
    assert max(map(names.count, KERNELS)) <= 2 * len(shapes)


@pytest.fixture
def cuda(monkeypatch):
    """`torch.cuda` with two cards. Each call is checked against torch's own signature."""
    module = mock.create_autospec(torch.cuda)
    module.device_count.return_value = 2
    module.get_device_capability.side_effect = lambda index: [(9, 0), (7, 5)][index]
    module.mem_get_info.return_value = 1, 2
    module.stream.return_value = contextlib.nullcontext()
    for name in ("is_available", "device_count", "get_device_capability", "get_device_name"):
        monkeypatch.setattr(torch.cuda, name, getattr(module, name))
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    monkeypatch.setattr("tutti_runtime.backends.device._usable_device", torch.device)
    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    return module


def test_a_new_card_records_beside_other_threads(cuda):
    backend = CudaBackend("cuda", ComputeSettings())
    assert backend.summary().endswith("bfloat16, Triton kernels, graphs")
    assert not torch.backends.cudnn.allow_tf32
    captured = backend.capture(torch.neg)
    for _ in range(3):
        captured(torch.ones(2))
    begin = mock.call.capture_begin(cuda.graph_pool_handle(), capture_error_mode="thread_local")
    replay = mock.call.replay()
    assert cuda.CUDAGraph.return_value.method_calls == [begin, mock.call.capture_end(), replay, replay]
    cuda.stream.assert_called_once_with(cuda.Stream.return_value)
    cuda.synchronize.assert_not_called()


def test_a_whole_engine_needs_fewer_graphs_than_the_limit(cuda):
    backend = CudaBackend("cuda", ComputeSettings())
    batches, widths = range(1, 65), range(1, 131072 // backend.block_size + 1)
    assert all(backend.bucket(n) >= n for n in batches) and all(backend.table_width(n) >= n for n in widths)
    shapes = len(set(map(backend.bucket, batches))) * len(set(map(backend.table_width, widths)))
    assert shapes <= backend.graphs.limit / 2


def test_an_old_card_runs_plain_pytorch_and_says_so(cuda, caplog):
    backend = CudaBackend("cuda:1", ComputeSettings())
    assert (type(backend), backend.dtype, backend.graphs) == (CudaBackend, torch.float16, None)
    assert "Triton needs compute capability 8.0" in caplog.text


def test_the_drivers_are_named_as_far_as_they_are_there(tmp_path, monkeypatch):
    version = tmp_path / "version"
    monkeypatch.setattr("tutti_runtime.backends.cuda._DRIVER_VERSION", version)
    assert "driver" not in CudaBackend.drivers()
    version.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5\nGCC 12.3.0\n")
    assert CudaBackend.drivers()["driver"] == "550.54.15"


def test_triton_is_optional(cuda, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    assert type(CudaBackend("cuda", ComputeSettings())) is CudaBackend
    assert "install triton" in caplog.text
