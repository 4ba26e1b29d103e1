"""NVIDIA's cards: our Triton kernels and graph replay where they can run, else plain PyTorch."""

import contextlib
import logging
import re
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from tutti.memory.card import Card
from tutti.settings import ComputeSettings
from tutti_runtime.backends.accelerator import Accelerator
from tutti_runtime.backends.cuda.driver import card_fault, driver_fault
from tutti_runtime.backends.cuda.graphs import CudaGraphs
from tutti_runtime.backends.cuda.packed_attention import AMPERE, PackedAttention
from tutti_runtime.backends.cuda.triton_ops import TritonBackend
from tutti_runtime.backends.graphs import Graphs

logger = logging.getLogger(__name__)

# The oldest compute capability that our Triton kernels are compiled for in the tests.
_TURING = 7, 5
_HOPPER = 9, 0
# A step reads every expert, so large steps pay. Only on a fast card do they not hold up live speech.
_LARGE_STEP_TOKENS, _LARGE_CARD_BYTES = 8192, 70 << 30
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")


class CudaBackend(PackedAttention, Accelerator):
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
        self.capability = torch.cuda.get_device_capability(self.card_index(device))
        super().__init__(device, settings, core_share)
        if self.capability >= _HOPPER and self._total_bytes >= _LARGE_CARD_BYTES:
            self.step_tokens = _LARGE_STEP_TOKENS
        # By default, float32 convolutions keep only 10 bits of each factor.
        torch.backends.cudnn.allow_tf32 = False
        # cuDNN plans attention anew for each shape, and every token that Whisper decodes is a new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def expect_repeated_shapes(self) -> None:
        torch.backends.cuda.enable_cudnn_sdp(True)

    @property
    def fast_precision(self) -> str:
        return "tf32" if self.capability >= AMPERE and self.dtype == torch.float32 else self.precision

    @contextlib.contextmanager
    def fast_float32(self) -> Iterator[None]:
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            yield
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    @classmethod
    def imagined_card(cls, total_bytes: int) -> Card:
        """A large card is taken to be Hopper or later. An A100's smaller steps need less."""
        card = super().imagined_card(total_bytes)
        return replace(card, step_tokens=_LARGE_STEP_TOKENS) if total_bytes >= _LARGE_CARD_BYTES else card

    @classmethod
    def device_count(cls) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    @classmethod
    def fault(cls, index: int = 0) -> str | None:
        return card_fault(index) if cls.device_count() else driver_fault()

    @classmethod
    def is_built(cls) -> bool:
        return torch.version.cuda is not None

    @classmethod
    def drivers(cls) -> dict[str, str]:
        driver = re.search(r"\d+(\.\d+)+", _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else "")
        found = {"driver": driver and driver[0], "CUDA": torch.version.cuda}
        return {name: version for name, version in found.items() if version}

    def auto_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.capability >= AMPERE else torch.float16

    def summary(self) -> str:
        return f"{self.device} ({torch.cuda.get_device_name(self.device)}), {self.dtype_name}"


class TunedCudaBackend(TritonBackend, CudaBackend):
    """With our Triton kernels. None of them reads a value on the host, so steps can be captured."""

    def new_graphs(self) -> Graphs:
        return CudaGraphs(self.module, self.device)

    def summary(self) -> str:
        return f"{super().summary()}, Triton kernels, {'graphs' if self.graphs else 'eager'}"


def _why_no_triton(index: int) -> str | None:
    if torch.cuda.get_device_capability(index) < _TURING:
        return "Triton needs compute capability 7.5"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # Builds Triton's own C module.
    except (ImportError, RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        return f"install triton, a C compiler and Python's headers ({error})"
    return None
