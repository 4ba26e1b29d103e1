"""Smart Turn v3, by Daily (BSD-2-Clause): tells from the sound of a turn whether the speaker has finished."""

import functools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tutti import vad

# The model hears the last 8 s, as Whisper's log-mel spectrogram.
CONTEXT_MS = 8000
_SAMPLES = CONTEXT_MS * vad.RATE // 1000
_FRAME, _HOP, _BANDS = 400, 160, 80


class SmartTurn:
    def __init__(self, path: Path) -> None:
        self._session = vad.onnx_session(path)
        self.probability(np.zeros(1, np.float32))  # The first run is slow, and another model's file fails it.

    def probability(self, samples: NDArray[np.float32]) -> float:
        """That the turn is complete. `samples` is the turn so far, at 16 kHz."""
        (found,) = self._session.run(None, {"input_features": features(samples)[None]})
        return float(found.item())


def features(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """[band, frame]. A short turn is padded at its start, since the model judges the end."""
    samples = np.pad(samples[-_SAMPLES:], (max(_SAMPLES - len(samples), 0), 0))
    samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, _FRAME // 2, "reflect"), _FRAME)
    spectrum = np.fft.rfft(frames[:_SAMPLES:_HOP] * np.hanning(_FRAME + 1)[:-1])
    power = (spectrum.real**2 + spectrum.imag**2).T
    # A sparse product. A dense one would wake BLAS's threads, which then spin on the stages' cores.
    bins, weights, starts = _mel_filters()
    levels = np.log10(np.maximum(np.add.reduceat(power[bins] * weights[:, None], starts), 1e-10))
    return np.asarray(np.maximum(levels, levels.max() - 8) / 4 + 1, np.float32)


@functools.cache
def _mel_filters() -> tuple[NDArray[np.intp], NDArray[np.float64], NDArray[np.intp]]:
    """Slaney's triangles of equal area: each nonzero weight with its bin, and where each band's begin."""
    # The scale is linear up to 1 kHz, which is 15 mel. Above that, 27 mel is a factor of 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(vad.RATE / 2000) / np.log(6.4), _BANDS + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(_FRAME, 1 / vad.RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    filters = np.array([np.interp(hertz, x, (0, 2 / (x[2] - x[0]), 0)) for x in triangles])
    bands, bins = filters.nonzero()
    return bins, filters[bands, bins], np.searchsorted(bands, np.arange(_BANDS))
