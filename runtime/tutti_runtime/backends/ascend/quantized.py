"""Quantized products on torch-npu's operators. A weight that no operator takes is widened as it loads."""

import functools
import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tutti.quantization import Quantization, Scheme
from tutti.settings import ComputeSettings
from tutti_runtime.backends.ascend.base import TILE, AscendBackend, ExpertsProduct
from tutti_runtime.backends.base import GroupedOp, Op
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight, QuantizedWeight, Weight

logger = logging.getLogger(__name__)

# A product has at most 65,535 outputs, so a vocabulary takes several.
_OUTPUTS_AT_ONCE = 65_280
_WIDENED_ROWS = 4096
# The size of a group must be a multiple of this.
GROUP_STEP = 32


class QuantizedAscendBackend(AscendBackend):
    # Whether it multiplies weights that have a scale for each group of inputs, and weights of 4 bits.
    has_grouped_weights: bool
    # Completes "Choose ...".
    editions: str
    # The same for vllm-ascend, which has operators of its own, and the ModelSlim schemes that it runs here.
    vllm_editions: str
    vllm_modelslim_schemes: tuple[str, ...]

    @classmethod
    def quantization_refusal(cls, quantization: Quantization, settings: ComputeSettings) -> str | None:
        reason = cls._native_refusal(quantization)
        if settings.engine != "vllm":
            return reason
        if cls._vllm_runs(quantization):
            return None
        if quantization.modelslim_schemes:
            weights = f"ModelSlim's {' and '.join(quantization.modelslim_schemes)}"
        else:
            weights = "this checkpoint's format" if quantization.refusal else str(quantization)
        remedy = "Choose" if reason or quantization.refusal else "Leave out --engine vllm, or choose"
        return f"On an {cls.chip}, vLLM cannot run weights in {weights}. {remedy} {cls.vllm_editions}."

    @classmethod
    def _vllm_runs(cls, quantization: Quantization) -> bool:
        is_known = {*quantization.modelslim_schemes} <= {*cls.vllm_modelslim_schemes}
        return quantization.format == "modelslim" and is_known

    @classmethod
    def _native_refusal(cls, quantization: Quantization) -> str | None:
        # A GGUF file names no scheme, and all its quantized types have groups.
        is_grouped_gguf = quantization.format == "gguf" and not cls.has_grouped_weights
        if not is_grouped_gguf and all(map(cls._runs, quantization.schemes)):
            return None
        return f"An {cls.chip} has no operator for weights in {quantization}. Choose {cls.editions}."

    @classmethod
    def _runs(cls, scheme: Scheme) -> bool:
        if not cls.has_grouped_weights:
            return (scheme.kind, scheme.bits, scheme.group) == ("int", 8, None)
        return scheme.kind == "int" and (scheme.group or 0) % GROUP_STEP == 0

    def quantized_embedding(self, weight: QuantizedWeight) -> Op:
        return self.embedding(self._widened(weight))

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> Op:
        if not isinstance(weight, IntegerWeight) or not self._has_product(weight):
            _warn_of_widening(self.chip, "layers", _kind(weight))
            return self.linear(self._widened(weight), bias)
        pieces = [slice(at, at + _OUTPUTS_AT_ONCE) for at in range(0, len(weight), _OUTPUTS_AT_ONCE)]
        products = [self._product(weight[own], None if bias is None else bias[own]) for own in pieces]
        order = self._place_optional(weight.order)

        def multiply(x: Tensor) -> Tensor:
            rows = x.reshape(-1, x.shape[-1])
            rows = rows.contiguous() if order is None else rows.index_select(1, order)
            parts = [product(rows) for product in products]
            return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).view(*x.shape[:-1], -1)

        return multiply

    def _has_product(self, weight: IntegerWeight) -> bool:
        fits = is_per_channel(weight) or (self.has_grouped_weights and weight.group % GROUP_STEP == 0)
        return fits and self.dtype != torch.float32

    def _widened(self, weight: QuantizedWeight) -> Tensor:
        pieces = (weight[start : start + _WIDENED_ROWS] for start in range(0, len(weight), _WIDENED_ROWS))
        return torch.cat([self.cast(piece.dequantized()) for piece in pieces])

    # Dense layers. Each product takes contiguous rows, in the weight's stored order.

    def _product(self, weight: IntegerWeight, bias: Tensor | None) -> Op:
        if not is_w8a8(weight):
            return self._weight_only_product(weight, bias)
        assert weight.input_rounding
        if weight.input_rounding.scale is None:
            return self._dynamic_product(weight, bias)
        return self._static_product(weight, bias, weight.input_rounding.scale, weight.input_rounding.offset)

    def _weight_only_product(self, weight: IntegerWeight, bias: Tensor | None) -> Op:
        """16-bit inputs. The operator widens the weight a tile at a time."""
        levels, scales, offsets = antiquant_form(weight)
        if self.has_grouped_weights and weight.bits == 4 and len(weight) % 8 == 0:
            matrix = self.upload(in_words(levels.T))
        elif is_per_channel(weight):
            matrix = self.upload(levels.contiguous()).T  # The vendor advises this view for such weights.
        else:
            matrix = self.upload(levels.T.contiguous())
        bias_dtype = torch.float32 if self.dtype == torch.bfloat16 else self.dtype
        return functools.partial(
            self.ops.npu_weight_quant_batchmatmul,
            weight=matrix,
            antiquant_scale=self.place(scales),
            antiquant_offset=None if weight.offsets is None else self.place(offsets),
            bias=None if bias is None else self.upload(bias, bias_dtype),
            antiquant_group_size=0 if is_per_channel(weight) else weight.group,
        )

    def _static_product(self, weight: IntegerWeight, bias: Tensor | None, scale: float, offset: float) -> Op:
        """Inputs are rounded to int8 with the checkpoint's scale and offset."""
        # The operator takes both in 16 bits, so the rest is derived from what it really uses.
        factor, shift = (self.cast(torch.full((weight.inputs,), float(x))) for x in (1 / scale, offset))
        levels = weight.levels()
        unshift = self.upload((levels.sum(dim=1) * -shift[0].item()).round(), torch.int32)
        scales = self.upload(weight.scales.flatten().float() / factor[0].item())
        if self.dtype == torch.float16:  # Or the product would pack them at each call.
            scales = self.ops.npu_trans_quant_param(scales)
        matrix, bias = self._int8_matrix(levels), self._place_optional(bias)
        factor, shift = self.upload(factor), self.upload(shift)

        def multiply(x: Tensor) -> Tensor:
            x = self.ops.npu_quantize(x, factor, shift, torch.qint8, -1, False)
            y: Tensor = self.ops.npu_quant_matmul(x, matrix, scales, bias=unshift, output_dtype=self.dtype)
            return y if bias is None else y + bias

        return multiply

    @abstractmethod
    def _dynamic_product(self, weight: IntegerWeight, bias: Tensor | None) -> Op:
        """For a checkpoint that expects each row to be rounded to int8 with a scale of its own."""

    @abstractmethod
    def _int8_matrix(self, levels: Tensor) -> Tensor:
        """From [out, in] on the host to the [in, out] that `npu_quant_matmul` takes."""

    # Experts

    def quantized_grouped_linear(self, weights: Sequence[QuantizedWeight]) -> GroupedOp:
        if not _is_aligned(weights[0].shape):
            return self.grouped_linear(self._widened_experts(weights))
        multiply = self._quantized_grouped(weights)
        return lambda x, ends: multiply(x.contiguous(), ends.long(), False)

    def mixed_grouped_linear(self, experts: Sequence[Sequence[Weight]]) -> GroupedOp:
        """Each set of alike experts multiplies all rows and keeps its own, so the host reads nothing."""
        alike: dict[object, list[int]] = defaultdict(list)
        for expert, weights in enumerate(experts):
            alike[tuple((len(x), None if isinstance(x, Tensor) else _kind(x)) for x in weights)].append(
                expert
            )
        parts = [self._some_experts(experts, members) for members in alike.values()]

        def multiply(x: Tensor, ends: Tensor) -> Tensor:
            owners, out = _owners(len(x), ends.float()), x.new_zeros(())
            for product, is_member in parts:
                out = torch.where(is_member.index_select(0, owners), product(x, ends), out)
            return out

        return multiply

    def _some_experts(self, experts: Sequence[Sequence[Any]], members: list[int]) -> tuple[GroupedOp, Tensor]:
        """A product that is right for the rows of `members`, and [experts, 1]: whether each is a member."""
        products = [
            self.grouped_linear(torch.stack(weights))
            if isinstance(weights[0], Tensor)
            else self.quantized_grouped_linear(weights)
            for weights in zip(*(experts[expert] for expert in members), strict=True)
        ]
        # The groups must cover all rows, so a member takes those before its own, and the last those after.
        bounds = self.upload(torch.tensor([*members[:-1], len(experts) - 1]))

        def multiply(x: Tensor, ends: Tensor) -> Tensor:
            own = ends.index_select(0, bounds)
            return torch.cat([product(x, own) for product in products], dim=1)

        return multiply, self.upload(torch.tensor([[expert in members] for expert in range(len(experts))]))

    def quantized_experts(
        self,
        gate_up: Sequence[QuantizedWeight],
        down: Sequence[QuantizedWeight],
        per_token: int,
        normalized: bool,
    ) -> Callable[[Tensor, Tensor], Tensor]:
        if self.dtype == torch.float32 or not _is_aligned(down[0].shape):
            return self.experts(
                self._widened_experts(gate_up), self._widened_experts(down), per_token, normalized
            )
        products = self._quantized_grouped(gate_up), self._quantized_grouped(down)
        return self._fused_mixture(*products, len(down), per_token, normalized)

    def _quantized_grouped(self, weights: Sequence[QuantizedWeight]) -> ExpertsProduct:
        integers = [weight for weight in weights if isinstance(weight, IntegerWeight)]
        alike = len(integers) == len(weights) and len({(_kind(x), is_w8a8(x)) for x in integers}) == 1
        product = self._experts_product(integers) if alike and self.dtype != torch.float32 else None
        if product is None:
            return self._grouped(self._widened_experts(weights))
        if all(weight.order is None for weight in weights):
            return product
        plain = torch.arange(weights[0].inputs)
        orders = self.upload(torch.stack([plain if x.order is None else x.order for x in weights]))

        def multiply(x: Tensor, groups: Tensor, counts: bool) -> Tensor:
            """Each expert has an order of its own for its inputs."""
            owners = _owners(len(x), groups.float().cumsum(0) if counts else groups.float())
            return product(x.gather(1, orders.index_select(0, owners)), groups, counts)

        return multiply

    @abstractmethod
    def _experts_product(self, weights: Sequence[IntegerWeight]) -> ExpertsProduct | None:
        """For weights of one kind, whose sides are aligned. None if the chip has no operator for them."""

    def _widened_experts(self, weights: Sequence[QuantizedWeight]) -> Tensor:
        _warn_of_widening(self.chip, "experts", _kind(weights[0]))
        return torch.stack([self._widened(weight) for weight in weights])


