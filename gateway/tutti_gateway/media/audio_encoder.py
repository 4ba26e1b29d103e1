"""Encodes a reply's samples as a streamed audio file, always at 24 kHz."""

from collections.abc import Iterable
from types import SimpleNamespace

import av
import numpy as np

from tutti.errors import InvalidRequestError, quoted
from tutti.sound import FORMATS as ALL_FORMATS
from tutti.sound import SAMPLE_RATE, Writer
from tutti.tensors import Array
from tutti_gateway.media.time_stretch import TimeStretch

# OpenAI's formats, all of which can be streamed.
FORMATS = {name: ALL_FORMATS[name] for name in ("pcm", "wav", "flac", "mp3", "opus", "aac")}


def format_name(asked: str, param: str) -> str:
    """The key in FORMATS. OpenAI spells raw PCM in two ways."""
    name = "pcm" if asked.lower() == "pcm16" else asked.lower()
    if name not in FORMATS:
        raise InvalidRequestError(
            f"There is no audio format {quoted(asked)}. Set {param} to one of: pcm16, {', '.join(FORMATS)}.",
            param=param,
        )
    return name


class StreamEncoder:
    """One file, piece by piece. Its bytes do not depend on how the samples were split into chunks."""

    def __init__(self, name: str, source_rate: int, speed: float = 1) -> None:
        self._source_rate = self._rate = source_rate
        self._stretch = None if speed == 1 else TimeStretch(speed)
        self._resampler = self._new_resampler()
        self._output = bytearray()
        # A file that cannot seek, so that FFmpeg never goes back to bytes that have been sent.
        self._file = Writer(SimpleNamespace(write=self._output.extend), FORMATS[name])

    def encode(self, samples: Array, rate: int = 0) -> bytes:
        """`rate` is for samples that are not at the source's usual rate."""
        if (rate := rate or self._source_rate) != self._rate:
            self._resample(None)
            self._resampler, self._rate = self._new_resampler(), rate
        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples.astype(np.float32).reshape(1, -1), "flt", "mono")
            frame.sample_rate = rate
            self._resample(frame)
        return self._take()

    def finish(self) -> bytes:
        self._resample(None)
        if self._stretch:
            self._write(self._stretch.push(None))
        self._file.close()
        return self._take()

    def _new_resampler(self) -> av.AudioResampler:
        frame_size = TimeStretch.frame_size if self._stretch else None
        return av.AudioResampler("s16", "mono", SAMPLE_RATE, frame_size, threads=1)

    def _resample(self, frame: av.AudioFrame | None) -> None:
        for resampled in self._resampler.resample(frame):
            self._write(self._stretch.push(resampled) if self._stretch else [resampled])

    def _write(self, frames: Iterable[av.AudioFrame]) -> None:
        for frame in frames:
            self._file.write(frame.to_ndarray().tobytes())

    def _take(self) -> bytes:
        data = bytes(self._output)
        self._output.clear()
        return data
