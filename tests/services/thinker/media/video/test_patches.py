import functools
import gc
import io
import math
import struct
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.clips import encode
from tests.support.pictures import VIDEO_KINDS, frames, picture, pixels, video
from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.media.audio import decode_audio
from tutti_runtime.media.cancel import CancelledError, never
from tutti_thinker.media.patches import VisionSpec
from tutti_thinker.media.video import frames as video_frames
from tutti_thinker.media.video import probe as video_probe
from tutti_thinker.media.video.patches import video_patches
from tutti_thinker.media.video.plan import plan_video
from tutti_thinker.media.video.probe import probe_video

SPEC = VisionSpec()
# Two steps of 8-bit colour: torch and Pillow round differently.
ROUNDING = 2.01 / 255 / min(SPEC.std)


@functools.cache
def clip(kind, count=100, **codec_options):
    return video(frames(count), 25, kind, codec_options={"g": "12"} | codec_options)


def patches_of(data, **options):
    info = probe_video(data)
    plan, _ = plan_video(info, SPEC, MediaOptions(**{"min_pixels": 0} | options), None)
    steps = list(video_patches(data, info, SPEC, plan, never))
    assert len(steps) == plan.grid[0]
    return plan, torch.cat(steps)


def every_frame(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def expected_patches(images, plan):
    """transformers lays out each frame as a picture, and the first halves of two make a pair."""
    resized = [Image.fromarray(each).resize((plan.width, plan.height), Image.BICUBIC) for each in images]
    resized += resized[-1:] * (len(images) % 2)
    patches = Qwen2VLImageProcessorPil(do_resize=False)(images=resized, return_tensors="pt").pixel_values
    halves = patches.view(len(resized) // 2, 2, -1, 3, 2, 196)[..., 0, :]
    return halves.permute(0, 2, 3, 1, 4).reshape(-1, 1176)


def assert_shows(data, images, numbers=None, **options):
    plan, patches = patches_of(data, **options)
    numbers = numbers or torch.linspace(0, len(images) - 1, plan.frames).round().long().tolist()
    expected = expected_patches([images[number] for number in numbers], plan)
    torch.testing.assert_close(patches, expected, rtol=0, atol=ROUNDING)
    return plan


def remuxed(data, muxer, change):
    """`change` gets the list of video packets, and returns those to write."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=muxer) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def refusal(data):
    with pytest.raises(InvalidRequestError) as caught:
        patches_of(data)
    assert caught.value.code == "invalid_video"
    return caught.value.message


@pytest.fixture
def decodes(monkeypatch):
    """How many frames each call of a decoder gave."""
    counts, decoded = [], video_probe.decoded

    def counting(stream, packet):
        result = decoded(stream, packet)
        counts.append(len(result))
        return result

    for module in (video_probe, video_frames):
        monkeypatch.setattr(module, "decoded", counting)
    return counts


@pytest.mark.parametrize("kind", VIDEO_KINDS)
@pytest.mark.parametrize("count", [4, 23, 100])
def test_every_format_gives_what_decoding_all_of_it_gives(kind, count):
    info = probe_video(clip(kind))
    assert (info.frames, info.duration, info.height, info.width, info.has_sound) == (100, 4, 48, 64, False)
    plan = assert_shows(clip(kind), every_frame(clip(kind)), num_frames=count)
    assert plan.seconds_per_step == pytest.approx(8 / count)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mp4", {"x264-params": "open-gop=1:b-adapt=0:bframes=3"}),
        ("ts", {"x264-params": "open-gop=1:b-adapt=0:bframes=3"}),
        ("mkv", {"x264-params": "intra-refresh=1"}),
        ("hevc", {"x265-params": "log-level=none:open-gop=1:b-adapt=0:bframes=4:temporal-layers=3"}),
    ],
)
@pytest.mark.parametrize("count", [4, 7, 10, 18])
def test_key_frames_that_do_not_stand_alone(kind, options, count):
    data = clip(kind, **options)
    assert_shows(data, every_frame(data), num_frames=count)


@pytest.mark.parametrize("kind", ["mp4", "ts", "hevc", "webm", "vp9"])
def test_decoding_begins_at_the_key_frame_before_each_wanted_one(kind, decodes):
    patches_of(clip(kind), num_frames=4)
    assert sum(decodes) <= 30


def test_non_reference_frames_are_not_decoded(decodes):
    patches_of(clip("mp4", g="250", **{"x264-params": "b-adapt=0:bframes=3:b-pyramid=none"}), num_frames=4)
    assert sum(decodes) < 35


def test_probing_decodes_one_frame(decodes):
    probe_video(clip("mp4"))
    assert sum(decodes) == 1


def test_memory_does_not_grow_with_the_frames_taken():
    def peak(count):
        plan, _ = plan_video(info, SPEC, MediaOptions(num_frames=count), None)
        tracemalloc.start()
        for _ in video_patches(data, info, SPEC, plan, never):
            pass
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    data = clip("mp4")
    info = probe_video(data)
    assert peak(60)[0] < 1.2 * peak(6)[0]


def test_frames_are_freed_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        patches_of(clip("mp4"), num_frames=50)
        assert sum(type(each) is av.VideoFrame for each in gc.get_objects()) < 5
    finally:
        gc.enable()


@pytest.mark.parametrize(("count", "taken"), [(1, 1), (2, 2), (3, 2), (5, 4), (31, 6)])
@pytest.mark.parametrize("kind", ["lossless", "mp4"])
def test_short_videos(count, taken, kind):
    data = video(frames(count), 10, kind)
    plan = assert_shows(data, every_frame(data))
    assert (plan.frames, plan.seconds_per_step) == (taken, pytest.approx(2 * count / 10 / taken))


@pytest.mark.parametrize("options", [{"max_pixels": 6000}, {"min_pixels": 100_352}])
def test_resizing_is_bicubic_and_antialiased(options):
    images = frames(4, 150, 202)
    assert_shows(video(images), images, **options)


@pytest.mark.parametrize("fps", [Fraction(30000, 1001), 30, 60])
def test_times_rounded_to_milliseconds_are_still_a_constant_rate(fps):
    images = frames(92)
    data = video(images, fps)
    assert probe_video(data).duration == float(92 / fps)
    assert_shows(data, images, num_frames=15)


@pytest.mark.parametrize("kind", ["lossless", "mp4", "webm"])
def test_a_variable_rate_is_sampled_by_time(kind):
    times = [*np.arange(20) / 20, 1.5, 2.5, 3.9]
    data = video(frames(23), 10, kind, times=times)
    assert probe_video(data).duration == pytest.approx(4, abs=0.1)
    assert_shows(data, every_frame(data), [0, 11, 19, 20, 20, 21, 21, 22], num_frames=8)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("full_range", [False, True])
def test_colours_follow_the_files_own_tags(pixel_format, full_range):
    image = np.full((56, 56, 3), (220, 40, 90), np.uint8)
    tags = {"dst_colorspace": "ITU709", "dst_color_range": 1 + full_range}
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        stream = output.add_stream("ffv1", rate=1, width=56, height=56, pix_fmt=pixel_format)
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 1 + full_range
        frame = av.VideoFrame.from_ndarray(image).reformat(format=pixel_format, **tags)
        output.mux(stream.encode(frame) + stream.encode(None))
    plan, patches = patches_of(file.getvalue())
    torch.testing.assert_close(patches, expected_patches([image], plan), rtol=0, atol=1.5 * ROUNDING)


def test_a_slide_show_loses_no_slide():
    images = frames(3)
    assert_shows(video(images, times=[0, 0.1, 1.9]), images, [0, 1, 1, 2])


def test_a_browsers_webm_has_no_duration():
    data = video(frames(30), 10, "webm", muxer_options={"live": "1"})
    with av.open(io.BytesIO(data)) as container:
        assert container.duration is None
    assert assert_shows(data, every_frame(data)).frames == 6


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_phone_rotation(rotation, mirrored):
    images = frames(4, 50, 90)
    upright = [np.rot90(image, rotation // 90)[:, :: -1 if mirrored else 1] for image in images]
    plan = assert_shows(video(images, 2, "lossless-mov", rotation=rotation, mirrored=mirrored), upright)
    assert (plan.height > plan.width) == (rotation in (90, 270))


@pytest.mark.parametrize(("rotation", "size"), [(0, (48, 128)), (90, (128, 48))])
def test_pixels_that_are_not_square(rotation, size):
    info = probe_video(video(frames(4), 2, "mp4", pixel_aspect=Fraction(2), rotation=rotation))
    assert (info.height, info.width) == size


@pytest.mark.parametrize("second_start", [0, 2.2])
def test_recordings_of_two_sizes_joined(second_start):
    times = second_start + np.arange(20) / 10
    first, second = video(frames(20), 10, "ts"), video(frames(20, 96, 128, 1), 10, "ts", times=times)
    assert probe_video(first + second).duration == pytest.approx(4, abs=0.25)
    assert_shows(first + second, every_frame(first) + every_frame(second), num_frames=4)


def test_a_trimmed_mp4_hides_its_first_frames():
    def trimmed(packets):
        for packet in packets:
            packet.pts, packet.dts = (time - 5 * packet.duration for time in (packet.pts, packet.dts))
        return packets

    assert_shows(remuxed(clip("mp4"), "mp4", trimmed), every_frame(clip("mp4"))[5:])


def test_a_stream_joined_between_key_frames():
    data = remuxed(clip("ts"), "mpegts", lambda packets: packets[5:])
    assert_shows(data, every_frame(clip("ts"))[12:])


def test_an_avi_padded_with_empty_frames_keeps_its_duration():
    data = remuxed(clip("ts"), "avi", lambda packets: packets)
    assert probe_video(data).duration == pytest.approx(4, abs=0.1)


def test_a_gif_with_transparency_and_a_long_last_frame():
    images = [Image.fromarray(pixels(56, 56, seed)).quantize(4) for seed in range(3)]
    options = {"duration": [100, 100, 1800], "transparency": 2, "disposal": 2, "optimize": False}
    data = picture(images[0], "GIF", save_all=True, append_images=images[1:], **options)
    shown = [np.where(np.asarray(each)[..., None] == 2, 255, each.convert("RGB")) for each in images]
    assert probe_video(data).duration == 2
    assert_shows(data, shown, [0, 2, 2, 2])


@pytest.mark.parametrize("kind", ["lossless", "mp4", "webm", "ts"])
@pytest.mark.parametrize(("start", "seconds"), [(-0.5, 5), (0, 1.5), (0.7, 1)])
def test_audio_stays_in_sync_with_the_frames(kind, start, seconds):
    """The picture runs from 1 s to 3 s on the file's clock, and a beep sounds in its middle."""
    moments = start + np.arange(int(seconds * 16000)) / 16000
    sound = 0.5 * np.sin(2000 * moments) * (abs(moments - 1.1) < 0.1)
    data = video(frames(20), 10, kind, times=1 + np.arange(20) / 10, sound=sound, sound_start=1 + start)
    info = probe_video(data)
    samples = decode_audio(data, start=info.start)
    assert (info.duration, info.frames, info.has_sound) == (pytest.approx(2), 20, True)
    assert np.argmax(abs(samples) > 0.25) / 16000 == pytest.approx(1, abs=0.01)
    assert len(samples) / 16000 == pytest.approx(start + seconds, abs=0.1)


def test_a_gap_in_the_sound_becomes_silence():
    data = video(frames(30), sound=np.full(48000, 0.5))
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format="matroska") as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux(audio=0):
            if packet.size and not 1024 <= packet.pts < 2048:
                packet.stream = stream
                output.mux(packet)
    samples = decode_audio(file.getvalue(), start=0.0)
    np.testing.assert_array_equal(samples, np.repeat([0.5, 0, 0.5], [16384, 16384, 15232]))


def test_sound_that_ends_before_the_picture_begins_is_silence():
    data = video(frames(4), times=2 + np.arange(4) / 10, sound=np.full(8000, 0.5))
    assert decode_audio(data, start=probe_video(data).start).tolist() == [0]


@pytest.mark.parametrize("kind", ["mp4", "avi"])
def test_cancelling_stops_the_decoder(kind, decodes):
    info = probe_video(clip(kind))
    plan, _ = plan_video(info, SPEC, MediaOptions(num_frames=100, min_pixels=0), None)
    with pytest.raises(CancelledError):
        list(video_patches(clip(kind), info, SPEC, plan, lambda: sum(decodes) > 10))
    assert sum(decodes) < 15


@pytest.mark.parametrize("kind", ["mp4", "faststart", "mkv", "webm", "avi", "flv", "wmv", "gif"])
@pytest.mark.parametrize("kept", [0.5, 0.95])
def test_a_truncated_file_is_read_as_far_as_it_goes(kind, kept, tmp_path):
    if kind == "faststart":  # FFmpeg moves the index only in a file that has a name.
        with av.open(io.BytesIO(clip("mp4"))) as source:
            with av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as output:
                output.add_stream_from_template(source.streams.video[0])
                output.mux([packet for packet in source.demux() if packet.size])
            data = (tmp_path / "a.mp4").read_bytes()
    else:
        data = clip(kind)
    data = data[: int(len(data) * kept)]
    if kind == "mp4":  # Its index is at the end.
        assert "truncated" in refusal(data)
        return
    info = probe_video(data)
    assert [notice.code for notice in info.notices] == ["media_truncated"]
    assert 10 < info.frames <= 100
    plan, _ = plan_video(info, SPEC, MediaOptions(num_frames=8, min_pixels=0), None)
    assert list(video_patches(data, info, SPEC, plan, lambda: False))


@pytest.mark.parametrize("kind", ["mp4", "mkv", "gif"])
def test_bytes_after_the_end_are_harmless(kind):
    assert probe_video(clip(kind) + b"\x7fnotes that a phone added").frames == 100


def blanked(data, first, last):
    damaged = bytearray(data)
    with av.open(io.BytesIO(data)) as container:
        for packet in list(container.demux(video=0))[first:last]:
            damaged[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    return bytes(damaged)


def test_one_lost_frame_is_replaced_by_the_one_before():
    images = frames(10)
    data = blanked(video(images, 10, "lossless-mov"), 3, 4)
    assert_shows(data, images, [0, 2, 6, 9])


def test_a_long_stretch_of_damage_is_refused():
    assert "nothing can be decoded near 3.4 s" in refusal(blanked(clip("mp4"), 24, 100))


@pytest.mark.parametrize("kind", ["mp4", "webm", "ts", "avi", "gif"])
def test_random_damage_gives_patches_or_a_refusal(kind):
    random = np.random.default_rng(0)
    for _ in range(25):
        data = np.frombuffer(clip(kind, 14), np.uint8).copy()
        data[random.integers(len(data), size=8)] = random.integers(256, size=8)
        try:
            plan, patches = patches_of(data.tobytes(), max_pixels=4000, max_frames=6)
        except InvalidRequestError:
            continue
        assert len(patches) == math.prod(plan.grid)


def test_cover_art_is_not_video():
    art = b"\0image/png\0\3\0" + picture()
    frame = b"APIC" + struct.pack(">IH", len(art), 0) + art
    size = bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0))
    data = b"ID3\3\0\0" + size + frame + encode(np.zeros(16000), 16000, "mp3", options={"id3v2_version": "0"})
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video
    assert "no video track" in refusal(data)


def test_refusals_name_the_cause(monkeypatch):
    assert "empty" in refusal(b"")
    assert "not video" in refusal(b"<html>Sign in to watch</html>")
    assert "not video" in refusal(picture())
    assert "4 hours" in refusal(video(frames(2), times=[0, 15000]))
    assert "402×2" in refusal(video(frames(2, 2, 402)))
    monkeypatch.setattr(video_probe, "MAX_FRAMES", 99)
    assert "over 99 frames" in refusal(clip("mp4"))
    monkeypatch.setattr(video_probe, "MAX_FRAME_PIXELS", 3000)
    assert "over 3,000 pixels" in refusal(clip("mp4"))
