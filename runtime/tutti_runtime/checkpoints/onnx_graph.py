"""Reads and walks an ONNX graph, whose nodes come in the order that they run."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError, Message

from tutti.errors import SetupError
from tutti_runtime.checkpoints.onnx_outline import read_outline
from tutti_runtime.checkpoints.onnx_protos import GraphProto, ModelProto, NodeProto, TensorProto


class UnsupportedGraphError(Exception):
    """The message says what the graph has, as a clause."""


def read_model(path: Path, *, lazy: bool = False) -> ModelProto:
    """With `lazy`, large weights stay in the file until `array_of` or `open_session` reads them."""
    try:
        model, left = read_outline(path) if lazy else (ModelProto.FromString(path.read_bytes()), [])
    except (DecodeError, OSError) as error:
        raise SetupError(f"{path} cannot be read as an ONNX model. Download it again.") from error
    if need := next(external_dependencies(model), None):
        raise UnsupportedGraphError(f"its graph needs {need}")
    for tensor, offset, length in left:
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": path.absolute(), "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
    return model


def downstream(graph: GraphProto, sources: Iterable[str]) -> set[str]:
    """`sources`, and every value that depends on one of them."""
    reached = set(sources)
    for node in graph.node:
        if not reached.isdisjoint(node.input):
            reached.update(node.output)
    return reached


def nodes_for(graph: GraphProto, wanted: Iterable[str], given: Collection[str]) -> list[NodeProto]:
    """The nodes that compute `wanted` when the values `given` are known."""
    needed = set(wanted)
    nodes = []
    for node in reversed(graph.node):
        if any(name in needed and name not in given for name in node.output):
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1]


def external_dependencies(part: Message) -> Iterator[str]:
    """What a model or a part of it needs besides its own file and ONNX's standard operators."""
    if isinstance(part, TensorProto):
        if part.data_location == TensorProto.EXTERNAL:
            yield "weights in another file"
        return
    if isinstance(part, NodeProto) and part.domain not in ("", "ai.onnx"):
        yield f"the custom operator {part.op_type!r}"
    for field, value in part.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from external_dependencies(inner)
