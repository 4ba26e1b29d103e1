import io
import struct
import tracemalloc

import av
import numpy as np
import pytest

from tests.support.clips import CONTAINERS, encode
from tutti.errors import InvalidRequestError
from tutti_runtime.media import audio
from tutti_runtime.media.audio import decode_audio
from tutti_runtime.media.cancel import CancelledError


def tone(rate, seconds=1.0, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def assert_tone(samples, seconds=1.0, pitch=440, level=0.5, rate=16000):
    assert samples.dtype == np.float32
    assert len(samples) / rate == pytest.approx(seconds, abs=0.15)  # Lossy codecs pad.
    middle = samples[len(samples) // 4 : -len(samples) // 4]
    assert np.abs(np.fft.rfft(middle)).argmax() * rate / len(middle) == pytest.approx(pitch, abs=5)
    assert middle.std() * 2**0.5 == pytest.approx(level, rel=0.1)


def wav(body, rate=16000, channels=1, bits=16, tag=1, size=None):
    """A plain header, which has no channel layout."""
    block = channels * bits // 8
    fields = struct.pack("<IHHIIHH", 16, tag, channels, rate, rate * block, block, bits)
    riff, data = (len(body) + 36, len(body)) if size is None else (size, size)
    return b"RIFF" + struct.pack("<I", riff) + b"WAVEfmt " + fields + b"data" + struct.pack("<I", data) + body


def pcm(samples):
    return (samples * 32767).astype("<i2").tobytes()


def with_picture(muxer, video_codec, pixels, audio_codec=None):
    file = io.BytesIO()
    with av.open(file, "w", format=muxer) as output:
        video = output.add_stream(video_codec, rate=1, width=32, height=32, pix_fmt=pixels)
        sound = audio_codec and output.add_stream(audio_codec, rate=48000, layout="mono")
        output.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        output.mux(video.encode(None))
        if sound:
            frame = av.AudioFrame.from_ndarray(tone(48000)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = 48000, 0
            output.mux(sound.encode(frame) + sound.encode(None))
    return file.getvalue()


def refusal(data):
    with pytest.raises(InvalidRequestError) as caught:
        decode_audio(data)
    assert caught.value.code == "invalid_audio"
    return caught.value.message


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22050, 1), (44100, 2), (96000, 2)])
def test_every_container_at_any_rate(container, rate, channels):
    assert_tone(decode_audio(encode(tone(rate), rate, container, channels=channels)))


def test_the_rate_asked_for():
    assert_tone(decode_audio(encode(tone(44100), 44100), 24000), rate=24000)


def test_samples_at_the_right_rate_are_unchanged():
    np.testing.assert_array_equal(decode_audio(encode(tone(16000), 16000, codec="pcm_f32le")), tone(16000))


def test_resampling_keeps_the_last_samples():
    assert len(decode_audio(encode(tone(44100), 44100))) == 16000


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s24le", "pcm_s32le", "pcm_f64le", "pcm_mulaw"])
def test_wav_sample_formats(codec):
    assert_tone(decode_audio(encode(tone(8000), 8000, codec=codec)))


def test_vorbis():
    assert_tone(decode_audio(encode(tone(44100), 44100, "ogg", channels=2, codec="vorbis")))


def test_eight_planar_channels():
    assert_tone(decode_audio(encode(tone(48000), 48000, "ogg", channels=8)))


@pytest.mark.parametrize("channels", [2, 3, 7, 11, 64])
def test_the_last_of_any_number_of_channels_is_in_the_mix(channels):
    frames = np.zeros((16000, channels))
    frames[:, -1] = tone(16000)
    assert_tone(decode_audio(wav(pcm(frames), channels=channels)), level=0.5 / channels)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFFFFF, 0])
def test_a_streamed_wav_header(size):
    assert_tone(decode_audio(wav(pcm(tone(16000)), size=size)))


def test_webm_without_a_duration():
    data = encode(tone(48000), 48000, "webm", options={"live": "1"})
    with av.open(io.BytesIO(data)) as container:
        assert container.duration is None
    assert_tone(decode_audio(data))


