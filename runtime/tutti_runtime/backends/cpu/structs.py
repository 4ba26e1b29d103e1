"""Weights as the C kernels see them: see kernels/layer.h and stored_weight.h."""

import ctypes
import enum

import torch

from tutti_runtime.backends.packed_ops import PackedWeight
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight, QuantizedWeight

Format = enum.IntEnum(
    "Format",
    "FLOAT32 BFLOAT16 FLOAT16 BFLOAT16_PAIRS INTEGERS WIDENED_INTEGERS WIDENED_FP8 JOINED INT16",
    start=0,
)
FLOAT_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.bfloat16: Format.BFLOAT16,
    torch.float16: Format.FLOAT16,
}


class Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "order")),
        *((name, ctypes.c_long) for name in ("format", "inputs", "outputs")),
        *((name, ctypes.c_long) for name in ("bits", "piece", "group", "has_offsets")),
        *((name, ctypes.c_long) for name in ("taps", "dilation", "padding")),
        ("slope", ctypes.c_double),
        ("gelu", ctypes.c_long),
        ("parts", ctypes.c_void_p),
        ("part_count", ctypes.c_long),
    )


def layer_of(weight: PackedWeight) -> Layer:
    """It points into the weight's tensors, which must outlive it."""
    pointers = {name: tensor.data_ptr() for name, tensor in weight.tensors.items()}
    return Layer(outputs=weight.outputs, dilation=1, slope=1.0, **pointers, **weight.layout)


class StoredWeight(ctypes.Structure):
    """A weight that is not packed. Its scales are converted to `scale_dtype`, and nothing else is copied."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "scales", "offsets", "order")),
        *((name, ctypes.c_long) for name in ("scale_format", "is_fp8", "bits")),
        *((name, ctypes.c_long) for name in ("outputs", "row_bytes", "inputs", "group")),
    )

    def __init__(self, weight: QuantizedWeight, scale_dtype: torch.dtype = torch.float32) -> None:
        bits = weight.bits if isinstance(weight, IntegerWeight) else 8
        _check_shapes(weight, bits)
        floats = (None if x is None else x.to(scale_dtype) for x in (weight.scales, weight.offsets))
        tensors = weight.values, *floats, None if weight.order is None else weight.order.long()
        self._owners = [None if x is None else x.contiguous() for x in tensors]
        pointers = (None if x is None else x.data_ptr() for x in self._owners)
        kind = FLOAT_FORMATS[scale_dtype], not isinstance(weight, IntegerWeight), bits
        super().__init__(*pointers, *kind, *weight.values.shape, weight.inputs, weight.group)


def _check_shapes(weight: QuantizedWeight, bits: int) -> None:
    """The kernels take raw addresses, so a wrong size would end the process."""
    groups, order = (len(weight), -(-weight.inputs // weight.group)), weight.order
    has_values = (
        weight.values.itemsize == 1 and weight.values.shape[1] * (2 if bits == 4 else 1) >= weight.inputs
    )
    if not has_values or any(x is not None and x.shape != groups for x in (weight.scales, weight.offsets)):
        found = {name: list(tensor.shape) for name, tensor in weight.by_output().items()}
        raise ValueError(f"A weight of {weight.inputs} inputs in groups of {weight.group} has {found}.")
    if order is not None and (len(order) != weight.inputs or order.min() < 0 or order.max() >= len(order)):
        raise ValueError(f"The order of a weight's inputs does not name its {weight.inputs} inputs.")
