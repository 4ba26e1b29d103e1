"""Kokoro's ONNX graph, and where it is split between the talker and code2wav."""

import contextlib
from collections.abc import Iterator

import onnx

from tutti.catalogue import Model
from tutti.errors import SetupError
from tutti.v1.tensor_pb2 import DATA_TYPE_FLOAT32, TensorSpec
from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError, read_model

# What the stages call it, and a request may. Its model type is style_text_to_speech_2.
FAMILY = "kokoro"
SAMPLE_RATE = 24_000
SAMPLES_PER_FRAME = 600
STYLE_WIDTH = 128

# What a frame holds. Pitch (F0) and energy have two values in each. The style is the decoder's half of the
# voice, so code2wav needs no voice files.
PHONEMES, PITCH, ENERGY, STYLE = (f"kokoro.{name}" for name in ("phonemes", "pitch", "energy", "style"))
# 0 for the silence around a phrase. The decoder must see it, for its norms, but its samples are left out.
PLAYED = "kokoro.played"
FRAME = [
    TensorSpec(name=name, dtype=DATA_TYPE_FLOAT32, width=width)
    for name, width in {PHONEMES: 512, PITCH: 2, ENERGY: 2, STYLE: STYLE_WIDTH, PLAYED: 1}.items()
]

# The graph's own names for those values, and for the excitation's spectrum.
PHONEMES_VALUE = "/encoder/MatMul_1_output_0"
PITCH_VALUE = "/encoder/Reshape_output_0"
ENERGY_VALUE = "/encoder/Reshape_1_output_0"
EXCITATION_VALUE = "/decoder/decoder/generator/Concat_3_output_0"


@contextlib.contextmanager
def reading(model: Model) -> Iterator[onnx.ModelProto]:
    """Gives the graph. If the block finds that it is not Kokoro's, the error names the model."""
    try:
        graph = read_model(model.files().get("onnx/model.onnx"))
        values = {name for node in graph.graph.node for name in node.output}
        for name in (PHONEMES_VALUE, PITCH_VALUE, ENERGY_VALUE, EXCITATION_VALUE):
            if name not in values:
                raise UnsupportedGraphError(f"its graph has no value {name}")
        yield graph
    except UnsupportedGraphError as error:
        raise SetupError(
            f"The model {model.checkpoint} cannot be used: {error}. Give --tts-model the name kokoro, or a "
            "folder with a copy of that model's files."
        ) from error
