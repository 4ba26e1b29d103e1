"""The CPU back end on torch's own operators. It is the fallback when our kernels cannot be compiled."""

import ctypes
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import Backend, Chooser, Op
from tutti_runtime.backends.cpu.sampling import choose


class TorchCpuBackend(Backend):
    step_tokens = 256
    # A CPU is already busy with one window, so a batch would only add padding and delay.
    vocoder_batch = 1

    def summary(self) -> str:
        return f"{super().summary()}, {'fbgemm' if self._may_use_fbgemm() else 'plain PyTorch'}"

    def release_spare_memory(self) -> None:
        # glibc keeps the memory of the weights' unpacked copies until it is asked to free it.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def zeros(self, *shape: int) -> Tensor:
        # numpy's zeros take no memory until they are written, so the cache costs only what is used.
        data = np.zeros((*shape, self.dtype.itemsize), np.uint8)
        return torch.from_numpy(data).view(self.dtype).view(shape) if data.size else super().zeros(*shape)

    def embedding(self, weight: Tensor) -> Op:
        table = embedding_table(weight)
        return lambda ids: F.embedding(ids, table).to(self.dtype)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Op:
        if not (self._may_use_fbgemm() and _fits_float16(weight)):
            return super().linear(weight, bias)
        with warnings.catch_warnings(action="ignore"):  # torch has deprecated its quantized operators.
            packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), self._place_optional(bias))
        multiply = torch.ops.quantized.linear_dynamic_fp16
        return lambda x: multiply(x.reshape(-1, x.shape[-1]), packed).view(*x.shape[:-1], -1)

    def chooser(self) -> Chooser | None:
        return choose

    def _may_use_fbgemm(self) -> bool:
        """It stores weights in float16, which rounds the smallest ones, so an explicit dtype disables it."""
        return (
            self.settings.dtype == "auto"
            and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
            and "fbgemm" in torch.backends.quantized.supported_engines
            and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
        )


def embedding_table(weight: Tensor) -> Tensor:
    # A table in 16 bits may be mapped from the weight cache, and a check would read all of it.
    return weight if weight.itemsize == 2 else shrink_exactly(weight)


def shrink_exactly(
    weight: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
) -> Tensor:
    """The weight in the first of `dtypes` that holds every value exactly, or else in float32."""
    for dtype in dtypes:
        if weight.dtype == dtype or torch.equal(weight.to(dtype).to(weight.dtype), weight):
            return weight.to(dtype)
    return weight.float()


def _fits_float16(weight: Tensor) -> bool:
    return shrink_exactly(weight).itemsize == 2 and weight.abs().max().item() < torch.finfo(torch.float16).max
