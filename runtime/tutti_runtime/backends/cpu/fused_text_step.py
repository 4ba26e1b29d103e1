"""A language model's decode step in one call of the C kernels, with no call of torch.

The weights have just passed through the CPU's caches, so each call of torch would take tens of microseconds.
"""

import ctypes
from array import array
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from tutti_runtime.backends.cpu.embedding import FloatEmbedding, QuantizedEmbedding
from tutti_runtime.backends.cpu.fused_blocks import FusedBlocks
from tutti_runtime.backends.cpu.matmul import Matmul, addresses
from tutti_runtime.backends.decoder_ops import TextParts, TextRow

# Rotary angles are computed for this many positions at a time, when one of them is first needed.
_ANGLE_ROWS = 256


class _TextModel(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("blocks", "caches", "norm", "head", "logits", "table")),
        *((name, ctypes.c_long) for name in ("table_format", "block_count")),
    )


class FusedTextStep:
    def __init__(self, kernels: ctypes.CDLL, parts: TextParts) -> None:
        table, head = cast(FloatEmbedding | QuantizedEmbedding, parts.embedding), cast(Matmul, parts.head)
        if parts.logits.shape[-1] != head.layer.outputs:
            raise ValueError(f"A head of {head.layer.outputs} outputs was given {list(parts.logits.shape)}.")
        self._parts, self._caches = parts, addresses(parts.cache)
        pointers = (
            cast(FusedBlocks, parts.blocks).address,
            ctypes.addressof(self._caches),
            parts.norm.data_ptr(),
        )
        pointers_after = head.address, parts.logits.data_ptr(), table.address
        self._model = _TextModel(*pointers, *pointers_after, table.format, len(parts.cache))
        self._address, self._run = ctypes.addressof(self._model), kernels.run_text_step
        self._vocabulary, self._max_rows = table.rows, len(parts.logits)
        self._angle_tables: list[Tensor] = []
        self._angles: list[int] = []  # The address for each position.

    def __call__(self, rows: Sequence[TextRow]) -> None:
        if len(rows) > self._max_rows:
            raise ValueError(f"A step of {self._max_rows} rows was given {len(rows)}.")
        fields, tables, last, start = array("q"), array("q"), None, 0
        for token, position, blocks in rows:
            if not 0 <= token < self._vocabulary:
                raise IndexError(f"An id is outside the embedding's {self._vocabulary} rows.")
            if blocks is not last:
                last, start = blocks, len(tables)
                tables.fromlist(blocks)
            while position >= len(self._angles):
                self._add_angles()
            fields.fromlist([token, position, start, self._angles[position]])
        self._run(self._address, fields.buffer_info()[0], tables.buffer_info()[0], len(rows))

    def _add_angles(self) -> None:
        positions = torch.arange(len(self._angles), len(self._angles) + _ANGLE_ROWS)
        self._angle_tables.append(table := torch.cat(self._parts.rotary(positions), dim=1))
        self._angles += range(table.data_ptr(), table.data_ptr() + table.nbytes, table[0].nbytes)
