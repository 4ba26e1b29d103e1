"""The reference is ONNX Runtime on the whole graph."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import Backend
from tutti_runtime.checkpoints.onnx_hybrid import HybridSession

WIDTH, FLOAT = 192, onnx.TensorProto.FLOAT


class CountingBackend(Backend):
    convolutions = 0

    def conv1d(self, *arguments, **options):
        self.convolutions += 1
        return super().conv1d(*arguments, **options)


def model_with(**last):
    """A constant, an integer and a residual all cross the cuts."""
    random = np.random.default_rng(0)
    shapes = {"a": (WIDTH, WIDTH, 3), "bias": (WIDTH,), "b": (WIDTH, WIDTH // last.get("group", 1), 7)}
    weights = [numpy_helper.from_array(random.normal(0, 0.05, x).astype("f4"), n) for n, x in shapes.items()]
    nodes = [
        helper.make_node("Constant", [], ["minus"], value_float=-0.5),
        helper.make_node("Neg", ["minus"], ["half"]),
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Mul", ["x", "half"], ["scaled"]),
        helper.make_node("Conv", ["scaled", "a", "bias"], ["first"], pads=[2, 2], dilations=[2]),
        helper.make_node("Reshape", ["first", "shape"], ["same"]),
        helper.make_node("Sum", ["same", "x", "scaled", "half"], ["sum"]),
        helper.make_node("Conv", ["sum", "b"], ["y"], **last),
    ]
    x, y, scaled = (helper.make_tensor_value_info(name, FLOAT, None) for name in ("x", "y", "scaled"))
    graph = helper.make_graph(nodes, "g", [x], [y, scaled], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 15)])


@pytest.mark.parametrize(
    ("last", "taken"),
    [
        ({}, 2),
        ({"pads": [6, 0]}, 1),
        ({"strides": [2]}, 1),
        ({"group": 2}, 1),
        ({"auto_pad": "SAME_UPPER"}, 1),
    ],
    ids=str,
)
def test_the_back_end_takes_the_plain_convolutions_and_the_result_is_the_same(last, taken):
    model, backend = model_with(**last), CountingBackend("cpu", ComputeSettings(threads=1))
    feed = {"x": np.random.default_rng(1).standard_normal((1, WIDTH, 20), np.float32)}
    found = HybridSession(model, {"x": FLOAT}, ["y", "scaled"], 1, backend).run(feed)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)
    assert backend.convolutions == taken
