"""Puts weights in the layouts that the kernels read: see kernels/float_matmul.h and quantized_layout.h."""

import ctypes
import dataclasses
import itertools
import math
import threading
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.cpu.structs import FLOAT_FORMATS, Format, Layer, StoredWeight, layer_of
from tutti_runtime.backends.cpu.torch_backend import shrink_exactly
from tutti_runtime.backends.packed_ops import PackedWeight
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight, QuantizedWeight

# The sizes of a piece, which is the inputs that share a scale when they are rounded.
_SHORT_PIECE, _PIECE = 16, 32
# About this many weights are packed at a time, so that a vocabulary is never in float32 all at once.
_PACKED_AT_ONCE = 1 << 22
# Those of kernels/winograd.h, but for infinity.
_WINOGRAD_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_MOST_GROUP_TAPS, _WIDE_LAYER = 5, 1 << 16
_INT16_WEIGHT_NORM = 64000
_ARENA_BYTES = 64 << 20


def pack_floats(kernels: ctypes.CDLL, weight: Tensor, *, in_bfloat16: bool) -> PackedWeight:
    """`weight` is [outputs, taps, inputs]. Unless `in_bfloat16`, it loses nothing."""
    (outputs, taps, inputs), width = weight.shape, kernels.panel_width()
    blocks = weight.split(_outputs_at_once(kernels, taps * inputs))
    dtype = torch.bfloat16 if in_bfloat16 else _smallest_dtype(kernels, blocks)
    form = Format.BFLOAT16_PAIRS if in_bfloat16 and kernels.multiplies_bfloat16() else FLOAT_FORMATS[dtype]
    packed = _allocated(kernels, outputs, {"format": form, "inputs": inputs, "taps": taps})
    rest = packed.tensors["weight"].view(dtype)
    for block in blocks:
        panels = _in_panels(F.pad(block.to(dtype), (0, 0, 0, 0, 0, -len(block) % width)), form, width)
        rest[: panels.numel()].view(panels.shape).copy_(panels)
        rest = rest[panels.numel() :]
    return packed


