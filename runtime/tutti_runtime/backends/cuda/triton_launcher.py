"""What every user of our Triton kernels needs."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tutti_runtime.backends.base import Backend

# The shortest side that Triton's matrix product accepts.
MIN_TILE = 16


class TritonLauncher(Backend):
    """Triton is optional, so the kernels are imported at first use."""

    capability: tuple[int, int]

    @functools.cached_property
    def _kernels(self) -> Any:
        import tutti_runtime.backends.cuda.triton_kernels as kernels

        return kernels

    @functools.cached_property
    def _product_kernels(self) -> Any:
        import tutti_runtime.backends.cuda.product_kernels as kernels

        return kernels

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)

    def precompile(self, work: Callable[[], object]) -> None:
        """Runs `work` while the model loads, so that no request waits for the kernels that it launches."""
        with torch.cuda.device_of(self.zeros(0)):
            work()


def padded(size: int) -> int:
    return max(MIN_TILE, 1 << (size - 1).bit_length())


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)
