"""A video's metadata, from its packets and first frame, since headers are often incomplete or wrong."""

import contextlib
import functools
import itertools
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import Notice
from tutti_runtime.media.container import (
    DECODER_OPTIONS,
    MAX_FRAME_PIXELS,
    MAX_HOURS,
    OPEN_FAILURES,
    decoded,
    open_container,
    read_packets,
)
from tutti_runtime.media.truncation import is_truncated
from tutti_thinker.media.patches import check_aspect

Integers = NDArray[np.int64]

MAX_FRAMES = MAX_HOURS * 3600 * 120
_CODE = "invalid_video"
invalid_video = functools.partial(InvalidRequestError, code=_CODE)
_REMEDY = "Send an mp4, mov, webm, mkv, avi or GIF file."
_RESEND = "Check that the whole file was sent."
_TRUNCATED = f"The video is truncated: it ends in the middle of its data. {_RESEND}"
# These store the order of decoding, from which FFmpeg can only guess when each frame is shown.
_GUESSED_TIMES = ("avi", "asf", "mpeg")
_NO_TIME = -(1 << 62)


@dataclass(frozen=True, eq=False)
class Packets:
    """A video stream's packets in the order of decoding, with times in the stream's own unit."""

    stamps: Integers
    # The numbers of the packets that decoding can start from.
    keys: Integers
    # The numbers of the packets that are shown, in the order of showing.
    shown: Integers
    # The file ends inside the last packet, which is not shown.
    is_cut: bool = False


@dataclass(frozen=True, eq=False)
class VideoInfo:
    duration: float
    frames: int
    # As displayed: upright, and in square pixels.
    height: int
    width: int
    has_sound: bool
    # When the first frame is shown, on the clock that the file's tracks share.
    start: float
    # Each frame's seconds after the first. None if the rate is constant.
    times: NDArray[np.float64] | None
    # To set a frame upright: whether to swap its axes, and then which of them to reverse.
    swap: bool
    flips: tuple[int, ...]
    # None if their times cannot be trusted, so that frames must be decoded and counted.
    packets: Packets | None
    # Why some of it is missing.
    notices: tuple[Notice, ...] = ()

    @property
    def nbytes(self) -> int:
        tables = [self.times, *(vars(self.packets).values() if self.packets else ())]
        return sum(table.nbytes for table in tables if isinstance(table, np.ndarray))


def probe_video(data: bytes) -> VideoInfo:
    """A truncated file is read as far as it goes, with a notice."""
    is_cut = is_truncated(data)
    try:
        return _probe(data, is_cut)
    except InvalidRequestError as error:
        if not is_cut:
            raise
        raise invalid_video(_TRUNCATED) from error


def _probe(data: bytes, is_cut: bool) -> VideoInfo:
    with open_video(data) as (container, stream):
        # PyAV tells a video's rotation only through its frames.
        if (first := next(all_frames(container, stream), None)) is None:
            raise invalid_video(f"The video has no frame that can be decoded. {_RESEND}")
        swap, flips = _orientation(first)
        size = first.height, max(1, round(first.width * (stream.sample_aspect_ratio or 1)))
        has_sound = bool(container.streams.audio)
    height, width = size[::-1] if swap else size
    check_aspect((height, width), _CODE)
    with open_video(data) as (container, stream):
        packets, last_length, trusted = _list_packets(container, stream, first.pts)
        duration, times = _timing(stream, packets.stamps[packets.shown], last_length)
        start = float((first.pts or 0) * (stream.time_base or 0))
    if duration > MAX_HOURS * 3600:
        raise invalid_video(f"The video is longer than the limit of {MAX_HOURS} hours. Send it in parts.")
    frames = len(packets.shown)
    table = packets if trusted else None
    problem = f"The video is truncated: it ends in the middle of its data, at {duration:.1f} s. {_RESEND}"
    notices = (Notice(code="media_truncated", message=problem),) if is_cut or packets.is_cut else ()
    return VideoInfo(duration, frames, height, width, has_sound, start, times, swap, flips, table, notices)


