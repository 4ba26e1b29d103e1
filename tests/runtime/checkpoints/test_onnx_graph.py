"""Tutti's reading of ONNX files, against the onnx package's."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tutti.errors import SetupError
from tutti_runtime.checkpoints.onnx_graph import read_model
from tutti_runtime.checkpoints.onnx_protos import ModelProto, array_of, attributes_of
from tutti_runtime.checkpoints.onnx_session import open_session

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "large": RANDOM.standard_normal((64, 300), np.float32),
    "small": RANDOM.standard_normal(300, np.float32),
    "half": RANDOM.standard_normal(5000).astype(np.float16),
    "scalar": np.array(7),
}


@pytest.fixture
def path(tmp_path):
    nodes = [helper.make_node("Gemm", ["x", "large", "small"], ["y"], alpha=0.5)]
    graph = helper.make_graph(nodes, "g", [], [], [numpy_helper.from_array(x, n) for n, x in WEIGHTS.items()])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 15)])
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_whole_model_is_the_one_that_onnx_reads(path):
    assert ModelProto is onnx.ModelProto and read_model(path) == onnx.load(path)


def test_a_lazy_model_leaves_large_weights_in_the_file(path):
    model = read_model(path, lazy=True)
    assert model.ByteSize() < WEIGHTS["large"].nbytes
    np.testing.assert_equal({x.name: array_of(x) for x in model.graph.initializer}, WEIGHTS)


def test_a_session_needs_the_file_no_longer(path):
    session = open_session(read_model(path, lazy=True), {"x": onnx.TensorProto.FLOAT}, ["y"], 1)
    path.write_bytes(b"")
    x = RANDOM.standard_normal((2, 64), np.float32)
    expected = 0.5 * x @ WEIGHTS["large"] + WEIGHTS["small"]
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=1e-5)


@pytest.mark.parametrize("length", [1, 9, 1000, -1])
def test_a_file_that_is_cut_short_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(SetupError, match="Download it again"):
        read_model(path, lazy=True)


def test_attributes_are_those_that_onnx_gives():
    tensor = numpy_helper.from_array(WEIGHTS["small"])
    node = helper.make_node("Any", [], [], a=0, b=0.5, c="text", d=[1, 2], e=[0.5], f=tensor)
    assert attributes_of(node) == {x.name: helper.get_attribute_value(x) for x in node.attribute}
