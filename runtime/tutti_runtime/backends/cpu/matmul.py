"""Linear layers and convolutions on our own kernels, with their weights packed once for matmul.h."""

import copy
import ctypes
import enum
import threading
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.cpu.torch_backend import shrink_exactly

_Format = enum.IntEnum("_Format", "FLOAT32 BFLOAT16 FLOAT16 BFLOAT16_PAIRS INT8", start=0)
_FLOAT_FORMATS = {
    torch.float32: _Format.FLOAT32,
    torch.bfloat16: _Format.BFLOAT16,
    torch.float16: _Format.FLOAT16,
}
# Inputs are rounded in groups of this many.
_GROUP = 32
# Weights are rounded this many outputs at a time, so that a vocabulary is never in float32 all at once.
_ROUNDED_AT_ONCE = 1024
_ARENA_BYTES = 64 << 20


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "scale")),
        *((name, ctypes.c_long) for name in ("format", "inputs", "outputs", "taps", "dilation", "padding")),
        ("slope", ctypes.c_double),
        ("gelu", ctypes.c_long),
    )


class _HugePages:
    """Stores weights one after another in large arenas. On small pages they are read more slowly."""

    def __init__(self) -> None:
        self._lock, self._free = threading.Lock(), torch.empty(0, dtype=torch.uint8)

    def copy_of(self, weight: Tensor) -> Tensor:
        size = weight.nbytes + -weight.nbytes % 64
        with self._lock:
            if size > len(self._free):
                # numpy asks the system for huge pages. Those that are never written cost nothing.
                piece = np.empty(max(size, _ARENA_BYTES) + 64, np.uint8)
                self._free = torch.from_numpy(piece[-piece.ctypes.data % 64 :])
            own, self._free = self._free[: weight.nbytes], self._free[size:]
        return own.view(weight.dtype).view(weight.shape).copy_(weight)


_huge_pages = _HugePages()


class Matmul:
    """A weight [outputs, taps, inputs]. `precision` is float32, bfloat16 or int8."""

    def __init__(
        self,
        kernels: ctypes.CDLL,
        precision: str,
        weight: Tensor,
        bias: Tensor | None,
        dilation: int = 1,
        padding: int = 0,
    ) -> None:
        self._outputs, taps, self._inputs = weight.shape
        padded_outputs = -self._outputs % kernels.panel_width()
        bias = F.pad(torch.zeros(self._outputs) if bias is None else bias.float(), (0, padded_outputs))
        form, packed, scale = _packed(kernels, precision, F.pad(weight, (0, 0, 0, 0, 0, padded_outputs)))
        self._parts = _huge_pages.copy_of(packed), bias, scale
        pointers = [None if part is None else part.data_ptr() for part in self._parts]
        self.layer = _Layer(*pointers, form, self._inputs, self._outputs, taps, dilation, padding, 1.0)
        self.address = ctypes.addressof(self.layer)
        self._multiply = kernels.multiply

    def __call__(self, x: Tensor, *addends: Tensor) -> Tensor:
        """[..., inputs] to [..., outputs]."""
        x = self._checked(x)
        out, rows = torch.empty(*x.shape[:-1], self._outputs), x.numel() // self._inputs
        added = [contiguous(addend.expand_as(out)) for addend in addends]
        pointers = addresses(added) if added else None
        self._multiply(self.address, x.data_ptr(), out.data_ptr(), 1, rows, pointers, len(added))
        return out

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self._inputs:
            raise ValueError(f"A layer of {self._inputs} inputs was given {x.shape[-1]}.")
        return contiguous(x)


class Convolution(Matmul):
    def __call__(self, x: Tensor, *addends: Tensor) -> Tensor:
        """Over [B, channels, time]. The result has its channels last in memory, as x should."""
        x, layer = self._checked(x.mT), self.layer
        items, rows, _ = x.shape
        out = torch.empty(items, rows + 2 * layer.padding - (layer.taps - 1) * layer.dilation, self._outputs)
        shape = items, self._outputs, out.shape[1]
        if any(addend.shape != shape for addend in addends):  # The kernel does not broadcast.
            return sum(addends, self(x.mT))
        added = [contiguous(addend.mT) for addend in addends]
        self._multiply(self.address, x.data_ptr(), out.data_ptr(), items, rows, addresses(added), len(added))
        return out.mT

    def after_leaky_relu(self, slope: float) -> Self:
        other = copy.copy(self)
        other.layer = _Layer.from_buffer_copy(self.layer)
        other.layer.slope, other.address = slope, ctypes.addressof(other.layer)
        return other


