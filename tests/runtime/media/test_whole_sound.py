"""Files as programs really write them give all of their sound, or a notice that names the cause."""

import io
import struct
import wave

import av
import numpy as np
import pytest

from tests.runtime.media.test_audio import assert_tone, pcm, refusal, tone, wav
from tests.support.clips import CONTAINERS, encode
from tutti_runtime.media.audio import probe_audio
from tutti_runtime.media.cancel import never
from tutti_runtime.media.joined import MAX_FILES
from tutti_runtime.media.truncation import after_id3_tag

OTHERS = {
    "aiff": ("aiff", "pcm_s16be"),
    "caf": ("caf", "pcm_s16le"),
    "au": ("au", "pcm_s16be"),
    "w64": ("w64", "pcm_s16le"),
    "aac": ("adts", "aac"),
    "ogg-flac": ("ogg", "flac"),
    "mka-flac": ("matroska", "flac"),
}
KINDS = [*CONTAINERS, *OTHERS]
SOUND = pcm(tone(16000))
ID3 = b"ID3\x03\0\0\0\0\0\x10TIT2\0\0\0\x06\0\0\0Title"


def chunk(name, content):
    return name + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)


LIST = chunk(b"LIST", b"INFO" + chunk(b"ICMT", b"A comment. " * 99))
TRAILERS = [b"", LIST, chunk(b"id3 ", ID3), LIST + chunk(b"cue ", bytes(4)), ID3, b"TAG" + b"Title" * 25]


def file_of(kind, seconds=1.0, rate=16000, pitch=440, tracks=1):
    if kind in CONTAINERS:
        return encode(tone(rate, seconds, pitch), rate, kind)
    file = io.BytesIO()
    with av.open(file, "w", format=OTHERS[kind][0]) as output:
        for stream in [output.add_stream(OTHERS[kind][1], rate=rate, layout="mono") for _ in range(tracks)]:
            frame = av.AudioFrame.from_ndarray(tone(rate, seconds, pitch)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = rate, 0
            output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def read(data):
    sound = probe_audio(data, None, None, never)
    return sound.decode(16000, never), [notice.code for notice in sound.notices]


def assert_whole(data, sound=SOUND):
    samples, notices = read(data)
    np.testing.assert_array_equal(samples, np.frombuffer(sound, "<i2") / np.float32(32768))
    assert not notices


def test_pythons_wave_on_a_pipe():
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError("Illegal seek")

    with pytest.raises(OSError), wave.open(pipe := Pipe(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        for start in range(0, len(SOUND), 3200):
            writer.writeframesraw(SOUND[start : start + 3200])
    assert pipe.getvalue()[40:44] == struct.pack("<I", 3200)
    assert_whole(pipe.getvalue())


@pytest.mark.parametrize("trailer", TRAILERS, ids=lambda x: x[:4].decode("latin-1"))
@pytest.mark.parametrize("size", [None, 0, 1000, 1001, 0x7FFFFFFF, 0xFFFFFFFF])
def test_any_stated_size_and_any_metadata_after_the_sound(size, trailer):
    assert_whole(wav(SOUND, size=size) + trailer)
    assert_whole(2 * (wav(SOUND, size=size) + trailer), 2 * SOUND)


def test_sound_that_spells_a_chunk_is_sound():
    sound = SOUND[:1000] + b"abcd\x10\0\0\0" + SOUND[1008:]
    assert_whole(wav(sound, size=1000), sound)


def test_sound_after_metadata_and_in_a_second_chunk():
    assert_whole(wav(SOUND) + LIST + SOUND, 2 * SOUND)
    assert_whole(wav(SOUND) + chunk(b"data", SOUND), 2 * SOUND)


def test_an_aiff_that_states_too_little():
    data = file_of("aiff")
    at = data.index(b"SSND") + 4
    for size in (0, 1008):
        samples, notices = read(data[:at] + struct.pack(">I", size) + data[at + 4 :])
        assert (len(samples), notices) == (16000, [])


@pytest.mark.parametrize(
    "kinds",
    [
        *((x, x) for x in KINDS),
        ("wav", "mp3"),
        ("mp3", "wav"),
        ("flac", "ogg"),
        ("m4a", "flac"),
        ("caf", "flac"),
    ],
)
@pytest.mark.parametrize("rate", [16000, 48000])
def test_joined_files(kinds, rate):
    samples, notices = read(file_of(kinds[0], 2) + file_of(kinds[1], 2, rate, pitch=880))
    assert len(samples) / 16000 == pytest.approx(4, abs=0.25)
    assert_tone(samples[:32000], seconds=2)
    assert_tone(samples[-32000:], seconds=2, pitch=880)
    assert not notices


def untagged_mp3(**options):
    """As `lame` writes it."""
    data = file_of("mp3", 2, **options)
    return data[after_id3_tag(data) :]


@pytest.mark.parametrize("kind", KINDS)
def test_an_mp3_without_a_tag_after_another_file(kind):
    samples, notices = read(file_of(kind, 2) + untagged_mp3(pitch=880))
    assert (len(samples) / 16000, notices) == (pytest.approx(4, abs=0.25), [])
    assert_tone(samples[-32000:], seconds=2, pitch=880)


def test_an_mp3_inside_a_wav_or_with_two_tags_is_one_file():
    for data in (wav(untagged_mp3(), tag=0x55) + LIST, 2 * ID3 + untagged_mp3()):
        samples, notices = read(data)
        assert (len(samples) / 16000, notices) == (pytest.approx(2, abs=0.25), [])


# ADTS states no length.
@pytest.mark.parametrize("kind", [x for x in KINDS if x not in ("m4a", "aac")])
def test_a_truncated_file_gives_the_rest_and_a_notice(kind):
    data = file_of(kind, 8)
    assert read(data)[1] == []
    samples, notices = read(data[: len(data) * 3 // 4 + 1])
    assert_tone(samples[: 4 * 16000], seconds=4)
    assert notices in (["media_truncated"], ["audio_damaged"])


def test_a_truncated_file_without_its_index_is_refused():
    assert "truncated" in refusal(file_of("m4a", 8)[:20_000])


@pytest.mark.parametrize("kind", ["mp3", "flac", "ogg", "m4a"])
def test_a_hole_gets_a_notice(kind):
    data = file_of(kind, 8)
    third = len(data) // 3
    assert read(data[:third] + bytes(third) + data[2 * third :])[1] == ["audio_damaged"]


def test_a_joined_file_that_cannot_be_read_and_a_second_track_get_notices():
    assert read(wav(SOUND) + wav(SOUND, tag=0x1234))[1] == ["audio_damaged"]
    assert read(file_of("mka-flac", tracks=2))[1] == ["sound_tracks_ignored"]


def test_the_limit_on_joined_files():
    assert "10,000 files" in refusal(wav(bytes(2)) * (MAX_FILES + 1))
