"""Attention to an encoder's keys, and a decoder's whole step: see encoder_attention.h and cross_blocks.h."""

import copy
import ctypes
from collections.abc import Sequence
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from tutti_runtime.backends.cpu.matmul import Matmul, as_rows, contiguous, strided
from tutti_runtime.backends.cross_attention import Sublayer, Text


class _Keys(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("packed", "bias")),
        *((name, ctypes.c_long) for name in ("items", "heads", "keys", "size", "is_int16")),
    )


class PackedKeys:
    """Attention of [B, heads, queries, D] to the keys and values that it was made from."""

    def __init__(self, kernels: ctypes.CDLL, k: Tensor, v: Tensor, is_int16: bool) -> None:
        if k.shape != v.shape:
            raise ValueError(f"Keys of {list(k.shape)} were given values of {list(v.shape)}.")
        self._kernels, self.shape = kernels, k.shape
        self._keys = _Keys(None, None, *k.shape, is_int16)
        self._packed = torch.empty(*k.shape[:2], kernels.packed_head_words(ctypes.byref(self._keys)))
        self._keys.packed = self._packed.data_ptr()
        k, v = as_rows(k), as_rows(v)
        kernels.pack_keys(ctypes.byref(self._keys), *strided(k), *strided(v))
        self._count(None)

    def counted(self, counts: Tensor | None) -> Self:
        """It shares the packed keys. A key that counts n times has log(n) added to its score."""
        other = copy.copy(self)
        other._count(counts)
        return other

    def _count(self, counts: Tensor | None) -> None:
        keys = self.shape[2]
        self._bias = np.full(keys + -keys % self._kernels.panel_width(), -np.inf, np.float32)
        with np.errstate(divide="ignore"):
            self._bias[:keys] = 0 if counts is None else np.log(counts.numpy())
        self._keys = _Keys.from_buffer_copy(self._keys)
        self._keys.bias = self._bias.ctypes.data
        self.struct = bytes(self._keys)

    def __call__(self, q: Tensor) -> Tensor:
        items, heads, queries, size = q.shape
        if self.shape != (items, heads, self.shape[2], size):
            raise ValueError(f"Keys of {list(self.shape)} were given queries of {list(q.shape)}.")
        rows, out = as_rows(q), torch.empty(items, queries, heads, size)
        self._kernels.attend_packed(self.struct, *strided(rows), out.data_ptr(), queries)
        return out.transpose(1, 2)


class FusedCrossBlocks:
    def __init__(self, kernels: ctypes.CDLL, sublayers: Sequence[Sublayer], heads: int, eps: float) -> None:
        norms = [(contiguous(part.norm_weight), contiguous(part.norm_bias)) for part in sublayers]
        self._owners = sublayers, norms  # They keep alive what the addresses point at.
        self._table = np.array(
            [
                (cast(Matmul, part.into).address, cast(Matmul, part.out).address, *map(Tensor.data_ptr, norm))
                for part, norm in zip(sublayers, norms, strict=True)
            ],
            np.uint64,
        ).tobytes()
        self._blocks, self._width = len(sublayers) // 3, len(sublayers[0].norm_weight)
        self._heads, self._eps, self._run = heads, eps, kernels.run_cross_blocks

    def __call__(self, x: Tensor, texts: Sequence[Text]) -> Tensor:
        x, rows, table = contiguous(x), 0, []
        keys = [np.frombuffer(self._keys_of(text), np.uint8) for text in texts]
        for text, own in zip(texts, keys, strict=True):
            sizes = *self._room_of(text), text.length, text.beams, text.count
            table.append((text.cache.data_ptr(), own.ctypes.data, *sizes, rows))
            rows += text.beams * text.count
        if x.shape != (rows, self._width):
            raise ValueError(f"A step of {rows} rows of {self._width} was given {list(x.shape)}.")
        step = np.array(table, np.uint64).tobytes(), len(texts), x.data_ptr(), rows
        self._run(self._table, self._blocks, *step, self._heads, self._eps)
        return x

    def _keys_of(self, text: Text) -> bytes:
        keys = cast(Sequence[PackedKeys], text.cross_attention)
        if len(keys) != self._blocks or keys[0].shape[1::2] != (self._heads, self._width // self._heads):
            raise ValueError(f"{self._blocks} blocks were given {len(keys)} of {list(keys[0].shape)}.")
        return b"".join(each.struct for each in keys)

    def _room_of(self, text: Text) -> tuple[int, int]:
        cache, end = text.cache, text.length + text.count
        _, _, beams, _, room, _ = cache.shape
        fits = cache.shape == (self._blocks, 3, beams, self._heads, room, self._width // self._heads)
        if not fits or contiguous(cache) is not cache or text.beams > beams or not text.count <= end <= room:
            raise ValueError(f"A cache of {list(cache.shape)} cannot hold {text.beams} texts of {end}.")
        return beams, room