def is_per_channel(weight: QuantizedWeight) -> bool:
    return weight.group >= weight.inputs


def is_w8a8(weight: IntegerWeight) -> bool:
    """Whether it is made for inputs in int8, and has the form that the int8 products take."""
    is_plain = weight.bits == 8 and is_per_channel(weight) and weight.offsets is None
    return is_plain and weight.input_rounding is not None


def antiquant_form(weight: IntegerWeight) -> tuple[Tensor, Tensor, Tensor]:
    """Levels [out, in], with scales and offsets [groups, out]: W = (level + offset) * scale."""
    levels, scales = weight.levels(), weight.scales.float()
    if weight.offsets is None:
        return levels, scales.T.contiguous(), torch.zeros(scales.T.shape)
    # A group of equal weights may have no scale. Its offset then becomes the scale of a constant 1.
    is_flat = (scales == 0) & (weight.offsets != 0)
    if is_flat.any():
        levels = levels.masked_fill(is_flat.repeat_interleave(weight.group, dim=1)[:, : weight.inputs], 0)
        scales = torch.where(is_flat, weight.offsets, scales)
    return levels, scales.T.contiguous(), (weight.offsets / scales).nan_to_num(0).T.contiguous()


def in_words(levels: Tensor) -> Tensor:
    """Eight signed 4-bit levels of the last axis in each int32, the first in the lowest bits.

    `npu_convert_weight_to_int4pack` does the same, but needs an int32 on the device for each level.
    """
    nibbles = levels.contiguous().view(torch.uint8) & 15
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).view(torch.int32)


def _owners(rows: int, ends: Tensor) -> Tensor:
    """Each sorted row's expert, from the experts' running totals in float32."""
    return (torch.arange(rows, dtype=ends.dtype, device=ends.device)[:, None] >= ends).sum(dim=1)


def _is_aligned(shape: tuple[int, int]) -> bool:
    return not any(side % TILE for side in shape)


def _kind(weight: QuantizedWeight) -> str:
    kind = f"{weight.bits} bits" if isinstance(weight, IntegerWeight) else "FP8"
    return kind if is_per_channel(weight) else f"{kind} with groups of {weight.group}"


@functools.cache
def _warn_of_widening(chip: str, what: str, kind: str) -> None:
    logger.warning(
        "an %s has no operator for these %s in %s, so they are stored unquantized", chip, what, kind
    )
