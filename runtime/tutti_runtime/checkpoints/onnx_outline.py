"""Parses an ONNX file without its weights, since each stage needs only a part of them.

protobuf parses only whole messages, which would hold all weights twice. So this walks the wire format.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError, Message

from tutti_runtime.checkpoints.onnx_protos import PLAIN_DTYPES, ModelProto, TensorProto

# The numbers of the fields ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
# Protobuf's wire types.
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# Smaller tensors may be shapes, which ONNX Runtime must find in the graph itself.
_MIN_LEFT_BYTES = 4096


def read_outline(path: Path) -> tuple[ModelProto, list[tuple[TensorProto, int, int]]]:
    """The model, and each initializer that lacks its data, with the offset and length of that."""
    model, left = ModelProto(), []
    with path.open("rb") as file:
        for graph_end in _merge_all_but(model, _GRAPH, file, os.fstat(file.fileno()).st_size):
            for tensor_end in _merge_all_but(model.graph, _INITIALIZER, file, graph_end):
                tensor = model.graph.initializer.add()
                for data_end in _merge_all_but(tensor, _RAW_DATA, file, tensor_end):
                    length = data_end - file.tell()
                    if length < _MIN_LEFT_BYTES or tensor.data_type not in PLAIN_DTYPES:
                        tensor.raw_data = file.read(length)
                    else:
                        left.append((tensor, file.tell(), length))
    return model, left


def _merge_all_but(message: Message, number: int, file: BinaryIO, end: int) -> Iterator[int]:
    """Parses the file up to `end`. At each field `number` it stands at the content, and yields its end."""
    while (start := file.tell()) < end:
        field, kind = divmod(_varint(file), 8)
        size = _varint(file) if kind in (_VARINT, _SIZED) else _FIXED_BYTES.get(kind, end)
        stop = file.tell() + (0 if kind == _VARINT else size)
        if stop > end:
            raise DecodeError("A field is longer than its message.")
        if (field, kind) == (number, _SIZED):
            yield stop
            file.seek(stop)
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("A number does not end.")
