"""ggml's block types as grouped integers. Every type in `BLOCK_TYPES` converts without rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, Q4_K

Array = np.ndarray[Any, Any]
# `IntegerWeight`'s values, scales and offsets (if it has any), each in order and in any shape.
Fields = tuple[Array, ...]


class BlockType(NamedTuple):
    bits: int
    group: int
    # From uint8 [blocks, bytes of a block].
    convert: Callable[[Array], Fields]


def _bytes(blocks: Array, start: int, count: int) -> Array:
    """A copy of those bytes of each block. As one item, numpy copies them several times faster."""
    return blocks[:, start : start + count].view(f"V{count}").copy().view(np.uint8)


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].view(np.float16)


def _float(blocks: Array, start: int) -> Array:
    return _half(blocks, start).astype(np.float32)


def _unpacked(packed: Array, bits: int, run: int) -> Array:
    """A byte for each value. ggml fills the lowest bits of `run` bytes first, and then the next bits."""
    mask, item = (1 << bits) - 1, f"V{run}"
    planes = [((packed >> shift) & mask).view(item) for shift in range(0, 8, bits)]
    return np.stack(planes, axis=-1).view(np.uint8).reshape(len(packed), -1)


def _in_pairs(values: Array) -> Array:
    """From a byte for each value to `IntegerWeight`'s two in a byte."""
    pairs = values.view(np.uint16)
    return np.asarray(pairs | pairs >> 4).astype(np.uint8)


def _repacked(packed: Array, run: int) -> Array:
    """`_in_pairs(_unpacked(packed, 4, run))`, in half the time. Most weights of most files come this way."""
    pairs, item = packed.view(np.uint16), f"V{run // 2}"
    swapped = (pairs >> 4 ^ pairs) & 0xF0
    pairs = pairs ^ swapped * 0x11  # The first byte now has both low halves, and the second both high ones.
    halves = [half.astype(np.uint8).view(item) for half in (pairs, pairs >> 8)]
    return np.stack(halves, axis=-1).view(np.uint8)


def _five_bits(blocks: Array, start: int) -> Array:
    high = np.unpackbits(_bytes(blocks, start, 4), axis=1, bitorder="little")
    return np.asarray(_unpacked(_bytes(blocks, start + 4, 16), 4, 16) | high * 16)


def _q4_0(blocks: Array) -> Fields:
    return _repacked(_bytes(blocks, 2, 16), 16), _half(blocks, 0)


def _q4_1(blocks: Array) -> Fields:
    scales = _float(blocks, 0)
    return _repacked(_bytes(blocks, 4, 16), 16), scales, 8 * scales + _float(blocks, 2)


def _q5_0(blocks: Array) -> Fields:
    return _five_bits(blocks, 2), _half(blocks, 0)


def _q5_1(blocks: Array) -> Fields:
    scales = _float(blocks, 0)
    return _five_bits(blocks, 4), scales, 16 * scales + _float(blocks, 2)


def _q8_0(blocks: Array) -> Fields:
    return _bytes(blocks, 2, 32) ^ 128, _half(blocks, 0)


def _q2_k(blocks: Array) -> Fields:
    both = _bytes(blocks, 0, 16)
    values = _in_pairs(_unpacked(_bytes(blocks, 16, 64), 2, 32) + 8)
    return values, _float(blocks, 80) * (both & 15), -_float(blocks, 82) * (both >> 4)


def _q3_k(blocks: Array) -> Fields:
    values = _unpacked(_bytes(blocks, 32, 64), 2, 32) | _unpacked(_bytes(blocks, 0, 32), 1, 32) * 4
    steps = _unpacked(_bytes(blocks, 96, 8), 4, 8) | _unpacked(_bytes(blocks, 104, 4), 2, 4) * 16
    return _in_pairs(values + 4), _float(blocks, 108) * (steps.view(np.int8) - 32)


def _k_scales(blocks: Array, middle: int) -> Fields:
    """Q4_K's and Q5_K's. Their values count from 0, and `IntegerWeight`'s levels from `middle`."""
    steps, minimums = Q4_K.get_scale_min(_bytes(blocks, 4, 12))
    scales = _float(blocks, 0) * steps
    return scales, middle * scales - _float(blocks, 2) * minimums


def _q4_k(blocks: Array) -> Fields:
    return _repacked(_bytes(blocks, 16, 128), 32), *_k_scales(blocks, 8)


def _q5_k(blocks: Array) -> Fields:
    values = _unpacked(_bytes(blocks, 48, 128), 4, 32) | _unpacked(_bytes(blocks, 16, 32), 1, 32) * 16
    return values, *_k_scales(blocks, 16)


def _q6_k(blocks: Array) -> Fields:
    values = _unpacked(_bytes(blocks, 0, 128), 4, 64) | _unpacked(_bytes(blocks, 128, 64), 2, 32) * 16
    return values, _float(blocks, 208) * _bytes(blocks, 192, 16).view(np.int8)


def _looked_up(packed: Array) -> Array:
    """IQ4's four bits choose one of 16 unevenly spaced 8-bit integers."""
    table: Array = (np.array(IQ4_NL.kvalues) + 128).astype(np.uint8)
    return table.take(_unpacked(packed, 4, 16))


def _iq4_nl(blocks: Array) -> Fields:
    return _looked_up(_bytes(blocks, 2, 16)), _half(blocks, 0)


def _iq4_xs(blocks: Array) -> Fields:
    steps = _unpacked(_bytes(blocks, 4, 4), 4, 1) | _unpacked(_bytes(blocks, 2, 2), 2, 1) * 16
    return _looked_up(_bytes(blocks, 8, 128)), _float(blocks, 0) * (steps.view(np.int8) - 32)


BLOCK_TYPES = {
    Type.Q4_0: BlockType(4, 32, _q4_0),
    Type.Q4_1: BlockType(4, 32, _q4_1),
    Type.Q5_0: BlockType(5, 32, _q5_0),
    Type.Q5_1: BlockType(5, 32, _q5_1),
    Type.Q8_0: BlockType(8, 32, _q8_0),
    Type.Q2_K: BlockType(4, 16, _q2_k),
    Type.Q3_K: BlockType(4, 16, _q3_k),
    Type.Q4_K: BlockType(4, 32, _q4_k),
    Type.Q5_K: BlockType(5, 32, _q5_k),
    Type.Q6_K: BlockType(6, 16, _q6_k),
    Type.IQ4_NL: BlockType(8, 32, _iq4_nl),
    Type.IQ4_XS: BlockType(8, 32, _iq4_xs),
}