def test_m4a_with_its_index_at_the_end():
    data = encode(tone(44100, 20), 44100, "m4a")
    assert data.index(b"moov") > 65536
    assert_tone(decode_audio(data), seconds=20)


def test_mp3_with_cover_art():
    data = with_picture("mp3", "png", "rgb24", "libmp3lame")
    assert data.startswith(b"ID3") and b"APIC" in data
    assert_tone(decode_audio(data))


@pytest.mark.parametrize(("muxer", "codec"), [("mp4", "aac"), ("matroska", "flac"), ("mpegts", "mp2")])
def test_the_sound_track_of_a_video(muxer, codec):
    assert_tone(decode_audio(with_picture(muxer, "mpeg4", "yuv420p", codec)))


def test_rate_and_channels_change_in_mid_file():
    bare = {"write_xing": "0", "id3v2_version": "0"}
    first = encode(tone(44100, 2), 44100, "mp3", channels=2, options=bare)
    second = encode(tone(22050, 2, pitch=880), 22050, "mp3", options=bare)
    samples = decode_audio(first + second)
    assert_tone(samples[:32000], seconds=2)
    assert_tone(samples[32000:], seconds=2, pitch=880)


def test_samples_that_are_not_numbers_harm_nothing():
    samples = tone(48000)
    samples[::50], samples[7], samples[9] = np.nan, np.inf, 3e38
    decoded = decode_audio(wav(samples.tobytes(), rate=48000, bits=32, tag=3))
    assert np.abs(decoded).max() <= 1
    assert_tone(decoded)


@pytest.mark.parametrize("container", ["wav", "mp3", "flac", "ogg", "webm"])
def test_a_damaged_tail_gives_what_was_readable(container):
    data = encode(tone(48000, 8), 48000, container)
    samples = decode_audio(data[: len(data) * 3 // 4 + 1])
    assert len(samples) > 4 * 16000
    assert_tone(samples[: 4 * 16000], seconds=4)


@pytest.mark.parametrize("container", CONTAINERS)
def test_random_damage_gives_samples_or_a_refusal(container):
    whole = np.frombuffer(encode(tone(16000, 0.5), 16000, container), np.uint8)
    rng = np.random.default_rng(0)
    for reach in [64, 600, len(whole)] * 15:
        data = whole.copy()
        data[rng.integers(reach, size=4)] = rng.integers(256, size=4)
        try:
            assert np.isfinite(decode_audio(data.tobytes())).all()
        except InvalidRequestError as error:
            assert error.code == "invalid_audio"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"Dear reader, this is a letter.\n" * 50, "not audio"),
        (with_picture("image2pipe", "png", "rgb24"), "not audio"),
        (with_picture("mp4", "mpeg4", "yuv420p"), "no sound track"),
        (wav(b""), "no samples"),
        (wav(bytes(2000), tag=0x1234), "codec"),
        (wav(bytes(2000), rate=1), "sample rate is 1 Hz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(data, cause):
    assert cause in refusal(data)


def test_stereo_in_opposite_phase_does_not_cancel():
    pair = np.stack([tone(16000, 5), -tone(16000, 5)], axis=1)
    np.testing.assert_allclose(decode_audio(wav(pcm(pair), channels=2)), pair[:, 0], atol=1e-4)


def test_a_recording_past_the_limit_is_refused_before_it_fills_memory(monkeypatch):
    monkeypatch.setattr(audio, "MAX_HOURS", 0.5)
    data = encode(np.zeros(1801 * 1000, np.float32), 1000, "flac")
    tracemalloc.start()
    try:
        assert "limit of 0.5 hours" in refusal(data)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_callers_limit_is_met_without_reading_the_rest():
    data, packets = wav(pcm(tone(16000, 100))), []
    assert len(decode_audio(data, max_seconds=100.001, cancelled=lambda: packets.append(1))) == 1_600_000
    whole = len(packets)
    with pytest.raises(audio.TooLongError, match="limit of 2 seconds"):
        decode_audio(data, max_seconds=2, cancelled=lambda: packets.append(1))
    assert len(packets) - whole < whole / 50


def test_cancelling_gives_no_samples():
    with pytest.raises(CancelledError):
        decode_audio(wav(pcm(tone(16000))), cancelled=lambda: True)
