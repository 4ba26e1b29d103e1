"""Attention for prefill and for encoders, on the kernels that torch ships: many sequences in one call."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tutti_runtime.backends.base import Backend, Kv, Layout, Plan, integers

# The first compute capability with bfloat16, TF32 and FlashAttention.
AMPERE = 8, 0

_MAX_FLASH_HEAD = 256
# Both kernels need rows that start at multiples of 16 bytes.
_HEAD_MULTIPLE = 8
# The memory-efficient kernel's number for a causal mask whose last query sees every key.
_CAUSAL_FROM_BOTTOM_RIGHT = 2
# Keys that are copied out of the cache at a time, unless one sequence has more.
_GATHERED_ROWS = 32768


class Packing(NamedTuple):
    """Sequences laid end to end."""

    # int32 running totals from 0, on the device.
    bounds: Tensor
    longest: int


class PrefillBatch(NamedTuple):
    rows: int
    queries: Packing
    keys: Packing
    # Where each key is in the cache.
    slots: Tensor


@dataclass(frozen=True)
class PackedPlan(Plan):
    prefills: tuple[PrefillBatch, ...]


class PackedAttention(Backend):
    """FlashAttention reads only pages of 256 rows, so a prefill's keys and values are gathered first."""

    capability: tuple[int, int]

    def plan(self, layout: Layout) -> PackedPlan:
        plan = super().plan(layout)
        batches = _batches(layout.total, len(layout.new) - len(plan.chunks))
        return PackedPlan(**vars(plan), prefills=tuple(self._prefill(layout, batch) for batch in batches))

    def _prefill(self, layout: Layout, batch: slice) -> PrefillBatch:
        new, totals, size = layout.new[batch], layout.total[batch], self.block_size
        slots = [
            np.add.outer(np.array(table) * size, np.arange(size)).ravel()[:total]
            for table, total in zip(layout.tables[batch], totals, strict=True)
        ]
        packings = self._packing(new), self._packing(totals)
        return PrefillBatch(sum(new), *packings, self.upload(integers(np.concatenate(slots))))

    def _packing(self, lengths: Sequence[int]) -> Packing:
        return Packing(self.upload(integers([0, *itertools.accumulate(lengths)]), torch.int32), max(lengths))

    def attend(self, q: Tensor, kv: Kv, plan: Plan) -> Tensor:
        assert isinstance(plan, PackedPlan)
        decodes, parts = len(plan.lengths) - len(plan.chunks), []
        first, *others = q.split([decodes, *(batch.rows for batch in plan.prefills)])
        if decodes:
            parts.append(self.attend_decode(first, kv, plan.tables[:decodes], plan.lengths[:decodes]))
        for queries, batch in zip(others, plan.prefills, strict=True):
            k, v = (half.flatten(0, 1).index_select(0, batch.slots) for half in kv)
            parts.append(self._attend_packed(queries, k, v, batch.queries, batch.keys, True).flatten(1))
        return torch.cat(parts) if parts[1:] else parts[0]

    def adapt(self, module: nn.Module) -> None:
        from tutti_runtime.backends.hf_encoders import adapt_encoder  # transformers is slow to import.

        adapt_encoder(module, self, "cuda", self._attend_windows)

    def _attend_windows(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int) -> Tensor:
        windows = Packing(bounds.to(q.device, torch.int32).contiguous(), int(longest))
        return self._attend_packed(q, k, v, windows, windows, False)

    def _attend_packed(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Packing, keys: Packing, causal: bool
    ) -> Tensor:
        """On q [rows, H, D], and k and v [keys, G, D]. A sequence's queries are its last rows."""
        size = q.shape[-1]
        if padding := -size % _HEAD_MULTIPLE:
            q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
        has_flash = self.capability >= AMPERE and q.dtype != torch.float32 and size <= _MAX_FLASH_HEAD
        sizes = queries.bounds, keys.bounds, queries.longest, keys.longest
        return (_flash if has_flash else _memory_efficient)(q, k, v, sizes, causal, size**-0.5)[..., :size]


_Sizes = tuple[Tensor, Tensor, int, int]


def _flash(q: Tensor, k: Tensor, v: Tensor, sizes: _Sizes, causal: bool, scale: float) -> Tensor:
    """The operator behind `varlen_attn`, whose own arguments differ between versions of torch.

    From 2.14 that function also sends long windows to cuDNN on Hopper, whatever `enable_cudnn_sdp` says.
    """
    out: Tensor = torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, causal, False, scale=scale)[0]
    return out


def _memory_efficient(q: Tensor, k: Tensor, v: Tensor, sizes: _Sizes, causal: bool, scale: float) -> Tensor:
    """For float32, and for cards before Ampere."""
    group = q.shape[1] // k.shape[1]
    shares = [(q, k, v)]
    if group > 1:  # It needs a key head for each query head. Views give it that without a copy.
        keys, values = ([head.expand(-1, group, -1) for head in x.split(1, 1)] for x in (k, v))
        shares = list(zip(q.split(group, 1), keys, values, strict=True))
    attend, mask = torch.ops.aten._efficient_attention_forward, _CAUSAL_FROM_BOTTOM_RIGHT if causal else 0
    outs = [attend(*(x[None] for x in share), None, *sizes, 0.0, mask, scale=scale)[0] for share in shares]
    return torch.cat(outs, dim=2)[0]


def _batches(totals: Sequence[int], first: int) -> Iterator[slice]:
    """Runs of the sequences from `first` on. Many that share a long cached prefix would take gigabytes."""
    rows = 0
    for number in range(first, len(totals)):
        if rows and rows + totals[number] > _GATHERED_ROWS:
            yield slice(first, number)
            first, rows = number, 0
        rows += totals[number]
    if rows:
        yield slice(first, len(totals))
