"""Whisper's input features: a log-mel spectrogram, equal to that of transformers' extractor."""

import numpy as np
import torch
from torch import Tensor

from tutti_runtime.media.audio import Samples
from tutti_thinker.media import SAMPLE_RATE

_FFT_SIZE, _HOP = 400, 160
# Slaney's mel scale is linear up to this point, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS = 1000, 15
_LOG_STEP = np.log(6.4) / 27


class LogMel:
    def __init__(self, bins: int) -> None:
        self._filters, self._window = _mel_filters(bins), torch.hann_window(_FFT_SIZE)

    def __call__(self, samples: Samples, size: int) -> Tensor:
        """[bins, frames] for `samples`, cut or padded with silence to `size`."""
        padded = torch.from_numpy(np.pad(samples[:size], (0, max(0, size - len(samples))))).float()
        spectrum = torch.stft(padded, _FFT_SIZE, _HOP, window=self._window, return_complex=True)
        power = (spectrum[:, :-1].abs() ** 2).contiguous()
        logs = (self._filters.T @ power).clamp_(min=1e-10).log10_()
        return (torch.maximum(logs, logs.max() - 8) + 4) / 4


def _mel_filters(bins: int) -> Tensor:
    """[frequencies, bins]: triangles of equal area, evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP, bins + 2)
    edges = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS))
    )
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, SAMPLE_RATE / 2, _FFT_SIZE // 2 + 1)[:, None]
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(min=0)
    return torch.from_numpy(heights * 2 / (high - low)).float()
