"""Silero's voice-activity model, on one stream of sound."""

import functools
from importlib.metadata import distribution
from typing import Any

import numpy as np

from tutti.sound import SAMPLE_RATE
from tutti_gateway.api.realtime.audio_formats import Resampler

WINDOW_MS = 32
_RATE = 16_000
_WINDOW = _RATE * WINDOW_MS // 1000
# The model reads each window behind this many samples of the one before.
_OVERLAP = 64


class VoiceActivity:
    def __init__(self) -> None:
        self._resampler = Resampler(SAMPLE_RATE, _RATE)
        self._unread = np.zeros(_OVERLAP, np.float32)
        self._state = np.zeros((2, 1, 128), np.float32)

    def chances(self, pcm: bytes) -> list[float]:
        """The chance of speech in each window that `pcm` completes."""
        new = np.frombuffer(self._resampler.convert(pcm), "<i2") / np.float32(32768)
        samples = np.concatenate((self._unread, new))
        starts = range(0, len(samples) - _OVERLAP - _WINDOW + 1, _WINDOW)
        self._unread = samples[len(starts) * _WINDOW :]
        return [self._chance(samples[start : start + _OVERLAP + _WINDOW]) for start in starts]

    def _chance(self, samples: np.ndarray[Any, Any]) -> float:
        inputs = {"input": samples[None], "state": self._state, "sr": np.array(_RATE, np.int64)}
        chance, self._state = _model().run(None, inputs)
        return float(chance.item())


@functools.cache
def _model() -> Any:
    """Only the file of `silero-vad` is read. Importing that package would import torch."""
    import onnxruntime  # A gateway that holds no live conversation need not pay for it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
