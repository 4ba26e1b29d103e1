"""The two kinds of quantized weight that back ends multiply: grouped integers, and scaled FP8.

Both are [outputs, inputs], on the host. A group is a run of one output's inputs that share a scale. The last
group may be short, and a weight with one scale for each output has one group.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class InputRounding:
    """A W8A8 checkpoint expects inputs of its weights' kind: round(x / scale + offset).

    A back end may be more exact.
    """

    # None if each token gets its own scale as it runs.
    scale: float | None = None
    offset: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedWeight:
    """W[o, i] = level(values[o, i]) * scales[o, i // group] + offsets[o, i // group]."""

    values: Tensor
    inputs: int
    group: int
    # [outputs, groups], in any floating-point dtype. A symmetric weight has no offsets.
    scales: Tensor
    offsets: Tensor | None = None
    # int64 [inputs], for GPTQ's activation order: stored column i multiplies x[..., order[i]].
    order: Tensor | None = None
    input_rounding: InputRounding | None = None

    def levels(self) -> Tensor:
        """[outputs, inputs] in stored order, before scaling."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.by_output().values())

    def by_output(self) -> dict[str, Tensor]:
        """The fields that have a row for each output."""
        found = {"values": self.values, "scales": self.scales, "offsets": self.offsets}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def __getitem__(self, outputs: slice | Tensor) -> Self:
        return self._with({name: tensor[outputs] for name, tensor in self.by_output().items()})

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        tensors = self.by_output() | ({} if self.order is None else {"order": self.order})
        return self._with({name: move(tensor) for name, tensor in tensors.items()})

    def dequantized(self) -> Tensor:
        """The plain weight, in float32."""
        padding = -self.inputs % self.group
        groups = F.pad(self.levels().float(), (0, padding)).view(len(self), -1, self.group)
        groups *= self.scales[..., None]
        if self.offsets is not None:
            groups += self.offsets[..., None]
        weight = groups.flatten(1)[:, : self.inputs]
        return weight if self.order is None else torch.empty_like(weight).index_copy_(1, self.order, weight)

    def _with(self, tensors: dict[str, Tensor]) -> Self:
        return dataclasses.replace(self, **tensors)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerWeight(QuantizedWeight):
    """`values` are uint8, and a level is its value less 2 ** (bits - 1).

    With 4 bits, byte j holds input 2j in its low half and input 2j + 1 in its high half. With 5 to 8, each
    value has a byte.
    """

    bits: int

    def levels(self) -> Tensor:
        values = self.values
        if self.bits == 4:
            values = torch.stack((values & 15, values >> 4), dim=-1).flatten(1)[:, : self.inputs]
        return (values - (1 << self.bits - 1)).view(torch.int8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp8Weight(QuantizedWeight):
    """`values` are the bytes (uint8) of float8_e4m3fn. A block's scale is repeated for each output."""

    def levels(self) -> Tensor:
        return self.values.view(torch.float8_e4m3fn)


Weight = Tensor | QuantizedWeight


def in_nibbles(values: Tensor) -> Tensor:
    """uint8 [outputs, inputs] below 16, as `IntegerWeight` stores them."""
    pairs = F.pad(values, (0, values.shape[1] % 2), value=8)
    return pairs[:, 0::2] | pairs[:, 1::2] << 4


def concatenated(weights: Sequence[Weight]) -> list[Weight]:
    """The weights' outputs in order, in as few weights as their layouts allow."""
    return [_joined(list(run)) for _, run in itertools.groupby(weights, layout_of)]


def layout_of(weight: Weight) -> object:
    """Equal for weights that one matrix product can serve."""
    if isinstance(weight, Tensor):
        return None
    order = None if weight.order is None else weight.order.numpy().tobytes()
    bits = weight.bits if isinstance(weight, IntegerWeight) else None
    return bits, weight.group, weight.offsets is None, order, weight.input_rounding


def _joined(run: list[Weight]) -> Weight:
    first = run[0]
    if len(run) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([weight for weight in run if isinstance(weight, Tensor)])
    parts = [weight.by_output() for weight in run if isinstance(weight, QuantizedWeight)]
    return first._with({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