class TransposedConvolution(Convolution):
    """A transposed convolution equals a plain one with `stride` times as many output channels."""

    def __init__(
        self,
        kernels: ctypes.CDLL,
        precision: str,
        weight: Tensor,
        bias: Tensor | None,
        stride: int,
        padding: int,
    ) -> None:
        inputs, self._channels, size = weight.shape
        taps = -(-size // stride)
        phases = F.pad(weight, (0, taps * stride - size)).view(inputs, self._channels, taps, stride).flip(2)
        bias = None if bias is None else bias.repeat(stride)
        super().__init__(kernels, precision, phases.permute(3, 1, 2, 0).flatten(0, 1), bias, padding=taps - 1)
        self._cut = slice(padding, size - taps * stride - padding or None)

    def __call__(self, x: Tensor, *addends: Tensor) -> Tensor:
        rows = super().__call__(x).mT.reshape(len(x), -1, self._channels)
        return sum(addends, rows[:, self._cut].mT)


class GroupedMatmul:
    def __init__(self, kernels: ctypes.CDLL, precision: str, weights: Tensor) -> None:
        self._count, self._outputs, self._inputs = weights.shape
        self._matmuls = [Matmul(kernels, precision, weight[:, None], None) for weight in weights]
        self._layers = (_Layer * self._count)(*(product.layer for product in self._matmuls))
        self._multiply = kernels.multiply_groups

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        x = contiguous(x)
        if x.shape[1] != self._inputs or ends.dtype is not torch.int32 or ends.shape != (self._count,):
            raise ValueError(f"{self._count} experts of {self._inputs} inputs were given {list(x.shape)}.")
        out = torch.empty(x.shape[0], self._outputs)
        self._multiply(self._layers, x.data_ptr(), out.data_ptr(), ends.data_ptr(), self._count)
        return out


def contiguous(x: Tensor) -> Tensor:
    if x.dtype is not torch.float32:
        raise TypeError(f"The CPU kernels take float32, not {x.dtype}.")
    return x.contiguous()


def addresses(tensors: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors))


def _packed(kernels: ctypes.CDLL, precision: str, weight: Tensor) -> tuple[int, Tensor, Tensor | None]:
    """The format, the weights in the order in which they are read, and for int8 each output's scale."""
    width = kernels.panel_width()
    if precision == "int8":
        values, scales = zip(*map(_rounded_to_int8, weight.split(_ROUNDED_AT_ONCE)), strict=True)
        fours = _in_steps(torch.cat(values), width, 4).view(torch.uint8)
        return _Format.INT8, fours.add_(kernels.int8_offset()), torch.cat(scales)
    if precision == "bfloat16":
        weight = weight.bfloat16()
        if kernels.multiplies_bfloat16():
            return _Format.BFLOAT16_PAIRS, _in_steps(weight, width, 2), None
    weight = shrink_exactly(weight) if kernels.reads_float16() else shrink_exactly(weight, (torch.bfloat16,))
    halves = weight.reshape(-1, 2, width // 2, weight[0].numel())
    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    return _FLOAT_FORMATS[weight.dtype], halves.permute(order), None


def _rounded_to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    scale = weight.abs().amax(dim=(1, 2)).float().clamp(min=1e-30) / 127
    return (weight / scale[:, None, None]).round_().to(torch.int8), scale


def _in_steps(weight: Tensor, width: int, step: int) -> Tensor:
    """[panels, steps, width, step]: one instruction multiplies a step's inputs."""
    whole_groups = F.pad(weight, (0, -weight.shape[2] % _GROUP))
    return whole_groups.reshape(len(weight) // width, width, -1, step).transpose(1, 2)
