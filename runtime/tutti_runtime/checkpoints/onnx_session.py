"""Runs a part of an ONNX graph in ONNX Runtime, on the CPU."""

from collections.abc import Mapping, Sequence

import onnx
import onnxruntime

from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError, nodes_for


def open_session(
    model: onnx.ModelProto, inputs: Mapping[str, int], outputs: Sequence[str], threads: int
) -> onnxruntime.InferenceSession:
    """`inputs` has the element type of each value that the caller will give."""
    part = _subgraph(model, inputs, outputs)
    try:
        return onnxruntime.InferenceSession(part, _options(threads), providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        reason = " ".join(str(error).split())[:200]
        raise UnsupportedGraphError(f"ONNX Runtime refuses its graph ({reason})") from error


def _subgraph(model: onnx.ModelProto, inputs: Mapping[str, int], outputs: Sequence[str]) -> bytes:
    nodes = nodes_for(model.graph, outputs, inputs)
    used = {name for node in nodes for name in node.input}
    part = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    part.graph.name = "part"
    part.graph.node.extend(nodes)
    part.graph.initializer.extend(item for item in model.graph.initializer if item.name in used)
    part.graph.input.extend(onnx.helper.make_tensor_value_info(*item, None) for item in inputs.items())
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    serialized: bytes = part.SerializeToString()
    return serialized


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A pool that spins between phrases takes a core from the other stages.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # An arena would keep the memory of the longest phrase forever, and phrases differ in shape.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.log_severity_level = 3
    return options