@contextlib.contextmanager
def open_video(data: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    if not data:
        raise invalid_video(f"The video is empty. {_REMEDY}")
    refusal = invalid_video(f"The file is not video in a known format, {OPEN_FAILURES}. {_REMEDY}")
    with open_container(data, refusal) as container:
        stills = Disposition.attached_pic | Disposition.timed_thumbnails
        stream = next((each for each in container.streams.video if not each.disposition & stills), None)
        if stream is None:
            raise invalid_video("The file has no video track. If it holds only sound, send it as audio.")
        if stream.codec_context is None:
            raise invalid_video("The video's codec is not one that can be decoded. Convert it to H.264.")
        if stream.width * stream.height > MAX_FRAME_PIXELS:
            raise invalid_video(f"The video's frames have over {MAX_FRAME_PIXELS:,} pixels. Scale it down.")
        stream.codec_context.options = dict(DECODER_OPTIONS)
        yield container, stream


def all_frames(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    for packet in itertools.chain(read_packets(container, stream), [None]):
        yield from decoded(stream, packet)


def _orientation(frame: av.VideoFrame) -> tuple[bool, tuple[int, ...]]:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, ()
    x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("5i", bytes(matrix))
    swap = abs(x_to_y) > abs(x_to_x)
    directions = (x_to_y, y_to_x) if swap else (y_to_y, x_to_x)
    return swap, tuple(axis for axis, direction in enumerate(directions) if direction < 0)


def _list_packets(
    container: InputContainer, stream: av.VideoStream, first_stamp: int | None
) -> tuple[Packets, int, bool]:
    """Also how long the last frame is shown, and whether a decoded frame can be identified by its time."""
    stamps, keys, kept = array("q"), array("q"), array("q")
    last, corrupt = (_NO_TIME, 0), False
    guessed = container.format.name in _GUESSED_TIMES and stream.codec_context.has_b_frames
    for number, packet in enumerate(read_packets(container, stream)):
        if number == MAX_FRAMES:
            raise invalid_video(f"The video has over {MAX_FRAMES:,} frames. Send it in parts.")
        stamp = packet.dts if guessed else packet.pts
        stamps.append(_NO_TIME if stamp is None else stamp)
        corrupt = packet.is_corrupt
        if packet.is_keyframe:
            keys.append(number)
        if not packet.is_discard:  # A trimmed video keeps the frames that its first ones refer to.
            kept.append(number)
            last = max(last, (stamps[-1], packet.duration or 0))
    if corrupt and kept and kept[-1] == len(stamps) - 1:
        kept.pop()
    if not kept:
        raise invalid_video(_TRUNCATED)
    times, starts, shown = np.array(stamps), np.array(keys), np.array(kept)
    if not _in_order(times, starts):
        return Packets(np.zeros_like(times), starts, shown, corrupt), last[1], False
    shown = shown[times[shown].argsort(kind="stable")]
    if guessed or first_stamp not in times[shown]:
        return Packets(times, starts, shown, corrupt), last[1], False
    # A recording that was cut from a stream begins with frames that cannot be decoded.
    return Packets(times, starts, shown[times[shown] >= first_stamp], corrupt), last[1], True


def _in_order(stamps: Integers, keys: Integers) -> bool:
    """False if times are missing, mostly alike, or start again, as where two recordings were joined."""
    if stamps.min() == _NO_TIME or (np.diff(stamps[keys]) < 0).any():
        return False
    return 2 * len(np.unique(stamps)) > len(stamps) + 1 or len(stamps) == 1


def _timing(
    stream: av.VideoStream, stamps: Integers, last_length: int
) -> tuple[float, NDArray[np.float64] | None]:
    """The duration, and each frame's time if the rate varies."""
    unit = stream.time_base or Fraction(1)
    rates = [rate for rate in (stream.guessed_rate, stream.average_rate) if rate]
    count, span = len(stamps), int(stamps[-1]) - int(stamps[0])
    if not span:
        return float(count * (last_length * unit or 1 / Fraction(rates[0] if rates else 25))), None
    ticks = (stamps - stamps[0]).astype(np.float64)
    step = Fraction(span, count - 1)
    if np.abs(ticks - np.linspace(0, span, count)).max() >= step / 4 or last_length > 2 * step:
        return float((span + (last_length or step)) * unit), ticks * float(unit)
    # Times are often rounded to milliseconds, so a stated rate that agrees with them is the more exact.
    slack = min(Fraction(1), step / 4) * unit
    exact = (1 / rate for rate in rates if abs((count - 1) / rate - span * unit) < slack)
    return float(count * next(exact, step * unit)), None
