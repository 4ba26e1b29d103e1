"""The decoder part of `Backend`: linear layers, norms, rotary embeddings, paged attention and sampling.

In shapes, T is rows (tokens), B sequences, H query heads, G key-value heads and D the size of a head.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from tutti.tensors import Array
from tutti_runtime.backends.device import Device, Op

# An `Op` for many experts. It takes rows sorted by expert, and where each expert's rows end (int32).
GroupedOp = Callable[[Tensor, Tensor], Tensor]
# One layer's KV cache, in a layout that only its back end knows.
Kv = Any
# The cos and sin of the rotary embedding, each [T, 1, D].
Angles = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Layout:
    """Where one step's sequences are in the KV cache, on the host. Those with one new row come first."""

    new: list[int]
    # Each sequence's length, including its new rows.
    total: list[int]
    tables: list[list[int]]
    # For each new row: block * block_size + offset.
    slots: list[int]
    # Asks for a plan whose tensors are still on the host, to be uploaded with the step's other inputs.
    on_host: bool = False
    # Only each sequence's last row of the result is read, so the last block may skip the others.
    reads_last_rows: bool = False

    def last_rows(self) -> list[int]:
        """Where each sequence's last new row lies in the step."""
        return [end - 1 for end in itertools.accumulate(self.new)]

    def of_last_rows(self) -> "Layout":
        slots = [self.slots[row] for row in self.last_rows()]
        return Layout([1] * len(self.new), self.total, self.tables, slots)


@dataclass(frozen=True)
class Plan:
    """A `Layout` as attention reads it. A back end may extend it with what its kernels need."""

    slots: Tensor  # [T]
    tables: Tensor  # [B, blocks]
    lengths: Tensor  # [B]
    # (new, total) for each sequence with several new rows. Empty in a decode step.
    chunks: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class RoutedExperts:
    router: Op
    mix: Callable[[Tensor, Tensor], Tensor]
    # Its sigmoid scales the shared expert, if there is one.
    shared_gate: Op | None


@dataclass(frozen=True)
class DenseBlock:
    """The layers of a decoder block with a dense MLP, in order of use, as the back end built them."""

    attention_norm: Tensor
    qkv: Op
    # For q and for k, if the model has them.
    head_norms: tuple[Tensor, Tensor] | None
    out: Op
    mlp_norm: Tensor
    gate_up: Op | None
    down: Op | None
    heads: int
    kv_heads: int
    eps: float
    # Only for a back end that `fuses_experts`. The dense MLP is then their shared expert, and may be absent.
    experts: RoutedExperts | None = None


@dataclass(frozen=True)
class PredictorParts:
    """A code predictor: a decoder that reads a state and a first code, and then each code that it samples."""

    blocks: list[DenseBlock]
    norm: Tensor
    # Of the positions from 0 to the number of heads.
    angles: Angles
    # One for each pass.
    heads: list[Op]
    # The embeddings of all codebooks, on the host, and for each pass the row of the code 0.
    table: Tensor
    starts: list[int]
    top_k: int
    max_rows: int


