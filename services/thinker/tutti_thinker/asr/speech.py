"""Where a recording has speech, and where it can be cut between words. Positions are in samples."""

import contextlib
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tutti import vad
from tutti_runtime.media.audio import Samples
from tutti_runtime.media.cancel import Cancelled, CancelledError, never, stop_if
from tutti_thinker.media import SAMPLE_RATE

# Whisper takes 30 s, and knows that the speech is over from the silence in the rest.
MAX_WINDOW = 28 * SAMPLE_RATE
# A longer stretch without speech gets a window of its own. Whisper would lose its place in it.
_MAX_GAP = 3 * SAMPLE_RATE
# A window is cut at the best pause in this last part of it.
_CUT_RANGE = 10 * SAMPLE_RATE
# Beside a long gap, the cut lies between these distances from the speech.
_NEAR, _FAR = SAMPLE_RATE // 4, SAMPLE_RATE * 3 // 4

# An utterance reaches the first probability, and lasts while it stays above the second.
_ONSET, _OFFSET = 0.5, 0.25
# Music sets off the VAD too, but it stays below this probability, and is over sooner than this.
_CLEAR_PROBABILITY, _CLEAR_LENGTH = 0.98, SAMPLE_RATE * 4 // 5
_VAD_BLOCK = 256 * vad.WINDOW
# The VAD misses very quiet speech, so it hears each stretch with at least this peak.
_MIN_PEAK = 0.1

_FRAME = SAMPLE_RATE // 50
# -80 dB: three steps of 16-bit audio.
_SILENT_POWER = 1e-8
# Speech has this many times the power of the quietest frames, even at an SNR of 0 dB. Steady noise has not.
_MIN_CONTRAST = 2.0
# Sound 30 dB below the loudest frame is breath, echo or the room.
_FAINT = 1e-3


class Span(NamedTuple):
    begin: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.begin


