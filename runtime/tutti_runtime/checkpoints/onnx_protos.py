"""ONNX's protobuf messages, and their values.

`import onnx` imports ml_dtypes, which takes most of a second to register its types with numpy. So only the
package's generated file is run. protobuf gives the same classes to a later `import onnx`.
"""

import runpy
from importlib.metadata import distribution
from typing import TYPE_CHECKING, Any

import numpy as np

from tutti.tensors import Array

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto
else:
    _classes = runpy.run_path(str(distribution("onnx").locate_file("onnx/onnx_ml_pb2.py")))
    GraphProto, ModelProto, NodeProto, TensorProto = (
        _classes[f"{name}Proto"] for name in ("Graph", "Model", "Node", "Tensor")
    )

__all__ = [
    "PLAIN_DTYPES",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "TensorProto",
    "array_of",
    "attributes_of",
]

PLAIN_DTYPES: dict[int, str] = {TensorProto.FLOAT: "<f4", TensorProto.INT64: "<i8"}


def array_of(tensor: TensorProto) -> Array:
    """A new array. A weight that `read_model` left in its file is read from there."""
    if tensor.data_location == TensorProto.EXTERNAL:
        place = {entry.key: entry.value for entry in tensor.external_data}
        data = np.fromfile(place["location"], np.uint8, int(place["length"]), offset=int(place["offset"]))
    elif tensor.data_type in PLAIN_DTYPES and tensor.HasField("raw_data"):
        data = np.frombuffer(tensor.raw_data, np.uint8).copy()
    else:
        from onnx import numpy_helper  # No published Piper voice needs it.

        return numpy_helper.to_array(tensor).copy()
    return data.view(PLAIN_DTYPES[tensor.data_type]).reshape(tensor.dims)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """Each is a number, bytes, a message, or a list of one of those."""
    return {item.name: _value_of(item) for item in node.attribute}


def _value_of(attribute: Any) -> Any:
    kind = attribute.AttributeType.Name(attribute.type).lower()
    if kind.endswith("s"):
        return list(getattr(attribute, kind))
    # A single value's field is named by its first letter.
    return getattr(attribute, kind[0], None)