def pack_int16(kernels: ctypes.CDLL, weight: Tensor) -> PackedWeight:
    """Transforms and rounds a convolution's [outputs, taps, inputs]: see kernels/int16_convolution.h."""
    (outputs, taps, inputs), width = weight.shape, kernels.panel_width()
    # Two taps become eight weights. A wide layer has too few rows to repay reading those.
    groups = taps if taps == 2 and outputs * inputs > _WIDE_LAYER else -(-taps // _MOST_GROUP_TAPS)
    group = -(-taps // groups)
    transform, panels = _winograd_transform(group), []
    for block in weight.split(_outputs_at_once(kernels, len(transform) * groups * inputs)):
        block = F.pad(block.float(), (0, -inputs % width, 0, groups * group - taps, 0, -len(block) % width))
        rows = (transform @ block.unflatten(1, (groups, group))).transpose(1, 2).flatten(2)
        panels.append(_int16_panels(rows, width))
    layout = {"format": int(Format.INT16), "inputs": inputs, "taps": taps, "group": group}
    return PackedWeight(outputs, layout, {"weight": torch.cat(panels)})


def pack_int8(kernels: ctypes.CDLL, weight: Tensor) -> PackedWeight:
    """Rounds [outputs, inputs] to int8, with one scale for each output."""
    outputs, inputs = weight.shape
    blocks = map(_in_int8, weight.split(_outputs_at_once(kernels, inputs)))
    return _pack_blocks(kernels, outputs, blocks, rounds_inputs=True)


def pack_quantized(kernels: ctypes.CDLL, weight: QuantizedWeight, *, rounds_inputs: bool) -> PackedWeight:
    if weight.group % _SHORT_PIECE and weight.group < weight.inputs:  # No published checkpoint has such.
        return pack_floats(kernels, weight.dequantized()[:, None], in_bfloat16=False)
    step = _outputs_at_once(kernels, weight.inputs)
    blocks = (weight[start : start + step] for start in range(0, len(weight), step))
    if rounds_inputs and not isinstance(weight, IntegerWeight):
        # No CPU multiplies FP8. This is as small, and its error is a fifth of that which FP8 already has.
        blocks = (_fp8_in_int8(kernels, block) for block in blocks)
    return _pack_blocks(kernels, len(weight), blocks, rounds_inputs=rounds_inputs)


class _HugePages:
    """Stores weights one after another in large arenas. On small pages they are read more slowly."""

    def __init__(self) -> None:
        self._lock, self._free = threading.Lock(), torch.empty(0, dtype=torch.uint8)

    def copy_of(self, weight: Tensor) -> Tensor:
        size = weight.nbytes + -weight.nbytes % 64
        with self._lock:
            if size > len(self._free):
                # numpy asks the system for huge pages. Those that are never written cost nothing.
                piece = np.empty(max(size, _ARENA_BYTES) + 64, np.uint8)
                self._free = torch.from_numpy(piece[-piece.ctypes.data % 64 :])
            own, self._free = self._free[: weight.nbytes], self._free[size:]
        return own.view(weight.dtype).view(weight.shape).copy_(weight)


_huge_pages = _HugePages()


def on_huge_pages(weight: PackedWeight) -> PackedWeight:
    return dataclasses.replace(weight, tensors={k: _huge_pages.copy_of(v) for k, v in weight.tensors.items()})


def _outputs_at_once(kernels: ctypes.CDLL, inputs: int) -> int:
    width: int = kernels.panel_width()
    return width * max(1, _PACKED_AT_ONCE // (width * inputs))


def _allocated(kernels: ctypes.CDLL, outputs: int, layout: dict[str, int]) -> PackedWeight:
    layout = {name: int(value) for name, value in layout.items()}
    size = kernels.weight_bytes(ctypes.byref(Layer(outputs=outputs, **layout)))
    return PackedWeight(outputs, layout, {"weight": torch.empty(size, dtype=torch.uint8)})


def _smallest_dtype(kernels: ctypes.CDLL, blocks: tuple[Tensor, ...]) -> torch.dtype:
    candidates = (torch.bfloat16, torch.float16) if kernels.reads_float16() else (torch.bfloat16,)
    exact = (x for x in candidates if all(shrink_exactly(block, (x,)).dtype == x for block in blocks))
    return next(exact, torch.float32)


def _in_panels(weight: Tensor, form: Format, width: int) -> Tensor:
    if form == Format.BFLOAT16_PAIRS:
        whole_pieces = F.pad(weight, (0, -weight.shape[2] % _PIECE))
        return whole_pieces.reshape(len(weight) // width, width, -1, 2).transpose(1, 2)
    halves = weight.reshape(-1, 2, width // 2, weight[0].numel())
    return halves.permute((0, 3, 2, 1) if form == Format.BFLOAT16 else (0, 3, 1, 2))


def _winograd_transform(taps: int) -> Tensor:
    """[points, taps]. It evaluates the filter's polynomial at each point."""
    if taps == 1:
        return torch.ones(1, 1)
    rows = [
        [point**tap / math.prod(point - x for x in _WINOGRAD_POINTS if x != point) for tap in range(taps)]
        for point in _WINOGRAD_POINTS
    ]
    return torch.tensor([*rows, [0] * (taps - 1) + [1]])


def _int16_panels(rows: Tensor, width: int) -> Tensor:
    """[outputs, points, inputs] as bytes: for each panel and point, the scales and then the weights."""
    scales = torch.maximum(rows.norm(dim=2) / _INT16_WEIGHT_NORM, rows.abs().amax(2) / 32767).clamp(min=1e-30)
    levels, points = (rows / scales[:, :, None]).round_().to(torch.int16), rows.shape[1]
    pairs = levels.reshape(len(rows) // width, width, points, -1, 2, width // 2).permute(0, 2, 3, 5, 1, 4)
    parts = scales.reshape(-1, width, points).mT.contiguous(), pairs.flatten(2)
    return torch.cat(
        [part.flatten().view(torch.uint8).view(*part.shape[:2], -1) for part in parts], 2
    ).flatten()


def _in_int8(weight: Tensor) -> IntegerWeight:
    scales = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / 127
    values, inputs = (weight / scales).round_().to(torch.int8).view(torch.uint8).add_(128), weight.shape[1]
    return IntegerWeight(values=values, inputs=inputs, group=inputs, scales=scales, bits=8)


def _fp8_in_int8(kernels: ctypes.CDLL, weight: QuantizedWeight) -> IntegerWeight:
    scales = torch.empty(len(weight), -(-weight.inputs // _PIECE))
    values = torch.empty(len(weight), scales.shape[1] * _PIECE, dtype=torch.uint8)
    kernels.fp8_to_int8(ctypes.byref(StoredWeight(weight)), values.data_ptr(), scales.data_ptr())
    return IntegerWeight(
        values=values.add_(128), inputs=weight.inputs, group=_PIECE, scales=scales, order=weight.order, bits=8
    )


def _quantized_layout(weight: QuantizedWeight, rounds_inputs: bool) -> dict[str, int]:
    is_one_group, has_offsets = weight.group >= weight.inputs, weight.offsets is not None
    group = weight.inputs + -weight.inputs % _PIECE if is_one_group else weight.group
    bits, form = 8, Format.WIDENED_FP8
    if isinstance(weight, IntegerWeight):
        bits = {5: 6 if group % _PIECE else 5, 7: 8}.get(weight.bits, weight.bits)
        form = Format.INTEGERS if rounds_inputs else Format.WIDENED_INTEGERS
    piece = _SHORT_PIECE if bits == 6 or group % _PIECE else _PIECE
    if form == Format.INTEGERS and bits == 8 and is_one_group and not has_offsets:
        group = 0
    sizes = {"inputs": weight.inputs, "taps": 1, "bits": bits, "piece": piece, "group": group}
    return {"format": form, "has_offsets": has_offsets, **sizes}


def _pack_blocks(
    kernels: ctypes.CDLL, outputs: int, blocks: Iterator[QuantizedWeight], *, rounds_inputs: bool
) -> PackedWeight:
    """`blocks` are a weight's outputs in order. All but the last are whole panels."""
    first = next(blocks)
    packed = _allocated(kernels, outputs, _quantized_layout(first, rounds_inputs))
    if first.order is not None:
        packed.tensors["order"] = first.order.long().contiguous()
    layer = layer_of(packed)
    for block in itertools.chain([first], blocks):
        layer.outputs = len(block)
        kernels.pack_quantized(ctypes.byref(layer), ctypes.byref(StoredWeight(block)))
        layer.weight += kernels.weight_bytes(ctypes.byref(layer))
    return packed
