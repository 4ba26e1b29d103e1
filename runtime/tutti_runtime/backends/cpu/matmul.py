"""Linear layers and convolutions on our own kernels, on weights that packing.py has prepared."""

import copy
import ctypes
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.cpu.packing import on_huge_pages, pack_floats, pack_int16
from tutti_runtime.backends.cpu.structs import Format, Layer, layer_of
from tutti_runtime.backends.packed_ops import PackedWeight


class Matmul:
    def __init__(self, kernels: ctypes.CDLL, layer: Layer, owners: object) -> None:
        """`owners` keep alive what the layer points at."""
        self.layer, self.address, self._owners = layer, ctypes.addressof(layer), owners
        self._inputs, self._outputs = layer.inputs, layer.outputs
        self._multiply = kernels.multiply

    @classmethod
    def of(cls, kernels: ctypes.CDLL, weight: PackedWeight, bias: Tensor | None) -> Self:
        return cls(kernels, *_with_bias(kernels, weight, bias))

    @classmethod
    def joined(cls, kernels: ctypes.CDLL, products: Sequence[Self]) -> Self:
        parts = (Layer * len(products))(*(product.layer for product in products))
        if any(part.inputs != parts[0].inputs or part.format == Format.JOINED for part in parts):
            raise ValueError("Only plain layers on the same input can be joined.")
        layer = Layer(format=Format.JOINED, inputs=parts[0].inputs, outputs=sum(x.outputs for x in parts))
        layer.parts, layer.part_count = ctypes.addressof(parts), len(parts)
        return cls(kernels, layer, (parts, tuple(products)))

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
    def __init__(
        self,
        kernels: ctypes.CDLL,
        precision: str,
        weight: Tensor,
        bias: Tensor | None,
        dilation: int = 1,
        padding: int = 0,
    ) -> None:
        """`weight` is [outputs, taps, inputs]. `precision` is float32, bfloat16 or int16."""
        if precision == "int16":
            packed = pack_int16(kernels, weight)
        else:
            packed = pack_floats(kernels, weight, in_bfloat16=precision == "bfloat16")
        super().__init__(kernels, *_with_bias(kernels, on_huge_pages(packed), bias))
        self._multiply = kernels.convolve_int16 if precision == "int16" else kernels.multiply
        self.layer.dilation, self.layer.padding = dilation, padding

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
        other.layer = Layer.from_buffer_copy(self.layer)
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
    def __init__(self, kernels: ctypes.CDLL, weights: Sequence[PackedWeight]) -> None:
        self._count, self._owners = len(weights), tuple(weights)
        self.layers = (Layer * self._count)(*map(layer_of, weights))
        shapes = {(layer.outputs, layer.inputs) for layer in self.layers}
        if len(shapes) != 1:
            raise ValueError(f"Experts must have one shape, not {sorted(shapes)}.")
        self._outputs, self._inputs = shapes.pop()
        self._multiply = kernels.multiply_groups

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        x = contiguous(x)
        if x.shape[1] != self._inputs or ends.dtype is not torch.int32 or ends.shape != (self._count,):
            raise ValueError(f"{self._count} experts of {self._inputs} inputs were given {list(x.shape)}.")
        out = torch.empty(x.shape[0], self._outputs)
        self._multiply(self.layers, x.data_ptr(), out.data_ptr(), ends.data_ptr(), self._count)
        return out


class _Mixture(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("gate_up", "down")),
        *((name, ctypes.c_long) for name in ("count", "per_token", "normalized")),
    )


class Mixture:
    """Takes x [rows, hidden] and the router's logits [rows, experts]."""

    def __init__(
        self, kernels: ctypes.CDLL, up: GroupedMatmul, down: GroupedMatmul, per_token: int, normalized: bool
    ) -> None:
        self._count, self._hidden, ffn = len(down.layers), down.layers[0].outputs, down.layers[0].inputs
        found = len(up.layers), up.layers[0].inputs, up.layers[0].outputs
        if found != (self._count, self._hidden, 2 * ffn) or not 0 < per_token <= self._count:
            raise ValueError(f"{per_token} experts for each token cannot be taken from {list(found)}.")
        layers = map(ctypes.addressof, (up.layers, down.layers))
        self._mixture, self._owners = _Mixture(*layers, self._count, per_token, normalized), (up, down)
        self.address, self._mix = ctypes.addressof(self._mixture), kernels.mix_experts

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        x, logits, rows = contiguous(x), contiguous(logits), x.shape[0]
        if x.shape != (rows, self._hidden) or logits.shape != (rows, self._count):
            raise ValueError(f"{self._count} experts were given {list(x.shape)} and {list(logits.shape)}.")
        out = torch.empty_like(x)
        self._mix(self.address, x.data_ptr(), logits.data_ptr(), out.data_ptr(), rows)
        return out


def contiguous(x: Tensor) -> Tensor:
    if x.dtype is not torch.float32:
        raise TypeError(f"The CPU kernels take float32, not {x.dtype}.")
    return x.contiguous()


def addresses(tensors: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors))


def _with_bias(kernels: ctypes.CDLL, weight: PackedWeight, bias: Tensor | None) -> tuple[Layer, object]:
    layer = layer_of(weight)
    if bias is not None:
        bias = F.pad(bias.float(), (0, -len(weight) % kernels.panel_width())).contiguous()
        layer.bias = bias.data_ptr()
    return layer, (weight, bias)


def as_rows(x: Tensor) -> Tensor:
    """[B, heads, rows, D] to [B * rows, heads, D], without a copy if it is a view of such."""
    rows = x.transpose(1, 2).flatten(0, 1)
    return rows if rows.stride()[1:] == (x.shape[3], 1) else rows.contiguous()


def strided(x: Tensor) -> tuple[int, int]:
    """The address of [rows, heads, size], and its row stride. Each row must be contiguous."""
    row, head, element = x.stride()
    if x.dtype is not torch.float32 or element != 1 or (head != x.shape[2] and x.shape[1] > 1):
        raise TypeError("The CPU kernels take float32 rows whose heads lie side by side.")
    return x.data_ptr(), row
