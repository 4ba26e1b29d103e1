"""The first half of a Piper voice's graph: phoneme ids in, the decoder's latent out.

The graph samples noise twice, and the second noise's length depends on the phonemes' durations.
So it runs as two sessions, split at the durations, and both noises are inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tutti.tensors import Array
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError, downstream, nodes_for
from tutti_runtime.checkpoints.onnx_hybrid import HybridSession
from tutti_runtime.checkpoints.onnx_protos import ModelProto, TensorProto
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
    def __init__(self, voice: Voice, threads: int, backend: Backend | None = None) -> None:
        """A `backend` runs the large convolutions of the flow, which are half of the work."""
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
        try:
            # Rounding here would gain little, and would cost the sound 25 dB of its accuracy.
            self._first = HybridSession(model, inputs, [self._durations, *self._carried], threads, None)
            types = {name: self._first.types[name] for name in self._carried}
            self._second = HybridSession(model, types | late, [graph.latent], threads, backend)
        except UnsupportedGraphError as error:
            raise voice.unsupported(str(error)) from error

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
        durations, *carried = self._first.run(feed)
        return Encoded(durations.ravel().astype(np.int64), dict(zip(self._carried, carried, strict=True)))

    def latent(self, encoded: Encoded, durations: Array, noise: Noise) -> Array:
        """[latent frames, width]. The frames are the sum of `durations`, which must be above 0."""
        feed = encoded.carried | {
            self._durations: durations.astype(np.float32)[None, None],
            self._latent_noise: noise((1, self.width, int(durations.sum()))),
        }
        return np.ascontiguousarray(self._second.run(feed)[0][0].T)

    def _outputs_of(self, model: ModelProto, kind: str, count: int) -> list[str]:
        names = [node.output[0] for node in model.graph.node if node.op_type == kind]
        if len(names) != count:
            raise self.voice.unsupported(f"its graph has {len(names)} {kind} nodes, and Piper's has {count}")
        return names
