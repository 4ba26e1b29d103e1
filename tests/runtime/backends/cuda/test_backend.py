"""What the CUDA back end chooses for each card and driver, on a mock of `torch.cuda`."""

import contextlib
import re
import sys
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.backends.cuda import CudaBackend
from tutti_runtime.doctor.machine import find_devices

pytest.importorskip("triton")


@pytest.fixture
def cuda(monkeypatch):
    """`torch.cuda` with two cards. Each call is checked against torch's own signature."""
    module = mock.create_autospec(torch.cuda)
    module.device_count.return_value = 2
    module.get_device_capability.side_effect = lambda index: [(9, 0), (7, 0)][index]
    module.get_arch_list.return_value = ["sm_70", "sm_80", "sm_90a"]
    module.get_device_name.return_value = "The card"
    module.mem_get_info.return_value = 1, 2
    module.stream.return_value = contextlib.nullcontext()
    for name in ("is_available", "device_count", "get_device_capability", "get_device_name", "get_arch_list"):
        monkeypatch.setattr(torch.cuda, name, getattr(module, name))
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    monkeypatch.setattr("tutti_runtime.backends.device._usable_device", torch.device)
    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):  # It restores them.
        yield module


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
    assert 3 * shapes <= backend.graphs.limit  # Greedy, drawn, and with a grammar.


def test_an_old_card_runs_plain_pytorch_and_says_so(cuda, caplog):
    backend = CudaBackend("cuda:1", ComputeSettings())
    assert (type(backend), backend.dtype, backend.graphs) == (CudaBackend, torch.float16, None)
    assert "Triton needs compute capability 7.5" in caplog.text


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


def test_only_repeated_shapes_get_cudnns_attention(cuda):
    backend = CudaBackend("cuda", ComputeSettings())
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    backend.expect_repeated_shapes()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_tf32_is_on_only_where_it_is_asked_for(cuda):
    backend, switches = CudaBackend("cuda", ComputeSettings(dtype="float32")), torch.backends
    with pytest.raises(ZeroDivisionError), backend.fast_float32():
        assert switches.cuda.matmul.allow_tf32 and not switches.cudnn.allow_tf32
        raise ZeroDivisionError
    assert not switches.cuda.matmul.allow_tf32
    assert (backend.precision, backend.fast_precision) == ("float32", "tf32")
    assert CudaBackend("cuda:1", ComputeSettings(dtype="float32")).fast_precision == "float32"


@pytest.mark.parametrize(
    ("capability", "gibibytes", "tokens"), [((9, 0), 79, 8192), ((9, 0), 40, 2048), ((8, 0), 79, 2048)]
)
def test_only_a_large_fast_card_takes_large_steps(cuda, capability, gibibytes, tokens):
    cuda.get_device_capability.side_effect = lambda index: capability
    cuda.mem_get_info.return_value = 0, gibibytes << 30
    assert CudaBackend("cuda", ComputeSettings()).step_tokens == tokens


def cuda_lines():
    return [text for name, text in find_devices()[1] if name == "cuda"]


@pytest.mark.parametrize(
    ("capability", "builds", "words"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", r"7\.0\) is too old for torch.*CUDA 12\.6"),
        ((12, 0), "sm_70 sm_90a", r"12\.0\) is too new for torch.*later CUDA"),
        ((8, 9), "sm_80 sm_86 sm_90", None),
        ((12, 1), "sm_80 sm_120", None),
        ((12, 0), "sm_90 compute_90", None),
    ],
)
def test_a_card_that_torch_has_no_kernels_for_is_refused(cuda, capability, builds, words):
    cuda.get_device_capability.side_effect = lambda index: capability
    cuda.get_arch_list.return_value = builds.split()
    with pytest.raises(SetupError, match=words) if words else contextlib.nullcontext():
        assert isinstance(select_backend(ComputeSettings()), CudaBackend)


@pytest.fixture
def driver(monkeypatch):
    """Sets what NVIDIA's library answers, on a machine where torch finds no card."""

    def install(status, version, build):
        def get_version(pointer):
            pointer._obj.value = version

        library = mock.Mock(["cuInit", "cuDriverGetVersion"], cuDriverGetVersion=get_version)
        library.cuInit.return_value = status
        monkeypatch.setattr("tutti_runtime.backends.cuda.driver.CDLL", {"libcuda.so.1": library}.get)
        monkeypatch.setattr(torch.version, "cuda", build)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return install


@pytest.mark.parametrize(
    ("status", "version", "build", "words"),
    [
        (
            0,
            12040,
            "13.0",
            r"too old: it supports CUDA 12\.4, .* CUDA 13\.0\. Update the driver to 580 .*12\.6",
        ),
        (0, 11080, "12.8", r"supports CUDA 11\.8, .* to 525 or later\."),
        (803, 13000, "13.0", r"does not start \(CUDA error 803\).*restart"),
    ],
)
def test_an_unusable_card_is_named_with_the_remedy(driver, status, version, build, words):
    driver(status, version, build)
    for device in ("auto", "cuda:1"):
        with pytest.raises(SetupError, match=f"{words}.* --device cpu") as caught:
            select_backend(ComputeSettings(device=device))
    assert caught.value.message.startswith(cuda_lines()[0])
    assert select_backend(ComputeSettings(device="cpu")).device.type == "cpu"


@pytest.mark.parametrize(("status", "version"), [(0, 13000), (0, 11080), (803, 13000)])
def test_a_cpu_build_beside_a_card_runs_on_the_cpu_and_warns(driver, caplog, status, version):
    driver(status, version, None)
    assert select_backend(ComputeSettings(device="cpu")).device.type == "cpu"
    assert "NVIDIA" not in caplog.text
    assert select_backend(ComputeSettings()).device.type == "cpu"
    (warning,) = (x.message for x in caplog.records if x.levelname == "WARNING" and "NVIDIA" in x.message)
    assert re.search(r"the CPU\..*built without CUDA.*make install DEVICE=cuda.*--device cpu", warning)
    assert cuda_lines()[0] in warning
    with pytest.raises(SetupError, match="built without CUDA"):
        select_backend(ComputeSettings(device="cuda"))


@pytest.mark.parametrize("build", ["13.0", None])
@pytest.mark.parametrize("status", [34, 100])
def test_a_driver_with_no_visible_card_leaves_auto_on_the_cpu(driver, caplog, status, build):
    driver(status, 12040, build)
    assert select_backend(ComputeSettings()).device.type == "cpu"
    assert cuda_lines()[0].startswith("none found") and "NVIDIA" not in caplog.text
