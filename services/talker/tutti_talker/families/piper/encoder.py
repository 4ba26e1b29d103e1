"""The first half of a Piper voice's graph, in ONNX Runtime: phoneme ids in, the decoder's latent out.

The graph samples noise twice, and the second noise's length depends on the phonemes' durations.
So it runs as two sessions, split at the durations, and both noises are inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnxruntime

from tutti.tensors import Array
from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError, downstream, nodes_for
from tutti_runtime.checkpoints.onnx_protos import ModelProto, TensorProto
from tutti_runtime.checkpoints.onnx_session import open_session
from tutti_runtime.families.piper.voice import SPEAKER_INPUT, Voice

# Gives float32 noise of a shape, where the voice expects a standard normal.
Noise = Callable[[tuple[int, ...]], Array]

_FLOAT = TensorProto.FLOAT
_INPUTS = {"input", "input_lengths", "scales"}
_DURATION_NOISE_WIDTH = 2


@dataclass(frozen=True)
class Encoded:
    # Latent frames for each phoneme id, before any change of speed.
    durations: Array
    # The outputs of the first session that the second reads.
    carried: dict[str, Array]


class PiperEncoder:
    def __init__(self, voice: Voice, threads: int) -> None:
        graph = voice.read_graph(lazy=True)
        self.voice = voice
        self.width = graph.width
        model = graph.model
        inputs = {item.name: item.type.tensor_type.elem_type for item in model.graph.input}
        if inputs.keys() - {SPEAKER_INPUT} != _INPUTS:
            raise voice.unsupported(f"its graph takes {sorted(inputs)}, not Piper's inputs")
        self._has_speakers = SPEAKER_INPUT in inputs
        (self._durations,) = self._outputs_of(model, "Ceil", 1)
        self._duration_noise, self._latent_noise = self._outputs_of(model, "RandomNormalLike", 2)

        late = {self._durations: _FLOAT, self._latent_noise: _FLOAT}
        early = downstream(model.graph, inputs) - downstream(model.graph, late)
        second = nodes_for(model.graph, [graph.latent], early | late.keys())
        self._carried = sorted({name for node in second for name in node.input} & early)
        inputs[self._duration_noise] = _FLOAT
        self._first = self._session(model, inputs, [self._durations, *self._carried], threads)
        types = {item.name: _element_type(item.type) for item in self._first.get_outputs()}
        self._second = self._session(model, types | late, [graph.latent], threads)

    def encode(self, ids: Sequence[int], speaker: int, noise: Noise) -> Encoded:
        voice = self.voice
        feed = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array([voice.noise_scale, voice.length_scale, voice.duration_noise_scale], "f4"),
            self._duration_noise: noise((1, _DURATION_NOISE_WIDTH, len(ids))),
        }
        if self._has_speakers:
            feed[SPEAKER_INPUT] = np.array([speaker], np.int64)
        durations, *carried = self._first.run(None, feed)
        return Encoded(durations.ravel().astype(np.int64), dict(zip(self._carried, carried, strict=True)))

    def latent(self, encoded: Encoded, durations: Array, noise: Noise) -> Array:
        """[latent frames, width]. The frames are the sum of `durations`, which must be above 0."""
        feed = encoded.carried | {
            self._durations: durations.astype(np.float32)[None, None],
            self._latent_noise: noise((1, self.width, int(durations.sum()))),
        }
        return np.ascontiguousarray(self._second.run(None, feed)[0][0].T)

    def _outputs_of(self, model: ModelProto, kind: str, count: int) -> list[str]:
        names = [node.output[0] for node in model.graph.node if node.op_type == kind]
        if len(names) != count:
            raise self.voice.unsupported(f"its graph has {len(names)} {kind} nodes, and Piper's has {count}")
        return names

    def _session(
        self, model: ModelProto, inputs: dict[str, int], outputs: list[str], threads: int
    ) -> onnxruntime.InferenceSession:
        try:
            return open_session(model, inputs, outputs, threads)
        except UnsupportedGraphError as error:
            raise self.voice.unsupported(str(error)) from error


def _element_type(described: str) -> int:
    """ONNX's number for a type that ONNX Runtime describes as "tensor(float)"."""
    return int(TensorProto.DataType.Value(described.removeprefix("tensor(")[:-1].upper()))
