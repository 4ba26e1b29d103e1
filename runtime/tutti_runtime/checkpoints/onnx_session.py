"""Runs a part of an ONNX graph in ONNX Runtime, on the CPU."""

from collections.abc import Mapping, Sequence

import onnxruntime

from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError, nodes_for
from tutti_runtime.checkpoints.onnx_protos import ModelProto, TensorProto, array_of


def open_session(
    model: ModelProto, inputs: Mapping[str, int], outputs: Sequence[str], threads: int
) -> onnxruntime.InferenceSession:
    """`inputs` has the element type of each value that the caller will give."""
    part, options = _subgraph(model, inputs, outputs), _options(threads)
    # ONNX Runtime copies these. Inside the serialized model they would be kept for the session's life.
    left = [x for x in part.graph.initializer if x.data_location == TensorProto.EXTERNAL]
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(array_of(x)) for x in left]
    options.add_external_initializers([x.name for x in left], weights)
    try:
        return onnxruntime.InferenceSession(
            part.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        reason = " ".join(str(error).split())[:200]
        raise UnsupportedGraphError(f"ONNX Runtime refuses its graph ({reason})") from error


def _subgraph(model: ModelProto, inputs: Mapping[str, int], outputs: Sequence[str]) -> ModelProto:
    nodes = nodes_for(model.graph, outputs, inputs)
    used = {name for node in nodes for name in node.input}
    part = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    part.graph.name = "part"
    part.graph.node.extend(nodes)
    part.graph.initializer.extend(item for item in model.graph.initializer if item.name in used)
    for name, element_type in inputs.items():
        part.graph.input.add(name=name).type.tensor_type.elem_type = element_type
    for name in outputs:
        part.graph.output.add(name=name)
    return part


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
