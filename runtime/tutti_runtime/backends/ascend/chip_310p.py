"""The Ascend 310P: eager, in float16, with weights, cache and masks in the chip's tiled layout."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends.ascend.base import TILE, AscendBackend, AscendPlan, Cache, causal_mask
from tutti_runtime.backends.base import Backend

_FRACTAL_NZ = 29
_NO_BFLOAT16 = "An ascend310p has no bfloat16. Leave out --dtype, and the weights are converted to float16."
_QWEN_OMNI = ("qwen2_5_omni", "qwen3_omni_moe")


class Ascend310PBackend(AscendBackend):
    chip = "ascend310p"
    # A block of one head holds at most 16,384 values.
    head_sizes = (64, 128)
    most_sequences = 2000
    has_private_layouts = True
    # Its operators take workspaces that profiling does not see.
    cache_share = 0.5

    def __init__(self, device: str, settings: ComputeSettings, core_share: float = 1.0) -> None:
        if settings.dtype == "bfloat16":
            raise SetupError(_NO_BFLOAT16)
        # Its matrix units support nothing wider, so a vocoder that asks for float32 gets float16 too.
        super().__init__(device, replace(settings, dtype="float16"), core_share)

    @classmethod
    def refusal(cls, role: str, family: str, settings: ComputeSettings) -> str | None:
        elsewhere = f"Run it on another device, as with --{role}-device cpu"
        if role == "diffusion":
            return (
                "An ascend310p cannot run the diffusion stage: it has no fused attention for picture models, "
                f"and no bfloat16, without which many overflow. {elsewhere}, or give --image-model none."
            )
        if family in _QWEN_OMNI:
            return (
                f"An ascend310p cannot run the {role} of {family}: the model is made for bfloat16, and uses "
                f"operations that the chip lacks. {elsewhere}, or choose Qwen2.5-VL or MiniMind-O."
            )
        if settings.dtype == "float32" and role == "thinker":
            return "An ascend310p computes in float16 only. Leave out --dtype for the thinker."
        return _NO_BFLOAT16 if settings.dtype == "bfloat16" else None

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return super().upload(tensor, self.dtype if (dtype or tensor.dtype) == torch.bfloat16 else dtype)

    def _tiled(self, tensor: Tensor) -> Tensor:
        """The same values, stored as FRACTAL_NZ. Only matrix products and attention may touch it."""
        tiled: Tensor = self.ops.npu_format_cast(tensor, _FRACTAL_NZ)
        return tiled

    def _matrix(self, weight: Tensor) -> Tensor:
        plain = super()._matrix(weight)
        return plain if 1 in weight.shape[-2:] else self._tiled(plain)

    def _new_blocks(self, blocks: int, heads: int, size: int, dtype: torch.dtype) -> Tensor:
        return self._tiled(self.zeros(blocks, heads * size // TILE, self.block_size, TILE))

    # Each mask takes 8 MiB, whatever the lengths. The two operators want different values and layouts.

    @functools.cached_property
    def _prefill_mask(self) -> Tensor:
        columns = causal_mask(-torch.inf, torch.float16).unflatten(1, (-1, TILE)).transpose(0, 1)
        return self._tiled(self.upload(columns[None].contiguous()))

    @functools.cached_property
    def _chunk_mask(self) -> Tensor:
        return self.upload(causal_mask(-10_000, torch.float16))

    def _attend(self, q: Tensor, kv: Cache, plan: AscendPlan, scale: float) -> Tensor:
        new = plan.layout.new
        if kv.uncached:
            return self._attend_uncached(q, *kv.uncached, new, scale)
        paged = {"key_cache": kv.keys, "value_cache": kv.values, "num_kv_heads": kv.heads}
        paged |= {"block_table": plan.tables, "context_lens": plan.lengths}
        if not plan.chunks:
            return _run(self.ops._npu_paged_attention, q, scale, **paged)
        operator = self.ops._npu_paged_attention_splitfuse_v2
        return _run(operator, q, scale, mask=self._chunk_mask, seq_len=_on_host(new), **paged)

    def _attend_uncached(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        # Padding rows go at the end of the last sequence, where the causal mask hides them.
        rows, padding = len(q), -len(q) % TILE
        if padding:
            q, k, v = (F.pad(x, (0, 0, 0, 0, 0, padding)) for x in (q, k, v))
        packed = _packed(k, v, [*lengths[:-1], lengths[-1] + padding])
        return _run(self.ops._npu_flash_attention_v3, q, scale, mask=self._prefill_mask, **packed)[:rows]

    def _attend_windows(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        # No padding is allowed here: with no mask, every query would attend to it.
        return _run(self.ops._npu_flash_attention_unpad, q, scale, **_packed(k, v, lengths))

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, _, length, size = q.shape
        if mask is None and k.shape[2] == length and size <= self.head_sizes[-1]:
            q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
            out = self.attend_windows(q, k, v, [length] * batch)
            return torch.unflatten(out, 0, (batch, length)).transpose(1, 2)
        # The remaining cases have few queries. Scaling them first keeps the product within float16.
        scores = ((q * size**-0.5) @ k.mT).float()
        if mask is not None:
            scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
        weighted: Tensor = scores.softmax(dim=-1).to(v.dtype) @ v
        return weighted

    def _route(self, x: Tensor, chosen: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor, bool]:
        rows, unsort, totals, _ = self.ops.npu_moe_init_routing_v2(x, chosen, **options)
        return rows, unsort, totals.long(), False

    def swiglu(self, gate_up: Tensor) -> Tensor:
        is_aligned = gate_up.shape[-1] % (2 * TILE) == 0
        return super().swiglu(gate_up) if is_aligned else Backend.swiglu(self, gate_up)


def _run(operator: Any, q: Tensor, scale: float, **arguments: Any) -> Tensor:
    out = torch.empty_like(q)
    operator(query=q, num_heads=q.shape[1], scale_value=scale, out=out, **arguments)
    return out


def _packed(k: Tensor, v: Tensor, lengths: list[int]) -> dict[str, Any]:
    return {"key": k, "value": v, "num_kv_heads": k.shape[1], "seq_len": _on_host(lengths)}


def _on_host(lengths: list[int]) -> Tensor:
    return torch.tensor(lengths, dtype=torch.int32)
