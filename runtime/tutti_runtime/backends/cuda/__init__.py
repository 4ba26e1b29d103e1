"""NVIDIA's cards: our Triton kernels and graph replay where they can run, else plain PyTorch."""

import contextlib
import logging
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from tutti.settings import ComputeSettings
from tutti_runtime.backends.accelerator import Accelerator
from tutti_runtime.backends.cuda.graphs import CudaGraphs
from tutti_runtime.backends.cuda.triton_ops import TritonBackend
from tutti_runtime.backends.graphs import Graphs

logger = logging.getLogger(__name__)

# The first compute capability with bfloat16, and the oldest that Triton supports.
_AMPERE = 8
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")


class CudaBackend(Accelerator):
    device_type = "cuda"
    is_asynchronous = True
    requirements = "NVIDIA's driver and a CUDA build of torch (make install DEVICE=cuda)"

    def __new__(cls, device: str, settings: ComputeSettings, core_share: float = 1.0) -> "CudaBackend":
        if cls is not CudaBackend:
            return super().__new__(cls)
        if reason := _why_no_triton(cls.card_index(device)):
            logger.warning("%s runs plain PyTorch with no graphs, several times slower: %s", device, reason)
            return super().__new__(cls)
        return super().__new__(TunedCudaBackend)

    def __init__(self, device: str, settings: ComputeSettings, core_share: float = 1.0) -> None:
        super().__init__(device, settings, core_share)
        # By default, float32 convolutions keep only 10 bits of each factor.
        torch.backends.cudnn.allow_tf32 = False
        # cuDNN plans attention anew for each shape, and every token that Whisper decodes is a new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def expect_repeated_shapes(self) -> None:
        torch.backends.cuda.enable_cudnn_sdp(True)

    @property
    def fast_precision(self) -> str:
        has_tf32 = _major_capability(self.device.index) >= _AMPERE
        return "tf32" if has_tf32 and self.dtype == torch.float32 else self.precision

    @contextlib.contextmanager
    def fast_float32(self) -> Iterator[None]:
        switches = torch.backends.cuda.matmul, torch.backends.cudnn
        for switch in switches:
            switch.allow_tf32 = True
        try:
            yield
        finally:
            for switch in switches:
                switch.allow_tf32 = False

    @classmethod
    def device_count(cls) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    @classmethod
    def drivers(cls) -> dict[str, str]:
        driver = re.search(r"\d+(\.\d+)+", _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else "")
        found = {"driver": driver and driver[0], "CUDA": torch.version.cuda}
        return {name: version for name, version in found.items() if version}

    def auto_dtype(self) -> torch.dtype:
        return torch.bfloat16 if _major_capability(self.device.index) >= _AMPERE else torch.float16

    def summary(self) -> str:
        return f"{self.device} ({torch.cuda.get_device_name(self.device)}), {self.dtype_name}"


class TunedCudaBackend(TritonBackend, CudaBackend):
    """With our Triton kernels. None of them reads a value on the host, so steps can be captured."""

    def new_graphs(self) -> Graphs:
        return CudaGraphs(self.module, self.device)

    def summary(self) -> str:
        return f"{super().summary()}, Triton kernels, {'graphs' if self.graphs else 'eager'}"

    def adapt(self, module: nn.Module) -> None:
        from tutti_runtime.backends.hf_encoders import adapt_encoder  # transformers is slow to import.

        if self.dtype != torch.float32:  # FlashAttention has only 16 bits.
            adapt_encoder(module, self, self.device_type, _attend_windows)


def _attend_windows(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    bounds, size = bounds.int(), q.shape[-1]
    if padding := -size % 8:  # It takes no other size of head, and scales by the size that it is given.
        q = q * ((size + padding) / size) ** 0.5
        q, k, v = (nn.functional.pad(x, (0, padding)) for x in (q, k, v))
    return cast(Tensor, varlen_attn(q, k, v, bounds, bounds, longest, longest))[..., :size]


def _major_capability(index: int) -> int:
    return torch.cuda.get_device_capability(index)[0]


def _why_no_triton(index: int) -> str | None:
    if _major_capability(index) < _AMPERE:
        return f"Triton needs compute capability {_AMPERE}.0"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # Builds Triton's own C module.
    except (ImportError, RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        return f"install triton, a C compiler and Python's headers ({error})"
    return None
