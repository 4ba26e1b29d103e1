"""A call's audio, between the session's PCM and the media tracks."""

import asyncio
import time
from collections.abc import AsyncIterator
from fractions import Fraction

import av
from aiortc import MediaStreamTrack
from aiortc.mediastreams import MediaStreamError

from tutti.sound import SAMPLE_BYTES, SAMPLE_RATE
from tutti_gateway.api.realtime.audio.output_buffer import OutputAudioBuffer

_FRAME_SECONDS = 0.02
_FRAME_SAMPLES = round(SAMPLE_RATE * _FRAME_SECONDS)
_SILENCE = bytes(_FRAME_SAMPLES * SAMPLE_BYTES)
# Encoding would be an idle call's largest cost. So once the encoder has settled, its last packet is repeated.
_SETTLING_FRAMES = 10
_BIT_RATE = 40_000
# A sender that is later than this skips ahead, since a longer burst would overflow the client's buffer.
_MAX_LATE_FRAMES = 10
# A microphone that sends nothing for this long is taken to be silent, and then again after each step.
_GAP_SECONDS, _GAP_STEP_SECONDS = 0.5, 0.1


class ReplyTrack(MediaStreamTrack):
    """Plays the buffer in real time. It does its own encoding: aiortc's is stereo, and takes a thread."""

    kind = "audio"

    def __init__(self, buffer: OutputAudioBuffer) -> None:
        super().__init__()
        self._buffer = buffer
        self._started_at: float | None = None
        self._frames = self._silent_frames = 0
        encoder = av.CodecContext.create("libopus", "w")
        assert isinstance(encoder, av.AudioCodecContext)
        encoder.sample_rate, encoder.layout, encoder.format = SAMPLE_RATE, "mono", "s16"
        encoder.bit_rate, encoder.options = _BIT_RATE, {"application": "voip", "compression_level": "5"}
        self._encoder = encoder

    async def recv(self) -> "av.Packet[av.AudioStream]":
        self._started_at = self._started_at or time.monotonic()
        due = (time.monotonic() - self._started_at) / _FRAME_SECONDS
        self._frames = max(self._frames, int(due) - _MAX_LATE_FRAMES)
        await asyncio.sleep((self._frames - due) * _FRAME_SECONDS)
        packet = self._encode(self._buffer.read(len(_SILENCE)))
        packet.pts, packet.time_base = self._frames * _FRAME_SAMPLES, Fraction(1, SAMPLE_RATE)
        self._frames += 1
        return packet

    def _encode(self, pcm: bytes) -> "av.Packet[av.AudioStream]":
        self._silent_frames = self._silent_frames + 1 if pcm == _SILENCE else 0
        if self._silent_frames <= _SETTLING_FRAMES:
            frame = av.AudioFrame("s16", "mono", _FRAME_SAMPLES)
            frame.planes[0].update(pcm)
            frame.sample_rate = SAMPLE_RATE
            (self._packet,) = self._encoder.encode(frame)
        return self._packet


async def read_microphone(track: MediaStreamTrack) -> AsyncIterator[bytes]:
    """The track as the session's PCM. Turns are timed by their audio, so a gap becomes silence."""
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE, threads=1)
    patience: float | None = None
    while True:
        try:
            async with asyncio.timeout(patience):
                frame = await track.recv()
        except (TimeoutError, MediaStreamError) as error:
            if isinstance(error, MediaStreamError):
                await asyncio.sleep(_GAP_STEP_SECONDS)
            patience = _GAP_STEP_SECONDS
            yield bytes(round(SAMPLE_RATE * _GAP_STEP_SECONDS) * SAMPLE_BYTES)
        else:
            assert isinstance(frame, av.AudioFrame)
            patience = _GAP_SECONDS
            yield b"".join(x.to_ndarray().tobytes() for x in resampler.resample(frame))
