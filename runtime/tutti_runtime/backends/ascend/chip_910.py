"""The Ascend 910 of the A2 and A3 generations: bfloat16, one attention operator for everything, graphs."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tutti.quantization import Quantization
from tutti.settings import ComputeSettings
from tutti_runtime.backends.ascend.base import AscendPlan, Cache, ExpertsProduct, causal_mask, joined
from tutti_runtime.backends.ascend.graphs import AscendGraphs
from tutti_runtime.backends.ascend.quantized import (
    GROUP_STEP,
    QuantizedAscendBackend,
    antiquant_form,
    in_words,
    is_per_channel,
    is_w8a8,
)
from tutti_runtime.backends.base import Kv, Op
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight

# The attention operator's `sparse_mode` for queries that are the last rows of their sequence.
_CAUSAL = 3


class Ascend910Backend(QuantizedAscendBackend):
    chip = "ascend910"
    head_sizes = (64, 128, 192)
    most_sequences = 4096
    # Private layouts would put convolutions on a path that cannot be captured.
    has_private_layouts = False
    has_grouped_weights = True
    editions = (
        "the 16-bit original, which --quantization int4 can round, or an edition in ModelSlim's W8A8 or "
        "W8A16, AWQ, GPTQ, or compressed-tensors (W8A8, W8A16, W4A16), with groups of a multiple of 32"
    )
    vllm_editions = "the 16-bit original, ModelSlim's W8A8, W8A16 or W4A8, or W8A8 from compressed-tensors"
    vllm_modelslim_schemes = (
        *("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16"),
        *("W4A8_DYNAMIC", "W4A16", "W4A4_DYNAMIC", "W4A4_FLATQUANT_DYNAMIC"),
    )
    graphs: AscendGraphs | None

    def __init__(self, device: str, settings: ComputeSettings, core_share: float = 1.0) -> None:
        super().__init__(device, settings, core_share)
        self._mask = self.upload(causal_mask(1, torch.int8))

    @classmethod
    def refusal(cls, role: str, family: str, settings: ComputeSettings) -> str | None:
        if role == "thinker" and settings.dtype == "float32":
            return "The attention of an ascend910 has no float32. Leave out --dtype for the thinker."
        return None

    def auto_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def _new_graphs(self) -> AscendGraphs:
        return AscendGraphs(self.ops, self.device, self.block_size)

    def new_kv(self, blocks: int, kv_heads: int, head_dim: int) -> Kv:
        if self.graphs:
            self.graphs.cache_blocks = blocks
        return super().new_kv(blocks, kv_heads, head_dim)

    def _new_blocks(self, blocks: int, heads: int, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(blocks, self.block_size, heads, size, dtype=dtype, device=self.device)

    def _write(self, kv: Cache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """Not with ATB's operator: a process has one ATB context, on one card, and its errors are lost."""
        self.ops.npu_scatter_pa_kv_cache(k, v, kv.keys, kv.values, slots, cache_mode="Norm")

    def _attend(self, q: Tensor, kv: Cache, plan: AscendPlan, scale: float) -> Tensor:
        layout = plan.layout
        causal: dict[str, Any] = {"atten_mask": self._mask, "sparse_mode": _CAUSAL}
        if kv.uncached:
            return self._attend_windows(q, *kv.uncached, layout.new, scale, **causal)
        updates_lengths = self.graphs and self.graphs.updates_lengths(plan)
        operator = self.graphs.attend if self.graphs and updates_lengths else self._infer
        starts, parts = [0, *itertools.accumulate(layout.new)], []
        for run in self._split_batch(layout.total, len(kv.keys)):
            options = _options(q[starts[run.start] : starts[run.stop]], kv.heads, layout.new[run], scale)
            paged = {"block_table": plan.tables[run], "block_size": self.block_size}
            cached = {"key": kv.keys.flatten(2), "value": kv.values.flatten(2)}
            parts.append(
                operator(actual_seq_lengths_kv=layout.total[run], **options | paged | cached | causal)
            )
        return joined(parts)

    def _split_batch(self, totals: list[int], cache_blocks: int) -> Iterator[slice]:
        """One call may not read more blocks than the cache has, which shared prefixes make possible."""
        first = used = 0
        for index, total in enumerate(totals):
            blocks = -(-total // self.block_size)
            if used and used + blocks > cache_blocks:
                yield slice(first, index)
                first, used = index, 0
            used += blocks
        yield slice(first, len(totals))

    def _attend_windows(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float, **masking: Any
    ) -> Tensor:
        groups = [
            lengths[at : at + self.most_sequences] for at in range(0, len(lengths), self.most_sequences)
        ]
        split = functools.partial(torch.split, split_size_or_sections=[sum(group) for group in groups])
        parts = []
        for group, query, key, value in zip(groups, split(q), split(k), split(v), strict=True):
            options = _options(query, k.shape[1], group, scale) | masking
            ends = options["actual_seq_lengths"]
            parts.append(self._infer(key=key, value=value, actual_seq_lengths_kv=ends, **options))
        return joined(parts)

    def _infer(self, **arguments: Any) -> Tensor:
        out: Tensor = self.ops.npu_fused_infer_attention_score(**arguments)[0]
        return out

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """torch_npu fuses this, but only for a mask with a row for each query."""
        if mask is not None:
            mask = mask.expand(torch.broadcast_shapes(mask.shape, (len(q), 1, q.shape[2], k.shape[2])))
        return super().attend_all(q, k, v, None if mask is None else mask.contiguous())

    def _route(self, x: Tensor, chosen: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor, bool]:
        rows, unsort, counts, _ = self.ops.npu_moe_init_routing_v2(
            x, chosen, expert_tokens_num_flag=True, expert_tokens_num_type=1, **options
        )
        return rows, unsort, counts, True

    def _rotate_any_size(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q, k = (self.ops.npu_rotary_mul(x[None], cos[None], sin[None])[0] for x in (q, k))
        return q, k

    # Quantized products

    @classmethod
    def _vllm_runs(cls, quantization: Quantization) -> bool:
        if quantization.format != "compressed-tensors":
            return super()._vllm_runs(quantization)
        # It has no W8A16 for this format, and W4A16 only for experts.
        return all(x.int8_inputs and x.symmetric and x.group is None for x in quantization.schemes)

    def _int8_matrix(self, levels: Tensor) -> Tensor:
        return self._matrix(levels.T)

    def _dynamic_product(self, weight: IntegerWeight, bias: Tensor | None) -> Op:
        matrix = self._int8_matrix(weight.levels())
        scales = self.upload(weight.scales.flatten(), torch.float32)
        bias = None if bias is None else self.upload(bias, torch.float32)

        def multiply(x: Tensor) -> Tensor:
            x, row_scales = self.ops.npu_dynamic_quant(x)
            y: Tensor = self.ops.npu_quant_matmul(
                x, matrix, scales, pertoken_scale=row_scales, bias=bias, output_dtype=self.dtype
            )
            return y

        return multiply

    def _experts_product(self, weights: Sequence[IntegerWeight]) -> ExpertsProduct | None:
        first = weights[0]
        has_groups = not is_per_channel(first)
        if has_groups and (first.bits != 4 or first.group % GROUP_STEP or first.inputs % first.group):
            return None
        levels, scales, offsets = map(torch.stack, zip(*map(antiquant_form, weights), strict=True))
        matrices = self._matrix(in_words(levels.mT) if first.bits == 4 else levels.mT)
        product = functools.partial(self._grouped_matmul, matrices, output_dtype=self.dtype)
        if not has_groups:
            scales, offsets = scales[:, 0], offsets[:, 0]
        if not is_w8a8(first):
            antiquant = {"antiquant_scale": [self.place(scales)], "antiquant_offset": [self.place(offsets)]}
            return functools.partial(product, **antiquant)
        scales = self.upload(scales, torch.float32 if self.dtype == torch.float16 else self.dtype)

        def multiply(x: Tensor, groups: Tensor, counts: bool) -> Tensor:
            """One operator cannot use a stored input scale for each expert, so each row gets its own."""
            x, row_scales = self.ops.npu_dynamic_quant(x)
            return product(x, groups, counts, scale=[scales], per_token_scale=[row_scales])

        return multiply


def _options(q: Tensor, kv_heads: int, lengths: list[int], scale: float) -> dict[str, Any]:
    return {
        "query": q,
        "input_layout": "TND",
        "num_heads": q.shape[1],
        "num_key_value_heads": kv_heads,
        "scale": scale,
        "actual_seq_lengths": list(itertools.accumulate(lengths)),
    }
