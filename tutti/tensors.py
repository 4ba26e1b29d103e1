"""Converts arrays to and from the protobuf message `Tensor`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tutti.errors import InvalidRequestError
from tutti.v1 import tensor_pb2
from tutti.v1.tensor_pb2 import DataType, Tensor

Array = NDArray[Any]

# Names of the tensors that any thinker can send to a talker, besides its hidden states.
TOKEN_IDS = "token_ids"  # int32 [rows, 1]
POSITIONS = "positions"  # float32 [rows, 3]: rotary positions (time, height, width). Zero at lead tokens.

_NAMES: dict[DataType.ValueType, str] = {
    tensor_pb2.DATA_TYPE_FLOAT32: "float32",
    tensor_pb2.DATA_TYPE_FLOAT16: "float16",
    tensor_pb2.DATA_TYPE_BFLOAT16: "bfloat16",
    tensor_pb2.DATA_TYPE_INT64: "int64",
    tensor_pb2.DATA_TYPE_INT32: "int32",
    tensor_pb2.DATA_TYPE_INT16: "int16",
    tensor_pb2.DATA_TYPE_UINT8: "uint8",
    tensor_pb2.DATA_TYPE_BOOL: "bool",
}
_WIRE_TYPES = {name: wire for wire, name in _NAMES.items()}
_MAX_AXES = 8


def wire_type(name: str) -> DataType.ValueType:
    """The protobuf `DataType` for a name such as "bfloat16"."""
    if name not in _WIRE_TYPES:
        raise ValueError(f"A tensor cannot travel as {name}. Cast it to one of {', '.join(_WIRE_TYPES)}.")
    return _WIRE_TYPES[name]


def numpy_type(wire: DataType.ValueType) -> np.dtype[Any]:
    if wire == tensor_pb2.DATA_TYPE_BFLOAT16:
        import ml_dtypes  # Stages hand bfloat16 straight to torch, and so run without it.

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(_name(wire)).newbyteorder("<")


def is_float(wire: DataType.ValueType) -> bool:
    return "float" in _name(wire)


def _name(wire: DataType.ValueType) -> str:
    if wire not in _NAMES:
        raise InvalidRequestError(f"A tensor has the unknown dtype {wire}. Use a value of tutti.v1.DataType.")
    return _NAMES[wire]


def encode(array: Array) -> Tensor:
    wire = wire_type(array.dtype.name)
    return Tensor(dtype=wire, shape=array.shape, data=array.astype(numpy_type(wire), copy=False).tobytes())


def decode(tensor: Tensor) -> Array:
    """A read-only array over the tensor's bytes."""
    dtype, shape, data = numpy_type(tensor.dtype), tuple(tensor.shape), tensor.data
    if len(shape) > _MAX_AXES:
        raise InvalidRequestError(f"A tensor has {len(shape)} axes. The most is {_MAX_AXES}.")
    expected = math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise InvalidRequestError(
            f"A {dtype.name} tensor of shape {list(shape)} needs {expected} bytes, but has {len(data)}."
        )
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError:  # With one axis of length 0, the others can be huge and pass the check above.
        raise InvalidRequestError(f"A tensor cannot be {list(shape)}. Correct its shape.") from None
