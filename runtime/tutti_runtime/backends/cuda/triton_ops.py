"""A decoder's operations on our Triton kernels. Under Triton's interpreter they run on a CPU too."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, GroupedOp, Kv, Layout, Plan

# The shortest side that Triton's matrix product accepts.
_MIN_TILE = 16
# A decode step's contexts are split until there are about this many programs: a few for each SM.
_PROGRAMS = 512
_MAX_SPLITS = 32
_SWIGLU_TILE = 1024


@dataclass(frozen=True)
class RaggedPlan(Plan):
    # [B + 1]: where each sequence's rows begin. None in a decode step.
    starts: Tensor | None


class TritonBackend(Backend):
    @functools.cached_property
    def _kernels(self) -> Any:
        import tutti_runtime.backends.cuda.triton_kernels as kernels  # Triton is optional.

        return kernels

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)

    def plan(self, layout: Layout) -> RaggedPlan:
        plan, starts = super().plan(layout), None
        if plan.chunks:
            starts = self.upload(torch.tensor([0, *itertools.accumulate(layout.new)]))
        return RaggedPlan(**vars(plan), starts=starts)

    def grouped_linear(self, weights: Tensor) -> GroupedOp:
        """On most cards and dtypes torch's version reads `ends` on the host, which a graph cannot do."""
        weights = self.place(weights).contiguous()
        experts, outputs, inputs = weights.shape
        sizes = {"EXPERTS": experts, "PADDED": _padded(experts), "INPUTS": inputs, "OUTPUTS": outputs}
        sizes |= {"COLUMNS": 64, "STEP": 128 // weights.itemsize}

        def multiply(x: Tensor, ends: Tensor) -> Tensor:
            out = x.new_empty(len(x), outputs)
            rows = _MIN_TILE if len(x) <= _MIN_TILE * experts else 64
            # However the rows are routed, each expert has at most one tile that is not full.
            grid = min(len(x), len(x) // rows + experts), _tiles(outputs, sizes["COLUMNS"])
            arguments = x.contiguous(), weights, ends, out
            self.launch(self._kernels.grouped_product, grid, *arguments, ROWS=rows, **sizes)
            return out

        return multiply

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x.new_empty(x.shape)
        return self._norm(x, residual.contiguous(), total, weight, eps), total

    def _norm(
        self, x: Tensor, residual: Tensor | None, total: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        out, width = x.new_empty(x.shape), x.shape[-1]
        grid, arguments = (x.numel() // width,), (x.contiguous(), residual, total, out, weight, eps)
        self.launch(self._kernels.rms_norm, grid, *arguments, WIDTH=width, PADDED=_padded(width))
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        width = gate_up.shape[-1] // 2
        out = gate_up.new_empty(*gate_up.shape[:-1], width)
        grid = out.numel() // width, _tiles(width, _SWIGLU_TILE)
        self.launch(self._kernels.swiglu, grid, gate_up.contiguous(), out, WIDTH=width, TILE=_SWIGLU_TILE)
        return out

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q, k = _contiguous_rows(q), _contiguous_rows(k)
        rows, heads, size = q.shape
        arguments = q, k, cos.contiguous(), sin.contiguous(), q.stride(0), k.stride(0)
        sizes = {"HEADS": heads, "HALF": size // 2, "PADDED": _padded(size // 2)}
        self.launch(self._kernels.rotate, (rows, heads + k.shape[1]), *arguments, **sizes, num_warps=1)
        return q, k

    def write_kv(self, kv: Kv, k: Tensor, v: Tensor, plan: Plan) -> None:
        k, v, width = _contiguous_rows(k), _contiguous_rows(v), k.shape[1] * k.shape[2]
        arguments = kv[0], kv[1], k, v, plan.slots, k.stride(0), v.stride(0)
        self.launch(self._kernels.write_kv, (len(k),), *arguments, WIDTH=width, PADDED=_padded(width))

    def attend(self, q: Tensor, kv: Kv, plan: Plan) -> Tensor:
        assert isinstance(plan, RaggedPlan)
        q = _contiguous_rows(q)
        (rows, heads, size), kv_heads = q.shape, kv.shape[-2]
        out, group = q.new_empty(rows, heads * size), heads // kv_heads
        decodes = len(plan.lengths) - len(plan.chunks)
        # Tiles shrink for wide heads and float32, to fit the 99 kB of shared memory of the smallest cards.
        tile = max(_MIN_TILE, min(64, (16 << 10) // (_padded(size) * q.itemsize)))
        sizes = {"SIZE": size, "PADDED": _padded(size)}

        def run(parts: int, sequences: range, queries: int, into: Tensor, log_sums: Tensor | None) -> None:
            self.launch(
                self._kernels.attend,
                (parts, kv_heads, len(sequences)),
                *(q, kv[0], kv[1], into, log_sums, plan.tables, plan.lengths),
                *(plan.starts if log_sums is None else None, q.stride(0), plan.tables.shape[1]),
                *(sequences.start, size**-0.5),
                **sizes | {"KV_HEADS": kv_heads, "GROUP": group, "BLOCK": self.block_size},
                QUERIES=queries,
                STEP=tile,
                num_stages=2,
            )

        if decodes:
            longest = _tiles(plan.tables.shape[1] * self.block_size, tile)
            splits = min(_tiles(_PROGRAMS, decodes * kv_heads), longest, _MAX_SPLITS)
            parts = q.new_empty(decodes, heads, splits, size, dtype=torch.float32)
            log_sums = parts.new_empty(decodes, heads, splits)
            run(splits, range(decodes), _padded(group), parts, log_sums)
            arguments = parts, log_sums, out, splits
            self.launch(self._kernels.merge, (decodes * heads,), *arguments, **sizes, MAX_PARTS=_MAX_SPLITS)
        if plan.chunks:
            queries = max(new for new, _ in plan.chunks) * group
            run(_tiles(queries, tile), range(decodes, len(plan.lengths)), tile, out, None)
        return out


def _padded(size: int) -> int:
    return max(_MIN_TILE, 1 << (size - 1).bit_length())


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _contiguous_rows(x: Tensor) -> Tensor:
    """[rows, heads, size] with each row contiguous. A slice of a fused QKV output already is."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
