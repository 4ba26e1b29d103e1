"""Voice activity detection (VAD) on one Realtime audio stream."""

import numpy as np

from tutti import vad
from tutti.sound import SAMPLE_RATE
from tutti_gateway.api.realtime.audio.formats import Resampler

WINDOW_MS = 1000 * vad.WINDOW // vad.RATE


class VoiceActivity:
    def __init__(self) -> None:
        self._resampler = Resampler(SAMPLE_RATE, vad.RATE)
        self._silero = vad.Silero()

    def forget(self) -> None:
        self._silero.forget()

    def probabilities(self, pcm: bytes) -> list[float]:
        """The probability of speech in each window that `pcm` completes."""
        samples = np.frombuffer(self._resampler.convert(pcm), "<i2") / np.float32(32768)
        return [float(probability) for probability in self._silero.probabilities(samples)]
