"""Audio files, written from 16-bit mono PCM at 24 kHz."""

import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np

SAMPLE_RATE = 24_000
SAMPLE_BYTES = 2
BYTES_PER_MS = SAMPLE_RATE * SAMPLE_BYTES // 1000
# The longest turn of a live conversation.
MAX_TURN_MS = 600_000
# Decoders do not recognise a compressed file that holds no packet.
_LEAST_SILENCE = bytes(SAMPLE_RATE // 10 * SAMPLE_BYTES)


@dataclass(frozen=True)
class Format:
    media_type: str
    container: str
    codec: str
    bit_rate: int = 0
    options: dict[str, str] = field(default_factory=dict)
    # Its header holds the length, which is unknown while streaming.
    states_length: bool = False


# By file name extension.
FORMATS = {
    "pcm": Format("audio/pcm", "s16le", "pcm_s16le"),
    "wav": Format("audio/wav", "wav", "pcm_s16le", states_length=True),
    "flac": Format(
        "audio/flac", "flac", "flac", options={"metadata_header_padding": "0"}, states_length=True
    ),
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame", 64_000),
    # Ogg would otherwise buffer a second of audio for each page.
    "opus": Format("audio/ogg", "ogg", "libopus", 48_000, {"page_duration": "60000"}),
    "aac": Format("audio/aac", "adts", "aac", 64_000),
    "ogg": Format("audio/ogg", "ogg", "libopus", 48_000),
    "m4a": Format("audio/mp4", "ipod", "aac", 64_000, states_length=True),
    "webm": Format("audio/webm", "webm", "libopus", 48_000, states_length=True),
}


def whole_file(pcm: bytes, name: str) -> bytes:
    """Raw PCM as a file whose header is complete."""
    file = io.BytesIO()
    writer = Writer(file, FORMATS[name])
    writer.write(pcm)
    writer.close()
    return file.getvalue()


class Writer:
    def __init__(self, file: Any, kind: Format) -> None:
        """`file` needs only `write`. If it can seek, its header is completed at the end."""
        import av  # Every `tutti` command imports this module, and few need FFmpeg.

        # Without bitexact, a file holds FFmpeg's version, and an Ogg file a random serial number.
        options = {"fflags": "+bitexact", "flush_packets": "1", **kind.options}
        self._container = av.open(file, "w", kind.container, container_options=options)
        stream = self._container.add_stream(kind.codec, SAMPLE_RATE, {"flags": "+bitexact"}, layout="mono")
        assert isinstance(stream, av.AudioStream)
        if kind.bit_rate:
            stream.bit_rate = kind.bit_rate
        self._stream = stream
        self._is_compressed = not kind.codec.startswith("pcm")
        self._position = 0

    def write(self, pcm: bytes) -> None:
        import av

        if pcm:
            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, self._position
            self._position += frame.samples
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._is_compressed and not self._position:
            self.write(_LEAST_SILENCE)
        self._container.start_encoding()
        self._container.mux(self._stream.encode(None))
        self._container.close()
