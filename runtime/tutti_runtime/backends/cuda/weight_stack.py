"""Weights on the card, in the layouts that our Triton kernels and torch's 4-bit kernel read."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight, QuantizedWeight, Weight

# torch's 4-bit kernel stores tiles of 8 outputs by this many inputs.
TILE_INPUTS = 128
_TILE_OUTPUTS = 8
_TILE_GROUPS = 32, 64, 128, 256


@dataclass(frozen=True)
class WeightStack:
    """One or more weights with the same `stack_key`."""

    # "plain", "fp8", "bytes" (5 to 8 bits), "nibbles" (4 bits) or "tiles" (4 bits, in torch's layout).
    format: str
    outputs: int
    inputs: int
    values: Tensor
    # [weights, groups, outputs, 1 or 2]: a scale, and an offset if it has them.
    scales: Tensor | None = None
    group: int = 1
    # The value of an integer whose level is 0.
    zero: int = 0
    # int32 [weights, inputs], as `QuantizedWeight.order`.
    orders: Tensor | None = None

    @classmethod
    def of_plain(cls, weights: Tensor, backend: Backend) -> Self:
        """`weights` is [weights, outputs, inputs]."""
        return cls("plain", weights.shape[1], weights.shape[2], backend.place(weights).contiguous())

    @classmethod
    def of(cls, weights: Sequence[Weight], backend: Backend) -> Self:
        quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
        if not quantized:
            return cls.of_plain(torch.stack([x for x in weights if isinstance(x, Tensor)]), backend)
        first, format, zero = quantized[0], "fp8", 0
        if isinstance(first, IntegerWeight):
            format, zero = "nibbles" if first.bits == 4 else "bytes", 1 << first.bits - 1
        values = backend.upload(torch.stack([weight.values for weight in quantized]))
        scales = backend.upload(torch.stack([_scales(weight, weight.offsets) for weight in quantized]))
        return cls(format, *first.shape, values, scales, first.group, zero, _orders(quantized, backend))

    @classmethod
    def in_tiles(cls, weight: IntegerWeight, backend: Backend) -> Self:
        """For a weight that `fits_tiles`. Its scales and offsets are rounded to bfloat16."""
        pairs = backend.upload(weight.values).contiguous()
        # torch has the even input in a byte's high half, and counts a tile's inputs in sixteens.
        values = torch.ops.aten._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, TILE_INPUTS // 16)
        offsets = torch.zeros_like(weight.scales) if weight.offsets is None else weight.offsets
        scales = backend.upload(_scales(weight, offsets)[None], torch.bfloat16)
        return cls("tiles", *weight.shape, values, scales, weight.group, 8, _orders([weight], backend))

    def constants(self, step: int) -> dict[str, Any]:
        """What a kernel needs to know, to read `step` inputs at a time."""
        span = step if self.group >= self.inputs or self.scales is None else math.gcd(self.group, step)
        sizes = {"INPUTS": self.inputs, "OUTPUTS": self.outputs, "GROUP": self.group, "STEP": step}
        pair = 0 if self.scales is None else self.scales.shape[-1]
        return {"FORMAT": self.format, "ZERO": self.zero, "SPAN": span, "PAIR": pair, **sizes}


def stack_key(weight: Weight) -> Hashable:
    if isinstance(weight, Tensor):
        return weight.shape
    bits = weight.bits if isinstance(weight, IntegerWeight) else None
    return weight.shape, bits, weight.group, weight.offsets is None, weight.order is None


def fits_tiles(weight: IntegerWeight) -> bool:
    if weight.bits != 4 or weight.group not in _TILE_GROUPS:
        return False
    return len(weight) % _TILE_OUTPUTS == 0 and weight.inputs % max(TILE_INPUTS, weight.group) == 0


def _scales(weight: QuantizedWeight, offsets: Tensor | None) -> Tensor:
    parts = [weight.scales] if offsets is None else [weight.scales, offsets]
    return torch.stack([part.T for part in parts], dim=-1).contiguous()


def _orders(weights: Sequence[QuantizedWeight], backend: Backend) -> Tensor | None:
    orders = [weight.order for weight in weights if weight.order is not None]
    return backend.upload(torch.stack(orders), torch.int32) if orders else None
