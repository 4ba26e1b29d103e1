"""The part of `Backend` that multiplies quantized weights.

These defaults keep a weight small and widen it for each product. They are right on any device, and slow.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.quantization import Quantization
from tutti.settings import ComputeSettings
from tutti_runtime.backends.decoder_ops import DecoderOps, GroupedOp
from tutti_runtime.backends.device import Op
from tutti_runtime.checkpoints.quantized.weights import QuantizedWeight, Weight

# This many weights are widened at a time, so that a vocabulary is never in float32 all at once.
_WIDENED_AT_ONCE = 1 << 22


class QuantizedOps(DecoderOps):
    @classmethod
    def quantization_refusal(cls, quantization: Quantization, settings: ComputeSettings) -> str | None:
        """Why this device cannot run such a checkpoint, with the editions that it can run; or None.

        It is asked before any weight is downloaded. `settings.engine` is the engine that would run it.
        """
        is_reordered = any(scheme.reordered for scheme in quantization.schemes)
        if settings.engine == "vllm" and (is_reordered or quantization.format in ("gguf", "modelslim")):
            return (
                f"The model is quantized as {quantization}, which vLLM does not read on this device. Leave "
                "out --engine vllm, or choose an edition in AWQ, FP8 or compressed-tensors, or in GPTQ "
                "without activation order."
            )
        return None

    @property
    def quantized_precision(self) -> str:
        """`precision` for quantized weights, whose kernels may round their inputs further."""
        return self.precision

    def quantized_embedding(self, weight: QuantizedWeight) -> Op:
        table = weight.moved(self.upload)
        return lambda ids: table[ids.flatten()].dequantized().to(self.dtype).view(*ids.shape, table.inputs)

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> Op:
        weight, bias = weight.moved(self.upload), self._place_optional(bias)
        step = max(1, _WIDENED_AT_ONCE // weight.inputs)
        pieces = [weight[start : start + step] for start in range(0, len(weight), step)]

        def multiply(x: Tensor) -> Tensor:
            out = torch.cat([F.linear(x, piece.dequantized().to(x.dtype)) for piece in pieces], dim=-1)
            return out if bias is None else out + bias

        return multiply

    def joined_linear(self, layers: Sequence[Op]) -> Op:
        """This back end's linear layers on one input, with their outputs side by side.

        It serves projections that cannot share a weight, such as a q in 4 bits and a v in 6.
        """
        return lambda x: torch.cat([layer(x) for layer in layers], dim=-1)

    def quantized_grouped_linear(self, weights: Sequence[QuantizedWeight]) -> GroupedOp:
        """`grouped_linear` with a weight for each expert. This default reads the host, so it has no graph."""
        layers = [self.quantized_linear(weight) for weight in weights]

        def multiply(x: Tensor, ends: Tensor) -> Tensor:
            pieces = zip(layers, x.tensor_split(ends[:-1].tolist()), strict=True)
            return torch.cat([layer(rows) for layer, rows in pieces if len(rows)])

        return multiply

    def mixed_grouped_linear(self, experts: Sequence[Sequence[Weight]]) -> GroupedOp | None:
        """The same for a layer that is quantized in part, where an expert's outputs may have several weights.

        With None, such experts run one by one after a read on the host, which no graph can record.
        """
        return None

    def quantized_experts(
        self,
        gate_up: Sequence[QuantizedWeight],
        down: Sequence[QuantizedWeight],
        per_token: int,
        normalized: bool,
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """`experts` with a weight for each expert."""
        products = self.quantized_grouped_linear(gate_up), self.quantized_grouped_linear(down)
        return self.mixture(*products, len(down), per_token, normalized)
