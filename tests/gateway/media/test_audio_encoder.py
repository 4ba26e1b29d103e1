import base64
import io
import wave

import av
import numpy as np
import pytest

from tutti.sound import whole_file
from tutti_gateway.api.encoding import Base64Stream
from tutti_gateway.media.audio_encoder import FORMATS, StreamEncoder

FILES = [name for name in FORMATS if name != "pcm"]


def tone(rate):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)).astype(np.float32)


def streamed(name, samples, rate, cuts=()):
    encoder = StreamEncoder(name, rate)
    return [*map(encoder.encode, np.split(samples, cuts)), encoder.finish()]


def seconds(file):
    with av.open(io.BytesIO(file)) as container:
        return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))


@pytest.mark.parametrize("rate", [16_000, 22_050, 24_000, 44_100])
def test_pcm_is_the_same_sound_at_24_khz(rate):
    pcm = np.frombuffer(b"".join(streamed("pcm", tone(rate), rate, [7, 1000, 1001, 9000])), "<i2")
    assert len(pcm) == 24_000
    assert np.abs(pcm / 32768 - tone(24_000))[50:-50].max() < 1e-3


def test_loud_samples_clip_and_do_not_wrap():
    pcm = b"".join(streamed("pcm", np.array([1.5, -1.5], np.float32), 24_000))
    assert list(np.frombuffer(pcm, "<i2")) == [32767, -32768]


@pytest.mark.parametrize("name", FORMATS)
def test_bytes_do_not_depend_on_chunk_sizes_and_come_before_the_end(name):
    pieces = streamed(name, tone(22_050), 22_050, [0, 1, 3, 500, 500, 11_000])
    assert b"".join(pieces) == b"".join(streamed(name, tone(22_050), 22_050))
    assert len(pieces[-1]) < sum(map(len, pieces)) / 3


@pytest.mark.parametrize("name", FILES)
def test_streams_and_whole_files_decode_to_their_length(name):
    pcm = b"".join(streamed("pcm", tone(22_050), 22_050))
    assert seconds(b"".join(streamed(name, tone(22_050), 22_050, [5000]))) == pytest.approx(1, abs=0.1)
    assert seconds(whole_file(pcm, name)) == pytest.approx(1, abs=0.1)


def test_whole_files_state_their_length():
    with wave.open(io.BytesIO(whole_file(bytes(4800), "wav"))) as file:
        assert (file.getnframes(), file.getframerate(), file.getnchannels()) == (2400, 24_000, 1)
    with av.open(io.BytesIO(whole_file(bytes(48_000), "flac"))) as container:
        assert container.duration == av.time_base


@pytest.mark.parametrize("name", FILES)
def test_no_sound_is_still_a_file(name):
    assert seconds(whole_file(b"", name)) < 0.3
    assert seconds(StreamEncoder(name, 22_050).finish()) < 0.3


def test_base64_pieces_join_as_text_and_hold_whole_samples():
    data, encoder = bytes(range(100)), Base64Stream()
    pieces = [encoder.encode(data[start : start + 7]) for start in range(0, 100, 7)]
    assert all(len(base64.b64decode(piece)) % 6 == 0 for piece in pieces)
    assert base64.b64decode("".join(pieces) + encoder.finish()) == data


@pytest.mark.parametrize("speed", [0.25, 0.4, 0.5, 0.9, 1.5, 2, 3, 4])
def test_speed_changes_the_length_and_not_the_pitch_however_the_stream_is_cut(speed):
    def stretched(cuts):
        encoder, samples = StreamEncoder("pcm", 22_050, speed), np.tile(tone(22_050), 4)
        return [*map(encoder.encode, np.split(samples, cuts)), encoder.finish()]

    pieces = stretched([1, 700, 20_000, 50_001])
    pcm = np.frombuffer(b"".join(pieces), "<i2")
    assert len(pcm) / 24_000 == pytest.approx(4 / speed, rel=0.03)
    assert np.abs(np.fft.rfft(pcm)).argmax() * 24_000 / len(pcm) == pytest.approx(440, abs=2)
    assert b"".join(pieces) == b"".join(stretched([]))
    assert len(pieces[-1]) < pcm.nbytes / 10


def test_samples_at_another_rate_keep_their_pitch_and_length():
    encoder = StreamEncoder("pcm", 22_050)
    pieces = [encoder.encode(tone(rate or 22_050), rate) for rate in (0, 16_000, 0)]
    pcm = np.frombuffer(b"".join([*pieces, encoder.finish()]), "<i2").reshape(3, 24_000)
    assert np.abs(pcm / 32768 - tone(24_000))[:, 50:-50].max() < 1e-3


@pytest.mark.parametrize("count", [0, 1, 300])
def test_a_stretched_stream_may_be_shorter_than_the_filters_window(count):
    encoder = StreamEncoder("pcm", 24_000, 0.25)
    assert len(encoder.encode(tone(24_000)[:count]) + encoder.finish()) <= 2 * 4 * count + 4096
