"""A session's audio formats, PCM and G.711. Inside the gateway all audio is 16-bit PCM at 24 kHz."""

import re

import av
import numpy as np

from tutti.sound import BYTES_PER_MS, SAMPLE_BYTES, SAMPLE_RATE
from tutti_gateway.api.schemas.realtime import G711_RATE

PCM = "audio/pcm"
_G711_CODECS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
_FILE = re.compile(
    rb"RIFF....WAVE|FORM....AIF|OggS\0|fLaC|ID3[\x02-\x04]\0|\x1a\x45\xdf\xa3|\0\0\0.ftyp", re.DOTALL
)


def is_audio_file(data: bytes) -> bool:
    """Clients often send a whole file where the protocol asks for bare samples."""
    return bool(_FILE.match(data))


def seconds_of(pcm: bytes | bytearray) -> float:
    return len(pcm) / BYTES_PER_MS / 1000


class Resampler:
    """Resamples one PCM stream. It holds back about a millisecond until `finish`."""

    def __init__(self, source_rate: int, target_rate: int) -> None:
        self._source_rate, self._is_needed = source_rate, source_rate != target_rate
        self._resampler = av.AudioResampler("s16", "mono", target_rate, threads=1)

    def convert(self, pcm: bytes) -> bytes:
        if not (pcm and self._is_needed):
            return pcm
        return _joined(self._resampler.resample(_frame(pcm, self._source_rate)))

    def finish(self) -> bytes:
        return _joined(self._resampler.resample(None))


class Decoder:
    """Decodes a client's stream to whole samples, wherever its chunks were split. `rate` is for PCM."""

    def __init__(self, name: str, rate: int = SAMPLE_RATE) -> None:
        self._codec = None if name == PCM else _codec(av.Codec(_G711_CODECS[name], "r"))
        self._rate = G711_RATE if self._codec else rate
        self._resampler = Resampler(self._rate, SAMPLE_RATE)
        self._half_sample = b""

    def decode(self, data: bytes) -> bytes:
        if self._codec and data:
            data = _joined(self._codec.decode(av.Packet(data)))
        data = self._half_sample + data
        whole = len(data) - len(data) % SAMPLE_BYTES
        self._half_sample = data[whole:]
        return self._resampler.convert(data[:whole])

    def flush(self) -> bytes:
        """The samples that are held back. The stream may go on."""
        finished, self._resampler = self._resampler, Resampler(self._rate, SAMPLE_RATE)
        return finished.finish()


class Encoder:
    def __init__(self, name: str, rate: int = SAMPLE_RATE) -> None:
        self._codec = None if name == PCM else _codec(av.Codec(_G711_CODECS[name], "w"))
        self._resampler = Resampler(SAMPLE_RATE, G711_RATE if self._codec else rate)

    def encode(self, pcm: bytes) -> bytes:
        return self._companded(self._resampler.convert(pcm))

    def finish(self) -> bytes:
        return self._companded(self._resampler.finish())

    def _companded(self, pcm: bytes) -> bytes:
        if not (self._codec and pcm):
            return pcm
        return b"".join(map(bytes, self._codec.encode(_frame(pcm, G711_RATE))))


def _codec(codec: av.Codec) -> av.AudioCodecContext:
    context = av.CodecContext.create(codec)
    assert isinstance(context, av.AudioCodecContext)
    context.sample_rate, context.layout, context.format = G711_RATE, "mono", "s16"
    return context


def _frame(pcm: bytes, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2").reshape(1, -1), "s16", "mono")
    frame.sample_rate = rate
    return frame


def _joined(frames: list[av.AudioFrame]) -> bytes:
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)
