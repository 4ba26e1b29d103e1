"""What a client decodes from the reply's track."""

import av
import numpy as np

from tutti_gateway.api.realtime.audio.output_buffer import OutputAudioBuffer
from tutti_gateway.api.realtime.audio.playback_position import PlaybackPosition
from tutti_gateway.api.realtime.transport.tracks import ReplyTrack


async def test_a_long_silence_is_not_encoded_and_the_sound_after_it_is_unharmed():
    tone = (10_000 * np.sin(np.arange(5 * 480) * 2 * np.pi * 400 / 24_000)).astype("<i2").tobytes()
    buffer = OutputAudioBuffer(lambda *_, **__: None)
    buffer.add("reply", tone + bytes(20 * 960) + tone, PlaybackPosition(1))
    track, decoder = ReplyTrack(buffer), av.CodecContext.create("libopus", "r")
    decoder.sample_rate, decoder.layout, decoder.format = 48_000, "mono", "s16"
    packets, peaks, times = [], [], []
    for _ in range(30):
        packets.append(packet := await track.recv())
        times.append(packet.pts)
        (frame,) = decoder.decode(av.Packet(bytes(packet)))
        peaks.append(np.abs(frame.to_ndarray()).max())
    assert all(packet is packets[15] for packet in packets[15:25]) and times == sorted(set(times))
    assert max(peaks[15:25]) <= 3
    assert all(8000 < peak < 12_000 for peak in peaks[2:5] + peaks[27:])
