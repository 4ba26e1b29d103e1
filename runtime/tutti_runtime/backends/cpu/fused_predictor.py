"""All the passes of a code predictor, with their sampling, in one call of the C kernels."""

import ctypes
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from tutti_runtime.backends.cpu.fused_blocks import FusedBlocks
from tutti_runtime.backends.cpu.matmul import Matmul, addresses, contiguous
from tutti_runtime.backends.cpu.structs import FLOAT_FORMATS
from tutti_runtime.backends.decoder_ops import PredictorParts, integers


class _Predictor(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("blocks", "heads", "norm", "cos", "sin", "table", "starts")),
        *((name, ctypes.c_long) for name in ("block_count", "passes", "table_format", "top_k")),
    )


class FusedPredictor:
    def __init__(
        self, kernels: ctypes.CDLL, blocks: FusedBlocks, parts: PredictorParts, new_kv: Callable[[], Tensor]
    ) -> None:
        """`new_kv` makes one block's KV cache, with room for the largest batch."""
        heads = cast(list[Matmul], parts.heads)
        table = parts.table if parts.table.dtype in FLOAT_FORMATS else parts.table.float()
        tensors = *map(contiguous, (parts.norm, *parts.angles)), table.contiguous(), integers(parts.starts)
        head_addresses, cache = integers([head.address for head in heads]), [new_kv() for _ in parts.blocks]
        sizes = len(parts.blocks), len(heads), FLOAT_FORMATS[table.dtype], parts.top_k
        pointers = map(Tensor.data_ptr, (head_addresses, *tensors))
        self._struct, self._caches = _Predictor(blocks.address, *pointers, *sizes), addresses(cache)
        self._owners = blocks, heads, head_addresses, tensors, cache  # What the addresses point at.
        self._predict, self._max_rows, self._hidden = kernels.predict_codes, parts.max_rows, len(parts.norm)
        self._codebook_size, self._first_codes = heads[0].layer.outputs, len(table) - parts.starts[0]

    def __call__(
        self, hidden: Tensor, first: Tensor, top_p: Tensor, noise: Tensor, logits: Tensor | None = None
    ) -> Tensor:
        """`logits` [passes, rows, codebook size] gets those of every head."""
        rows, passes, side = len(first), self._struct.passes, noise.shape[-1]
        found = hidden.shape, top_p.shape, noise.shape
        expected = (rows, self._hidden), (rows, 1), (rows, passes, 2, side)
        if found != expected or rows > self._max_rows or side * side < self._codebook_size:
            raise ValueError(f"A predictor for {self._max_rows} rows of {self._hidden} was given {found}.")
        if not all(0 <= code < self._first_codes for code in first.tolist()):
            raise IndexError(f"A code is outside the embedding's {self._first_codes} rows.")
        codes = torch.empty(rows, passes, dtype=torch.int64)
        tensors = contiguous(hidden), first.long().contiguous(), contiguous(top_p), contiguous(noise), codes
        pointers = *map(Tensor.data_ptr, tensors), None if logits is None else logits.data_ptr()
        self._predict(ctypes.byref(self._struct), self._caches, *pointers, side, rows)
        return codes
