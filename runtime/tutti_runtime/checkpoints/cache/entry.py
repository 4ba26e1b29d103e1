"""One file of the weight cache: the tensors, a JSON index, the index's size, and a checksum of all that."""

import ctypes
import json
import mmap
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from tutti_runtime.backends.packed_ops import PackedWeight

# For each matrix product, its weights.
Products = Sequence[Sequence[PackedWeight]]

_ALIGNMENT = 64
# Kernels may read this far past the end of a tensor.
_SLACK = 4096
# Linux keeps a file on huge pages only if it is written in whole, aligned ones.
_WRITTEN_AT_ONCE = 4 << 20
# Otherwise it keeps it in pieces of the size written, and reading a byte maps its whole piece.
_SMALL_PIECE_BYTES = 64 << 10
_NUMBER = struct.Struct("<Q")


class DamagedEntryError(Exception):
    pass


class Entry:
    """A file that is mapped and checked. The mapping lasts as long as any of its tensors."""

    def __init__(self, path: Path, key: str, huge_pages: bool = True) -> None:
        self.size = path.stat().st_size
        if self.size < _SLACK:
            raise DamagedEntryError
        try:
            # Unlike Python's mmap, it keeps no file descriptor, and a model has hundreds of entries.
            self._bytes = torch.from_file(str(path), shared=False, size=self.size, dtype=torch.uint8)
        except RuntimeError as error:
            raise OSError(str(error)) from error
        if huge_pages:
            self._advise("MADV_HUGEPAGE")
        data, checksum = self._bytes.numpy().data, _checksum(key)
        checksum.update(data[: -_NUMBER.size])
        if _NUMBER.pack(checksum.intdigest()) != data[-_NUMBER.size :]:
            raise DamagedEntryError
        end = self.size - 2 * _NUMBER.size
        index = json.loads(bytes(data[end - _NUMBER.unpack_from(data, end)[0] : end]))
        self.products: Products = [[self._weight(**weight) for weight in weights] for weights in index]

    def release(self) -> None:
        """Its pages leave this process. Each comes back when it is read."""
        self._advise("MADV_DONTNEED")

    def _weight(self, outputs: int, layout: dict[str, int], tensors: dict[str, Any]) -> PackedWeight:
        return PackedWeight(outputs, layout, {name: self._tensor(*place) for name, place in tensors.items()})

    def _tensor(self, start: int, stop: int, dtype: str, shape: list[int]) -> Tensor:
        return self._bytes[start:stop].view(getattr(torch, dtype)).view(shape)

    def _advise(self, name: str) -> None:
        if advice := getattr(mmap, name, None):
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(self._bytes.data_ptr()), ctypes.c_size_t(self.size), advice
            )


def entry_bytes(products: Products) -> int:
    """About the size of the file."""
    tensors = (x for weights in products for weight in weights for x in weight.tensors.values())
    return _SLACK + sum(tensor.nbytes + 3 * _ALIGNMENT for tensor in tensors)


def write_entry(file: IO[bytes], key: str, products: Products, huge_pages: bool = True) -> None:
    block = np.empty(_WRITTEN_AT_ONCE if huge_pages else _SMALL_PIECE_BYTES, np.uint8).data
    checksum, filled = _checksum(key), 0
    for piece in _pieces(products):
        while piece:
            count = min(len(piece), len(block) - filled)
            block[filled : filled + count] = piece[:count]
            piece, filled = piece[count:], filled + count
            if filled == len(block):
                checksum.update(block)
                file.write(block)
                filled = 0
    checksum.update(block[:filled])
    file.write(block[:filled])
    file.write(_NUMBER.pack(checksum.intdigest()))


def _pieces(products: Products) -> Iterator[memoryview]:
    """All of the file but its checksum."""
    index: list[list[object]] = [[] for _ in products]
    start = 0
    for weights, described in zip(products, index, strict=True):
        for weight in weights:
            places = {}
            for name, tensor in weight.tensors.items():
                dtype, padding = str(tensor.dtype).removeprefix("torch."), -tensor.nbytes % _ALIGNMENT
                places[name] = start, start + tensor.nbytes, dtype, tensor.shape
                yield tensor.contiguous().view(-1).view(torch.uint8).numpy().data
                yield memoryview(bytes(padding))
                start += tensor.nbytes + padding
            described.append({"outputs": weight.outputs, "layout": weight.layout, "tensors": places})
    text = json.dumps(index).encode()
    yield memoryview(bytes(_SLACK) + text + _NUMBER.pack(len(text)))


def _checksum(key: str) -> Any:
    """It begins with the key, so that a whole file under another's name counts as damaged too."""
    import xxhash  # Not at the top: `make check-gpu` runs without it.

    return xxhash.xxh3_64(key.encode())
