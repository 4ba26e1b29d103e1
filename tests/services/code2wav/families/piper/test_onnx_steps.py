"""Fused steps against ONNX Runtime, on graphs that the usual voices do not have."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from tutti.settings import ComputeSettings
from tutti_code2wav.families.piper.onnx_steps import read_steps
from tutti_code2wav.layers.conv_decoder import ConvDecoder
from tutti_runtime.backends import select_backend

SHAPES = {"same": (4, 4, 3), "up": (4, 4, 4), "last": (1, 4, 3), "number": (), "one": (1,), "each": (4, 1)}


def conv(source, output, weight="same"):
    return helper.make_node("Conv", [source, weight], [output], pads=[1, 1])


def up(source, output):
    return helper.make_node("ConvTranspose", [source, "up"], [output], pads=[1, 1], strides=[2])


def add(first, second):
    return helper.make_node("Add", [first, second], ["sum"])


GRAPHS = {
    "residual": ([conv("x", "a"), add("a", "x")], 1),
    "two upsamplings": ([up("x", "a"), up("x", "b"), add("a", "b")], 2),
    "one channel added to all": ([conv("x", "a", "last"), add("a", "x")], 1),
    **{name: ([conv("x", "a"), add("a", name)], 1) for name in ("number", "one", "each")},
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_sum_after_a_convolution_keeps_its_meaning(name):
    (nodes, scale), random = GRAPHS[name], np.random.default_rng(0)
    weights = [numpy_helper.from_array(random.normal(size=y).astype("f"), x) for x, y in SHAPES.items()]
    ends = ([helper.make_tensor_value_info(x, TensorProto.FLOAT, None)] for x in "xy")
    graph = helper.make_graph([*nodes, conv("sum", "y", "last")], name, *ends, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 15)])
    x = random.normal(size=(1, 4, 9)).astype("f")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})

    backend = select_backend(ComputeSettings(device="cpu"))
    steps, fixed = read_steps(graph, "x", {}, backend)
    assert ConvDecoder("x", steps, fixed, backend, [8]).samples_per_row == scale
    values = fixed | {"x": torch.from_numpy(x)}
    for step in steps:
        values[step.output] = step.run(*(values[name] for name in step.inputs))
    np.testing.assert_allclose(values["y"], expected, rtol=1e-4, atol=1e-4)
