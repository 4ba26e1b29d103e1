"""Runs a part of an ONNX graph with its large convolutions on a back end, and the rest in ONNX Runtime.

The graph is cut at each such convolution, so any operator may lie between them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnxruntime
import torch

from tutti.tensors import Array
from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.onnx_graph import nodes_for
from tutti_runtime.checkpoints.onnx_protos import ModelProto, NodeProto, TensorProto, array_of, attributes_of
from tutti_runtime.checkpoints.onnx_session import open_session

# A smaller convolution would not repay the cut.
_LEAST_WEIGHTS = 100_000
# Each piece has a thread pool of its own, and little work.
_MOST_PIECE_THREADS = 2


@dataclass(frozen=True)
class _Convolution:
    run: Op
    # Both have their channels last.
    source: str
    result: str


@dataclass(frozen=True)
class _Piece:
    session: onnxruntime.InferenceSession
    inputs: list[str]
    outputs: list[str]
    then: _Convolution | None
    # The values that are read after it.
    kept: set[str]


class HybridSession:
    def __init__(
        self,
        model: ModelProto,
        inputs: Mapping[str, int],
        outputs: Sequence[str],
        threads: int,
        backend: Backend | None,
    ) -> None:
        """`inputs` has each one's element type. With no `backend`, ONNX Runtime runs everything."""
        self._outputs, self._pieces = outputs, []
        # The element types of the inputs, and of all that the pieces give.
        self.types = dict(inputs)
        weights = {item.name: item for item in model.graph.initializer}
        constants, runs = _split(nodes_for(model.graph, outputs, inputs), inputs, weights, backend)
        reads = [{name for node in nodes for name in node.input} for nodes, _ in runs]
        threads = min(threads, _MOST_PIECE_THREADS) if runs[1:] else threads
        for number, (nodes, then) in enumerate(runs):
            kept = set(outputs).union(*reads[number + 1 :], [then.source] if then else [])
            taken = {name: kind for name, kind in self.types.items() if name in reads[number]}
            given = [name for node in nodes for name in node.output if name in kept]
            piece = _model_of(model, [*_needed(constants, reads[number]), *nodes], weights)
            session = open_session(piece, taken, given, threads)
            self.types |= {item.name: _element_type(item.type) for item in session.get_outputs()}
            self.types |= {then.result: TensorProto.FLOAT} if then else {}
            self._pieces.append(_Piece(session, list(taken), given, then, kept))

    def run(self, feed: Mapping[str, Array]) -> list[Array]:
        values = dict(feed)
        for piece in self._pieces:
            results = piece.session.run(piece.outputs, {name: values[name] for name in piece.inputs})
            values.update(zip(piece.outputs, results, strict=True))
            values = {name: value for name, value in values.items() if name in piece.kept}
            if then := piece.then:
                values[then.result] = then.run(torch.from_numpy(values[then.source]).mT).mT.numpy()
        return [values[name] for name in self._outputs]


_Run = tuple[list[NodeProto], _Convolution | None]


def _split(
    nodes: list[NodeProto],
    inputs: Mapping[str, int],
    weights: dict[str, TensorProto],
    backend: Backend | None,
) -> tuple[dict[str, NodeProto], list[_Run]]:
    """The nodes that depend on no input, by their outputs. And the others, as runs between convolutions."""
    varying, constants = set(inputs), dict[str, NodeProto]()
    runs: list[_Run] = []
    current: list[NodeProto] = []
    for node in nodes:
        if varying.isdisjoint(node.input):
            constants |= dict.fromkeys(node.output, node)
            continue
        varying.update(node.output)
        if backend and node.op_type == "Conv" and (convolve := _on_backend(node, weights, backend)):
            then = _Convolution(convolve, f"{node.output[0]}.source", f"{node.output[0]}.result")
            runs.append(([*current, _transposed(node.input[0], then.source)], then))
            current = [_transposed(then.result, node.output[0])]
        else:
            current.append(node)
    return constants, [*runs, (current, None)]


def _on_backend(node: NodeProto, weights: dict[str, TensorProto], backend: Backend) -> Op | None:
    """None unless it is a large, plain convolution over time, with several taps."""
    names = [name for name in node.input[1:] if name]
    if not all(name in weights and weights[name].data_type == TensorProto.FLOAT for name in names):
        return None
    shape = torch.Size(weights[names[0]].dims)
    if len(shape) != 3 or shape[2] == 1 or shape.numel() < _LEAST_WEIGHTS:
        return None
    options = attributes_of(node)
    (left, right), (dilation,) = options.get("pads", [0, 0]), options.get("dilations", [1])
    plain = {"strides": [1], "group": 1, "auto_pad": b"NOTSET"}
    if left != right or any(options.get(name, value) != value for name, value in plain.items()):
        return None
    weight, *bias = (torch.from_numpy(array_of(weights[name])) for name in names)
    return backend.conv1d(weight, bias[0] if bias else None, padding=left, dilation=dilation)


def _transposed(source: str, result: str) -> NodeProto:
    node = NodeProto(op_type="Transpose", input=[source], output=[result])
    node.attribute.add(name="perm", type="INTS", ints=[0, 2, 1])
    return node


def _needed(constants: dict[str, NodeProto], names: set[str]) -> list[NodeProto]:
    """The nodes that make the constants among `names`, in the order that they run."""
    needed = set(names)
    nodes = {}
    for name, node in reversed(constants.items()):
        if name in needed:
            nodes[id(node)] = node
            needed.update(node.input)
    return [*reversed(nodes.values())]


def _model_of(model: ModelProto, nodes: list[NodeProto], weights: dict[str, TensorProto]) -> ModelProto:
    piece = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    piece.graph.node.extend(nodes)
    used = {name for node in nodes for name in node.input}
    piece.graph.initializer.extend(item for name, item in weights.items() if name in used)
    return piece


def _element_type(described: str) -> int:
    """ONNX's number for a type that ONNX Runtime describes as "tensor(float)"."""
    return int(TensorProto.DataType.Value(described.removeprefix("tensor(")[:-1].upper()))
