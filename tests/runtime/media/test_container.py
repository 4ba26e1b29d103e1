"""What an untrusted file can make FFmpeg do: open nothing else, and take little memory."""

import io
import os
import select
import socket
import struct
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.clips import encode
from tests.support.pictures import frames, picture, video
from tests.support.processes import HOST, clean_environment
from tutti.errors import InvalidRequestError
from tutti_runtime.media.audio import decode_audio
from tutti_thinker.media.video.probe import probe_video

SCRIPTS = {
    "concat": "ffconcat version 1.0\nfile '{}'\n",
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
    "dash": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period><AdaptationSet '
    'mimeType="video/mp4"><Representation><BaseURL>{}</BaseURL></Representation></AdaptationSet></Period></MPD>',
}


class Watch:
    """A file and a port of this test's own, which tell whether anything has come to them."""

    def __init__(self, folder, listener):
        self.path, self._listener = folder / "private.ts", listener
        self.url = f"http://{HOST}:{listener.getsockname()[1]}/private.ts"
        self.path.write_bytes(video(frames(4), kind="ts", sound=np.zeros(8000)))
        os.utime(self.path, (0, 1))  # So old that a read renews it.

    @property
    def touched(self):
        return self.path.stat().st_atime > 0 or bool(select.select([self._listener], [], [], 0)[0])


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server((HOST, 0)) as listener:
        yield Watch(tmp_path, listener)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_list_of_other_files_is_refused_and_opens_none(script, watch):
    for target in (watch.path.name, watch.path, watch.path.as_uri(), watch.url):
        for read in (decode_audio, probe_video):
            with pytest.raises(InvalidRequestError, match="in a known format"):
                read(SCRIPTS[script].format(target).encode())
    assert not watch.touched


def test_without_the_guard_such_a_list_would_be_followed(watch):
    with av.open(io.BytesIO(SCRIPTS["concat"].format(watch.path.name).encode())) as container:
        assert container.streams.video
    if not watch.touched:
        pytest.skip("This file system keeps no times of reading, so only the refusals show the guard.")


def test_a_movie_whose_data_is_in_another_file_opens_none(watch):
    """QuickTime's alias: a record of fixed fields, then the path as an extra of type 2."""
    name = str(watch.path).encode()
    alias = bytes(130) + struct.pack(">hh", 1, 1) + bytes(16) + struct.pack(">hh", 2, len(name)) + name
    alias += bytes(len(name) % 2) + struct.pack(">hh", -1, 0)
    data = bytearray(video(frames(4), kind="lossless-mov"))
    at = data.index(b"dref") + 12
    data[at : at + 12] = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size = data.rindex(box, 0, at) - 4
        struct.pack_into(">I", data, size, struct.unpack_from(">I", data, size)[0] + len(alias))
    with pytest.raises(InvalidRequestError, match="no frame"):
        probe_video(bytes(data))
    assert not watch.touched


def test_no_format_that_is_read_takes_its_pictures_from_a_series_of_files():
    for still in ("PNG", "JPEG", "BMP"):
        with pytest.raises(InvalidRequestError, match="not video"):
            probe_video(picture(format=still) * 3)


def muxed(muxer, packet, codec, tracks=1, **settings):
    file = io.BytesIO()
    with av.open(file, "w", muxer) as output:
        for stream in [output.add_stream(codec, **settings) for _ in range(tracks)]:
            made = av.Packet(packet)
            made.stream, made.pts, made.dts, made.time_base = stream, 0, 0, Fraction(1, 1000)
            output.mux(made)
    return file.getvalue()


def silent_packet(container):
    with av.open(io.BytesIO(encode(np.zeros(48000), 48000, container, channels=2))) as file:
        return bytes(list(file.demux())[2])


@pytest.mark.parametrize(("container", "codec", "count"), [("flac", "flac", 5000), ("m4a", "aac", 50_000)])
def test_a_packet_that_holds_minutes_of_sound_is_refused_undecoded(container, codec, count):
    one = silent_packet(container)
    with pytest.raises(InvalidRequestError, match="one packet"):
        decode_audio(muxed("matroska", one * count, codec, rate=48000))


def test_a_file_of_very_many_tracks_is_refused():
    assert len(decode_audio(muxed("mov", bytes(400), "pcm_s16le", 64)))
    with pytest.raises(InvalidRequestError, match="over 64 tracks"):
        decode_audio(muxed("mov", bytes(400), "pcm_s16le", 65))


PEAK = """
import contextlib, re, sys
from tutti.errors import InvalidRequestError
from tutti_runtime.media.audio import decode_audio
with contextlib.suppress(InvalidRequestError):
    decode_audio(sys.stdin.buffer.read())
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_opening_a_file_decodes_no_huge_frame_that_its_header_calls_small():
    huge = picture(Image.new("L", (15000, 15000)), compress_level=1)
    data = muxed("mov", huge, "png", width=16, height=16, pix_fmt="gray")
    run = subprocess.run(
        [sys.executable, "-c", PEAK], input=data, env=clean_environment(), capture_output=True
    )
    assert int(run.stdout) << 10 < 15000 * 15000
    with pytest.raises(InvalidRequestError):
        probe_video(data)
