"""Voice activity detection (VAD) with Silero's model, on one audio stream."""

import functools
from importlib.metadata import distribution
from typing import Any

import numpy as np

from tutti.sound import SAMPLE_RATE
from tutti_gateway.api.realtime.audio_formats import Resampler

WINDOW_MS = 32
_RATE = 16_000
_WINDOW = _RATE * WINDOW_MS // 1000
# The model also reads this many samples from the end of the previous window.
_OVERLAP = 64


class VoiceActivity:
    def __init__(self) -> None:
        self._resampler = Resampler(SAMPLE_RATE, _RATE)
        self._unread = np.zeros(_OVERLAP, np.float32)
        self._state = np.zeros((2, 1, 128), np.float32)

    def probabilities(self, pcm: bytes) -> list[float]:
        """The probability of speech in each window that `pcm` completes."""
        new = np.frombuffer(self._resampler.convert(pcm), "<i2") / np.float32(32768)
        samples = np.concatenate((self._unread, new))
        starts = range(0, len(samples) - _OVERLAP - _WINDOW + 1, _WINDOW)
        self._unread = samples[len(starts) * _WINDOW :]
        return [self._probability(samples[start : start + _OVERLAP + _WINDOW]) for start in starts]

    def _probability(self, samples: np.ndarray[Any, Any]) -> float:
        inputs = {"input": samples[None], "state": self._state, "sr": np.array(_RATE, np.int64)}
        probability, self._state = _model().run(None, inputs)
        return float(probability.item())


@functools.cache
def _model() -> Any:
    """Only the file of `silero-vad` is read. Importing that package would import torch."""
    import onnxruntime  # A gateway that serves no Realtime session does not load it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
