"""A convolutional decoder's ONNX nodes, as steps that run on a back end."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_code2wav.layers.conv_decoder import Step
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError, downstream, nodes_for
from tutti_runtime.checkpoints.onnx_protos import GraphProto, NodeProto, TensorProto, array_of, attributes_of

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Tanh": torch.tanh,
    "Relu": torch.relu,
    "Identity": lambda x: x,
}


def read_steps(
    graph: GraphProto, source: str, known: dict[str, Tensor], backend: Backend
) -> tuple[list[Step], dict[str, Tensor]]:
    """The steps from `source` to the graph's first output, and the fixed values that they read.

    Whatever does not depend on `source` is computed here, once, from the weights and the `known` inputs.
    """
    nodes = nodes_for(graph, [graph.output[0].name], {source})
    used = {name for node in nodes for name in node.input}
    fixed = known | {item.name: _tensor(item) for item in graph.initializer if item.name in used}
    varying = downstream(graph, [source])
    computed = []
    for node in nodes:
        if any(name and name not in varying and name not in fixed for name in node.input):
            raise UnsupportedGraphError(
                f"its decoder reads more than the latent and the speaker ({node.name})"
            )
        if node.output[0] not in varying:
            fixed[node.output[0]] = _fold_constant(node, [fixed[name] for name in node.input if name])
        elif node is not nodes[-1] or node.op_type not in ("Unsqueeze", "Squeeze"):  # A last reshape.
            computed.append(node)
    steps = _steps(computed, fixed, backend)
    read = {name for step in steps for name in step.inputs}
    return steps, {name: backend.place(value) for name, value in fixed.items() if name in read}


def _tensor(proto: TensorProto) -> Tensor:
    return torch.from_numpy(array_of(proto))


def _unknown(node: NodeProto) -> UnsupportedGraphError:
    return UnsupportedGraphError(f"its decoder has a kind of {node.op_type} node that Tutti does not run")


def _fold_constant(node: NodeProto, inputs: list[Tensor]) -> Tensor:
    """Constants, and the path from a speaker's id to the decoder's bias for that speaker."""
    attributes = attributes_of(node)
    match node.op_type, inputs:
        case "Constant", [] if "value" in attributes:
            return _tensor(attributes["value"])
        case "Gather", [table, index] if attributes.get("axis", 0) == 0:
            return table[index]
        case "Unsqueeze", [value, axes] if axes.numel() == 1:
            return value.unsqueeze(int(axes))
        case "Conv", [value, weight, *bias] if weight.shape[1:] == (value.shape[1], 1):
            return F.conv1d(value, weight, bias[0] if bias else None)
        case kind, _ if kind in _ELEMENTWISE:
            return _ELEMENTWISE[kind](*inputs)
    raise _unknown(node)


def _steps(nodes: list[NodeProto], fixed: dict[str, Tensor], backend: Backend) -> list[Step]:
    """A convolution is fused with the leaky ReLU before it and the additions after it, for speed."""
    readers = Counter(name for node in nodes for name in node.input)
    leaky_relus = {node.output[0]: node for node in nodes if node.op_type == "LeakyRelu"}
    steps: list[Step] = []
    sum_so_far = ""
    for node in nodes:
        if node.op_type in ("Conv", "ConvTranspose"):
            step, before = _convolution(node, fixed, backend), leaky_relus.get(node.input[0])
            run = backend.leaky_residual(step.run, _slope(before) if before else 1)
            steps.append(replace(step, run=run, inputs=((before or node).input[0],)))
        elif node.op_type == "Add" and sum_so_far in node.input and readers[sum_so_far] == 1:
            others = (name for name in node.input if name != sum_so_far)
            steps[-1] = replace(steps[-1], inputs=(*steps[-1].inputs, *others), output=node.output[0])
        else:
            steps.append(_step(node))
            sum_so_far = ""
            continue
        # A step's inputs must all have one rate, so an upsampling is fused with no addition.
        sum_so_far = node.output[0] if steps[-1].stride == 1 else ""
    read = {name for step in steps for name in step.inputs}
    return [step for step in steps if step.output in read or step is steps[-1]]


def _slope(node: NodeProto) -> float:
    return float(attributes_of(node).get("alpha", 0.01))


def _step(node: NodeProto) -> Step:
    if node.op_type == "LeakyRelu":
        run = functools.partial(F.leaky_relu, negative_slope=_slope(node))
        return Step(run, tuple(node.input), node.output[0])
    if node.op_type in _ELEMENTWISE:
        return Step(_ELEMENTWISE[node.op_type], tuple(node.input), node.output[0])
    raise _unknown(node)


def _convolution(node: NodeProto, fixed: dict[str, Tensor], backend: Backend) -> Step:
    """Only the centred kind, whose output is exactly `stride` times as long as its input."""
    source, *names = filter(None, node.input)
    attributes = attributes_of(node)
    if not all(name in fixed for name in names) or fixed[names[0]].dim() != 3:
        raise _unknown(node)
    weight, bias = fixed[names[0]], fixed[names[1]] if names[1:] else None
    (stride,), (dilation,) = attributes.get("strides", [1]), attributes.get("dilations", [1])
    padding, right = attributes.get("pads", [0, 0])
    span = (weight.shape[2] - 1) * dilation + 1
    centred = padding == right and span - 2 * padding == stride
    if not centred or attributes.get("group", 1) != 1 or any(attributes.get("output_padding", ())):
        raise _unknown(node)
    if node.op_type == "Conv" and stride == 1:
        run = backend.conv1d(weight, bias, padding=padding, dilation=dilation)
    elif node.op_type == "ConvTranspose" and dilation == 1:
        run = backend.conv_transpose1d(weight, bias, stride=stride, padding=padding)
    else:
        raise _unknown(node)
    return Step(run, (source,), node.output[0], reach=-(-padding // stride), stride=stride)