# (states [B, hidden], first codes [B], top-p [B, 1], noise [B, passes, 2, side]) to codes [B, passes].
PredictorOp = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# Runs a slice of the fused blocks: (slice, x, residual, angles, all their caches, plan) to (x, residual).
BlocksOp = Callable[[slice, Tensor, Tensor, Angles, list[Kv], Plan], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class TextParts:
    """A language model whose input is the embedding of each token, with its cache."""

    embedding: Op
    blocks: BlocksOp
    rotary: Callable[[Tensor], Angles]
    cache: list[Kv]
    norm: Tensor
    head: Op
    # [most rows, vocabulary]. Each step writes its rows here.
    logits: Tensor


# A token, its position, and its sequence's block table.
TextRow = tuple[int, int, list[int]]
TextStep = Callable[[Sequence[TextRow]], None]
# Samples one token: (logits, temperature, top-k, top-p, exponential noise or None if greedy) to an id, or
# to None if the logits overflowed.
Chooser = Callable[[Array, float, int, float, Array | None], int | None]


class DecoderOps(Device):
    # Rows in one block of the KV cache.
    block_size = 16
    # Whether `fuse` takes blocks with experts.
    fuses_experts = False

    # Layers

    def embedding(self, weight: Tensor) -> Op:
        return functools.partial(F.embedding, weight=self.place(weight))

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Op:
        """[..., in] to [..., out]. `weight` is [out, in], on the host, in the checkpoint's dtype."""
        return functools.partial(F.linear, weight=self.place(weight), bias=self._place_optional(bias))

    def encoder_linear(self, weight: Tensor, bias: Tensor, *, gelu: bool = False) -> Callable[..., Tensor]:
        """`linear` for hundreds of rows at a time, where arithmetic sets the speed, and not memory.

        With `gelu`, its tanh form follows. Extra arguments have the result's shape, and are added last.
        """
        return self._for_encoder(self.linear(weight, bias), gelu)

    def _for_encoder(self, linear: Op, gelu: bool) -> Callable[..., Tensor]:
        if gelu:
            return lambda x, *addends: sum(addends, F.gelu(linear(x), approximate="tanh"))
        return lambda x, *addends: sum(addends, linear(x))

    def grouped_linear(self, weights: Tensor) -> GroupedOp:
        """One matrix product for all experts. `weights` is [experts, out, in]."""
        padding = -weights.shape[2] % 8  # torch wants rows that start at multiples of 16 bytes.
        stacked = self.place(F.pad(weights, (0, padding)) if padding else weights).mT
        return lambda x, ends: F.grouped_mm(F.pad(x, (0, padding)), stacked, offs=ends)

    def experts(
        self, gate_up: Tensor, down: Tensor, per_token: int, normalized: bool
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Takes x [T, hidden] and the router's logits [T, experts]. Weights are [experts, out, in]."""
        products = self.grouped_linear(gate_up), self.grouped_linear(down)
        return self.mixture(*products, len(down), per_token, normalized)

    def mixture(
        self, project_up: GroupedOp, project_down: GroupedOp, count: int, per_token: int, normalized: bool
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Rows are sorted by expert, so two grouped products serve all experts, with static shapes."""
        expert_ids = self.place(torch.arange(count))

        def mix(x: Tensor, logits: Tensor) -> Tensor:
            weights, chosen = logits.softmax(dim=-1, dtype=torch.float32).topk(per_token)
            if normalized:
                weights = weights / weights.sum(dim=-1, keepdim=True)
            experts, order = chosen.flatten().sort()
            ends = torch.searchsorted(experts, expert_ids, right=True, out_int32=True)
            y = project_down(self.swiglu(project_up(x.index_select(0, order // per_token), ends)), ends)
            y = torch.empty_like(y).index_copy_(0, order, y).view(*chosen.shape, -1)
            return (y * weights[..., None].to(y.dtype)).sum(dim=1)

        return mix

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        residual = x + residual
        return self.rms_norm(residual, weight, eps), residual

    def gelu(self, x: Tensor) -> Tensor:
        """The exact form, which `F.gelu` does not give on every device."""
        return F.gelu(x)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotary positions on q [T, H, D] and k [T, G, D], which may be overwritten. cos, sin: [T, 1, D]."""

        def rotated(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return x * cos + torch.cat((-second, first), dim=-1) * sin

        return rotated(q), rotated(k)

    # Paged attention

    def new_kv(self, blocks: int, kv_heads: int, head_dim: int) -> Kv:
        return self.zeros(2, blocks, self.block_size, kv_heads, head_dim)

    def cached_head_dim(self, head_dim: int) -> int:
        """The size of a head in the cache, including padding."""
        return head_dim

    def plan(self, layout: Layout) -> Plan:
        tables = np.zeros((len(layout.tables), self.table_width(max(map(len, layout.tables)))), np.int64)
        for padded, blocks in zip(tables, layout.tables, strict=True):
            padded[: len(blocks)] = blocks
        tensors = integers(layout.slots), integers(tables), integers(layout.total)
        slots, table, lengths = tensors if layout.on_host else map(self.upload, tensors)
        chunks = tuple(pair for pair in zip(layout.new, layout.total, strict=True) if pair[0] > 1)
        return Plan(slots, table, lengths, chunks)

    def write_kv(self, kv: Kv, k: Tensor, v: Tensor, plan: Plan) -> None:
        kv[0].flatten(0, 1).index_copy_(0, plan.slots, k)
        kv[1].flatten(0, 1).index_copy_(0, plan.slots, v)

    def attend(self, q: Tensor, kv: Kv, plan: Plan) -> Tensor:
        """Causal attention of q [T, H, D] over each sequence's rows in the cache. Returns [T, H * D]."""
        decodes = len(plan.lengths) - len(plan.chunks)
        if not plan.chunks:
            return self.attend_decode(q, kv, plan.tables, plan.lengths)
        parts = []
        if decodes:
            parts.append(self.attend_decode(q[:decodes], kv, plan.tables[:decodes], plan.lengths[:decodes]))
        queries = q[decodes:].split([new for new, _ in plan.chunks])
        for query, table, (_, total) in zip(queries, plan.tables[decodes:], plan.chunks, strict=True):
            parts.append(self.attend_prefill(query, kv, table, total))
        return torch.cat(parts)

    def attend_decode(self, q: Tensor, kv: Kv, tables: Tensor, lengths: Tensor) -> Tensor:
        """One new row for each of B sequences."""
        batch, kv_heads, head_dim = len(q), kv.shape[-2], kv.shape[-1]
        rows = kv.index_select(1, tables.flatten()).view(2, batch, -1, kv_heads, head_dim)
        seen = torch.arange(rows.shape[2], device=q.device) < lengths[:, None]
        # The mask does not hide a NaN that another request left in the unused end of a block.
        k, v = rows.masked_fill_(~seen[:, :, None, None], 0).transpose(2, 3)
        # The heads that share a KV head go on the query axis, so keys are not copied for each head.
        grouped = q.reshape(batch, kv_heads, -1, head_dim)
        return F.scaled_dot_product_attention(grouped, k, v, seen[:, None, None]).flatten(1)

    def attend_prefill(self, q: Tensor, kv: Kv, table: Tensor, total: int) -> Tensor:
        """Attention for the last rows of one sequence of `total` rows."""
        blocks = table[: -(-total // self.block_size)]
        k, v = kv.index_select(1, blocks).flatten(1, 2)[:, None, :total].transpose(2, 3)
        mask = None
        if len(q) < total:
            mask = torch.ones(len(q), total, dtype=torch.bool, device=q.device).tril_(total - len(q))
        out = F.scaled_dot_product_attention(
            q.transpose(0, 1)[None], k, v, mask, is_causal=mask is None, enable_gqa=True
        )
        return out[0].transpose(0, 1).flatten(1)

    # Optional fast paths

    def fuse(self, blocks: list[DenseBlock]) -> BlocksOp | None:
        """All the blocks as one call, for a device with high call overhead and no graphs."""
        return None

    def fuse_predictor(self, parts: PredictorParts) -> PredictorOp | None:
        """All the passes of a code predictor as one call, for the same kind of device."""
        return None

    def fuse_text_step(self, parts: TextParts) -> TextStep | None:
        """A language model's whole decode step as one call, for the same kind of device."""
        return None

    def chooser(self) -> Chooser | None:
        """A replacement for the sampler, for a device where its many small operations are slow."""
        return None


def integers(values: ArrayLike) -> Tensor:
    """An int64 host tensor. For a step's short lists, it is several times faster than `torch.tensor`."""
    return torch.from_numpy(np.asarray(values, np.int64))