class Speech:
    """One recording. The VAD reads only as far as it has been asked about, so a long one starts at once."""

    def __init__(self, samples: Samples, cancelled: Cancelled = never) -> None:
        self.samples = samples
        self._cancelled = cancelled
        self._silero = vad.Silero()
        self._probabilities = np.zeros(-(-len(samples) // vad.WINDOW), np.float32)
        self._read = 0
        self._reading = threading.Lock()

    def read_ahead(self, end: int) -> None:
        """The VAD runs on one core. On a thread of its own, it does not hold up the others."""

        def read() -> None:
            with contextlib.suppress(CancelledError):
                self._read_to(end)

        if self._read < min(end, len(self.samples)):
            threading.Thread(target=read, name="vad").start()

    def utterances(self, span: Span, *, clear: bool = False) -> list[Span]:
        """The stretches that may be speech, or with `clear` only those that music or noise cannot explain."""
        found = []
        for run in _runs(self._within(span) > _OFFSET, span):
            inside = self._within(run)
            is_clear = inside.max() >= _CLEAR_PROBABILITY or _count(inside > _ONSET) >= _CLEAR_LENGTH
            if is_clear or (not clear and inside.max() > _ONSET):
                found.append(run)
        return found

    def length_in(self, span: Span) -> int:
        """How many of the span's samples are speech."""
        return _count(self._within(span) > _ONSET)

    def next_window(self, begin: int) -> Span:
        """Either speech with its short pauses, or what lies before the next speech."""
        total = len(self.samples)
        limit = min(begin + MAX_WINDOW, total)
        ahead = self.utterances(Span(begin, limit), clear=True)
        if ahead and ahead[0].begin - begin > _MAX_GAP:
            return Span(begin, self.best_pause(Span(ahead[0].begin - _FAR, ahead[0].begin - _NEAR)))
        for number, utterance in enumerate(ahead, 1):
            following = ahead[number].begin if number < len(ahead) else limit
            if following - utterance.end > _MAX_GAP:
                return Span(begin, self.best_pause(Span(utterance.end + _NEAR, utterance.end + _FAR)))
        return Span(begin, total if limit == total else self.best_pause(Span(limit - _CUT_RANGE, limit)))

    def best_pause(self, span: Span) -> int:
        """The quietest point of the longest pause in the span, or of all of it if it has none."""
        pauses = [run for run in _runs(self._within(span) <= _OFFSET, span) if run.length >= 3 * _FRAME]
        begin, end = max(pauses, key=lambda run: run.length, default=span)
        power = _power(self.samples[begin:end]) + _SILENT_POWER
        # The wide mean prefers a sentence's end to a gap inside a word; the narrow one finds the gap.
        score = np.log(_smoothed(power, 3)) + _smoothed(np.log(power), 15)
        return begin + int(score.argmin()) * _FRAME + _FRAME // 2

    def has_sound(self, span: Span) -> bool:
        return bool(self.utterances(span) or self.sound_in(span))

    def sound_in(self, span: Span) -> Span | None:
        """The part that could be speech, whatever the VAD says. Silence and steady noise have none."""
        if span.length < _FRAME:
            return None
        around = self.samples[max(0, span.begin - _MAX_GAP) : span.end + _MAX_GAP]
        power = _smoothed(_power(self.samples[span.begin : span.end]), 3)
        loud = np.flatnonzero(
            power > max(_SILENT_POWER, _FAINT * _power(around).max(), _MIN_CONTRAST * power.min())
        )
        if not len(loud):
            return None
        return Span(span.begin + int(loud[0]) * _FRAME, span.begin + int(loud[-1] + 1) * _FRAME)

    def _within(self, span: Span) -> Samples:
        """The VAD's probability for each of its windows that the span touches."""
        self._read_to(span.end)
        return self._probabilities[span.begin // vad.WINDOW : -(-span.end // vad.WINDOW)]

    def _read_to(self, end: int) -> None:
        while (begin := self._read) < min(end, len(self.samples)):
            stop_if(self._cancelled)
            with self._reading:
                if self._read == begin:  # Else the other thread has just read this block.
                    block = self.samples[begin : begin + _VAD_BLOCK]
                    found = self._silero.probabilities(_lifted(np.pad(block, (0, -len(block) % vad.WINDOW))))
                    self._probabilities[begin // vad.WINDOW :][: len(found)] = found
                    self._read += _VAD_BLOCK


def _count(windows: NDArray[np.bool_]) -> int:
    return int(windows.sum()) * vad.WINDOW


def _runs(windows: NDArray[np.bool_], span: Span) -> list[Span]:
    """The runs of true values, where there is one value for each of the VAD's windows in the span."""
    edges = (
        np.flatnonzero(np.diff(windows, prepend=False, append=False)) + span.begin // vad.WINDOW
    ) * vad.WINDOW
    return [Span(*pair) for pair in edges.clip(*span).reshape(-1, 2).tolist()]


def _lifted(block: Samples) -> Samples:
    """Amplifies whatever is quiet for a second each way, by up to 60 dB."""
    windows, reach = block.reshape(-1, vad.WINDOW), SAMPLE_RATE // vad.WINDOW
    peaks = np.pad(np.abs(windows).max(axis=1), reach)
    nearby = np.lib.stride_tricks.sliding_window_view(peaks, 2 * reach + 1).max(axis=1, keepdims=True)
    return np.ravel(windows * (_MIN_PEAK / nearby.clip(_MIN_PEAK / 1000, _MIN_PEAK))).astype(np.float32)


def _power(samples: Samples) -> Samples:
    frames = samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME)
    power: Samples = frames.var(axis=1)  # Variance, to ignore a DC offset.
    return power


def _smoothed(values: Samples, width: int) -> Samples:
    padded = np.pad(values, width // 2, mode="edge")
    return np.convolve(padded, np.full(width, 1 / width, np.float32), "valid").astype(np.float32)
