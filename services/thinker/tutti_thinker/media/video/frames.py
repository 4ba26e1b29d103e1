"""Decodes the sampled frames of a video, and as few others as possible."""

import contextlib
import os
from collections.abc import Generator, Iterator

import av
import numpy as np
from numpy.typing import NDArray

from tutti_runtime.media.cancel import Cancelled, stop_if
from tutti_runtime.media.container import decoded, read_packets
from tutti_thinker.media.video.probe import Packets, VideoInfo, all_frames, invalid_video, open_video

Frames = Generator[av.VideoFrame, None, None]

# Each thread holds frames of its own, and the model needs cores too.
_THREADS = min(4, os.cpu_count() or 1)
# A frame that cannot be decoded is replaced by the one before, as in a player, but not for longer than this.
_MAX_LOST_SECONDS = 2.0


def chosen_frames(data: bytes, info: VideoInfo, numbers: list[int], cancelled: Cancelled) -> Frames:
    """A frame for each of `numbers`, which must be sorted."""
    done = 0
    if info.packets is not None:
        sources = info.packets.shown[numbers]
        stamps = info.packets.stamps[sources].tolist()
        with contextlib.closing(_skipping(data, info.packets, sources.tolist(), cancelled)) as frames:
            for frame in frames:
                while done < len(stamps) and frame.pts == stamps[done]:
                    yield frame
                    done += 1
                if done == len(stamps) or frame.pts is None or frame.pts > stamps[done]:
                    break
    # A frame is missing: the file is damaged, or decoding cannot start from its key frames.
    if done < len(numbers):
        yield from _without_skipping(data, info, numbers[done:], cancelled)


def _skipping(data: bytes, packets: Packets, sources: list[int], cancelled: Cancelled) -> Frames:
    """Skips packets instead of seeking, which needs an index and is inexact in many formats."""
    needed, wanted = _needed(packets, sources), set(sources)
    with open_video(data) as (container, stream):
        codec = _threaded(stream)
        # Only H.264 says for certain that no other frame refers to this one.
        unwanted = "NONREF" if codec.name == "h264" else "DEFAULT"
        for number, packet in zip(range(max(sources) + 1), read_packets(container, stream), strict=False):
            stop_if(cancelled)
            if not needed[number]:
                continue
            codec.skip_frame = "DEFAULT" if number in wanted else unwanted  # type: ignore[assignment]
            yield from decoded(stream, packet)
            if not needed[number + 1]:
                yield from decoded(stream, None)
                codec.flush_buffers()


def _needed(packets: Packets, sources: list[int]) -> NDArray[np.bool_]:
    """For each packet, and one past the last: whether it lies between a key frame and a wanted one."""
    needed = np.zeros(len(packets.stamps) + 1, np.bool_)
    needed[: packets.shown[0] + 1] = True  # The first packets may hold settings that no others repeat.
    for source in sources:
        key = int(packets.keys.searchsorted(source, "right")) - 1
        # A frame that is shown before its key frame also refers to the frames before that.
        if key >= 0 and packets.stamps[packets.keys[key]] > packets.stamps[source]:
            key -= 1
        needed[packets.keys[key] if key >= 0 else 0 : source + 1] = True
    return needed


def _without_skipping(data: bytes, info: VideoInfo, numbers: list[int], cancelled: Cancelled) -> Frames:
    with open_video(data) as (container, stream):
        _threaded(stream)
        frames = _numbered(all_frames(container, stream), info, cancelled)
        held = ahead = next(frames, None)
        for number in numbers:
            while ahead is not None and ahead[0] <= number:
                held, ahead = ahead, next(frames, None)
            if held is None or (number - held[0] - 1) * info.duration / info.frames > _MAX_LOST_SECONDS:
                seconds = number * info.duration / info.frames if info.times is None else info.times[number]
                raise invalid_video(
                    f"The video is damaged: nothing can be decoded near {seconds:.1f} s. Send a whole copy."
                )
            yield held[1]


def _numbered(
    frames: Iterator[av.VideoFrame], info: VideoInfo, cancelled: Cancelled
) -> Iterator[tuple[int, av.VideoFrame]]:
    stamps = None if info.packets is None else info.packets.stamps[info.packets.shown]
    for count, frame in enumerate(frames):
        stop_if(cancelled)
        yield count if stamps is None or frame.pts is None else int(stamps.searchsorted(frame.pts)), frame


def _threaded(stream: av.VideoStream) -> av.VideoCodecContext:
    codec = stream.codec_context
    codec.thread_type, codec.thread_count = "AUTO", _THREADS
    return codec
