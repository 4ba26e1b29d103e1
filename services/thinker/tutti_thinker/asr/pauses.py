"""Energy-based VAD: where a recording has sound, and where it can be cut without splitting a word."""

import numpy as np

from tutti_runtime.media.audio import Samples
from tutti_thinker.media import SAMPLE_RATE

_FRAME = SAMPLE_RATE // 50
# -80 dB: three steps of 16-bit audio.
_SILENT_POWER = 1e-8
# Speech has this many times the power of the quietest frames, even at an SNR of 0 dB. Steady noise has not.
_MIN_CONTRAST = 2.0
# Sound 30 dB below the loudest frame is breath or echo.
_FAINT = 1e-3


def loud_span(samples: Samples) -> tuple[int, int]:
    """The start and end of the sound that could be speech. (0, 0) for silence or steady noise."""
    if len(samples) < _FRAME:
        return 0, 0
    power = _smoothed(_power(samples), 3)
    loud = np.flatnonzero(power > max(_SILENT_POWER, _FAINT * power.max(), _MIN_CONTRAST * power.min()))
    return (int(loud[0]) * _FRAME, int(loud[-1] + 1) * _FRAME) if len(loud) else (0, 0)


def quietest(samples: Samples, begin: int, end: int) -> int:
    """The middle of the best pause between two positions, which are at least a tenth of a second apart."""
    power = _power(samples[begin:end]) + _SILENT_POWER
    # The wide mean prefers the end of a sentence to a gap inside a word; the narrow one finds the gap in it.
    score = np.log(_smoothed(power, 3)) + _smoothed(np.log(power), 15)
    return begin + int(score.argmin()) * _FRAME + _FRAME // 2


def _power(samples: Samples) -> Samples:
    frames = samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME)
    power: Samples = frames.var(axis=1)  # Variance, to ignore a DC offset.
    return power


def _smoothed(values: Samples, width: int) -> Samples:
    padded = np.pad(values, width // 2, mode="edge")
    return np.convolve(padded, np.full(width, 1 / width, np.float32), "valid").astype(np.float32)
