"""Embeddings that the C kernels can read too."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.cpu.structs import FLOAT_FORMATS, Format, StoredWeight


class FloatEmbedding:
    def __init__(self, table: Tensor) -> None:
        self._table = table = table.contiguous()
        self.address, self.format, self.rows = table.data_ptr(), FLOAT_FORMATS[table.dtype], len(table)

    def __call__(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self._table).float()


class QuantizedEmbedding:
    def __init__(self, kernels: ctypes.CDLL, table: StoredWeight) -> None:
        self._table, self._look_up = table, kernels.look_up
        self.address, self.format, self.rows = ctypes.addressof(table), Format.INTEGERS, table.outputs

    def __call__(self, ids: Tensor) -> Tensor:
        ids, out = ids.long().contiguous(), torch.empty(*ids.shape, self._table.inputs)
        if self._look_up(self.address, ids.data_ptr(), ids.numel(), out.data_ptr()):
            raise IndexError(f"An id is outside the embedding's {self.rows} rows.")
        return out
