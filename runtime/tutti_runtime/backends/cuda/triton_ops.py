"""A decoder's operations on our Triton kernels. Under Triton's interpreter they run on a CPU too."""

import torch
from torch import Tensor

from tutti_runtime.backends.base import Kv, Plan
from tutti_runtime.backends.cuda.packed_attention import PackedAttention
from tutti_runtime.backends.cuda.products import TritonProducts
from tutti_runtime.backends.cuda.triton_launcher import MIN_TILE, padded, tiles

# A decode step's contexts are split until there are about this many programs: a few for each SM.
_PROGRAMS = 512
_MAX_SPLITS = 32
_SWIGLU_TILE = 1024


class TritonBackend(TritonProducts, PackedAttention):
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
        self.launch(self._kernels.rms_norm, grid, *arguments, WIDTH=width, PADDED=padded(width))
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        width = gate_up.shape[-1] // 2
        out = gate_up.new_empty(*gate_up.shape[:-1], width)
        grid = out.numel() // width, tiles(width, _SWIGLU_TILE)
        self.launch(self._kernels.swiglu, grid, gate_up.contiguous(), out, WIDTH=width, TILE=_SWIGLU_TILE)
        return out

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q, k = _contiguous_rows(q), _contiguous_rows(k)
        rows, heads, size = q.shape
        arguments = q, k, cos.contiguous(), sin.contiguous(), q.stride(0), k.stride(0)
        sizes = {"HEADS": heads, "HALF": size // 2, "PADDED": padded(size // 2)}
        self.launch(self._kernels.rotate, (rows, heads + k.shape[1]), *arguments, **sizes, num_warps=1)
        return q, k

    def write_kv(self, kv: Kv, k: Tensor, v: Tensor, plan: Plan) -> None:
        k, v, width = _contiguous_rows(k), _contiguous_rows(v), k.shape[1] * k.shape[2]
        arguments = kv[0], kv[1], k, v, plan.slots, k.stride(0), v.stride(0)
        self.launch(self._kernels.write_kv, (len(k),), *arguments, WIDTH=width, PADDED=padded(width))

    def attend_decode(self, q: Tensor, kv: Kv, tables: Tensor, lengths: Tensor) -> Tensor:
        q = _contiguous_rows(q)
        (rows, heads, size), kv_heads = q.shape, kv.shape[-2]
        group, sizes = heads // kv_heads, {"SIZE": size, "PADDED": padded(size)}
        # Tiles shrink for wide heads and float32, to fit the shared memory of the smallest cards.
        tile = max(MIN_TILE, min(64, (16 << 10) // (padded(size) * q.itemsize)))
        longest = tiles(tables.shape[1] * self.block_size, tile)
        splits = min(tiles(_PROGRAMS, rows * kv_heads), longest, _MAX_SPLITS)
        parts = q.new_empty(rows, heads, splits, size, dtype=torch.float32)
        log_sums, out = parts.new_empty(rows, heads, splits), q.new_empty(rows, heads * size)
        self.launch(
            self._kernels.attend,
            (splits, kv_heads, rows),
            *(q, kv[0], kv[1], parts, log_sums, tables, lengths, q.stride(0), tables.shape[1], size**-0.5),
            **sizes | {"KV_HEADS": kv_heads, "GROUP": group, "BLOCK": self.block_size},
            QUERIES=padded(group),
            STEP=tile,
            num_stages=2,
        )
        arguments = parts, log_sums, out, splits
        self.launch(self._kernels.merge, (rows * heads,), *arguments, **sizes, MAX_PARTS=_MAX_SPLITS)
        return out


def _contiguous_rows(x: Tensor) -> Tensor:
    """[rows, heads, size] with each row contiguous. A slice of a fused QKV output already is."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
