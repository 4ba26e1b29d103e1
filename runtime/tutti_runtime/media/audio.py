"""Decodes an audio file's bytes to mono samples: all of its sound, or a notice of what is missing."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import Notice
from tutti_runtime.media.cancel import Cancelled, never, stop_if
from tutti_runtime.media.container import MAX_HOURS, OPEN_FAILURES, open_container, read_packets
from tutti_runtime.media.joined import split_files
from tutti_runtime.media.truncation import after_id3_tag, is_truncated, stated_size
from tutti_runtime.media.wav import with_true_size

Samples = NDArray[np.float32]

_MIN_RATE, _MAX_RATE = 1_000, 768_000
# Samples handled at a time. A codec's own frames are so small that Python would be most of the cost.
_BLOCK = 1 << 15
# A smaller jump in the timestamps is jitter. Filling it with silence would make a click.
_MIN_GAP_SECONDS = 0.1
# The power of two channels' difference, divided by that of their sum. For wide stereo it is about 1.
_OPPOSITE_PHASE_RATIO = 10
# A real packet of compressed sound is a frame or a few, and under half of this.
_MAX_PACKET_BYTES, _MAX_FLAC_FRAMES = 1 << 18, 64
_FLAC_SYNC_CODES = (b"\xff\xf8", b"\xff\xf9")
_FORMATS_WITH_A_COUNT = ("flac", "ogg", "au")
# Encoders' padding, or a tag that is taken for a frame, comes to less.
_MIN_MISSING_SECONDS = 0.25
_MAX_NOTICES = 4
_RESEND = "Check that the whole file was sent."
_REMEDY = "Send a wav, mp3, flac, ogg, m4a or webm file."
_invalid = functools.partial(InvalidRequestError, code="invalid_audio")


class TooLongError(InvalidRequestError):
    """The audio is longer than `max_seconds`, or than `MAX_HOURS`."""


class _UnreadableError(InvalidRequestError):
    """A file has no sound that can be read."""


_unreadable = functools.partial(_UnreadableError, code="invalid_audio")


@dataclass(frozen=True)
class ProbedAudio:
    """A file whose length is known, and whose samples take no memory yet."""

    # More than one, if files were joined end to end.
    files: list[bytes]
    # Without the gaps.
    seconds: float
    # Each gap's position and length, in seconds. A negative first length means an early start.
    gaps: list[tuple[float, float]]
    # Why some of its sound is missing.
    notices: list[Notice]

    @property
    def seconds_with_gaps(self) -> float:
        return self.seconds + max(0, sum(gap for _, gap in self.gaps))

    def decode(self, rate: int, cancelled: Cancelled) -> Samples:
        blocks = map(_mono, _converted(_frames(self.files, cancelled, []), frame_size=_BLOCK))
        samples = _joined(_converted(blocks, layout="mono", rate=rate), round(self.seconds * rate))
        if not len(samples):
            raise _invalid(
                "The audio has no samples that can be read. Check that the whole recording was sent."
            )
        gaps = [(round(at * rate), round(gap * rate)) for at, gap in self.gaps]
        return _with_gaps(samples, gaps) if gaps else samples


def decode_audio(
    data: bytes,
    rate: int = 16000,
    *,
    start: float | None = None,
    max_seconds: float | None = None,
    cancelled: Cancelled = never,
) -> Samples:
    """The file's first sound track, as the mean of its channels. A damaged file gives what can be read.

    With a video's `start`, the audio stays in sync with it: what comes before that moment is dropped,
    and a late beginning or a gap is filled with silence. Raises `CancelledError` once `cancelled` is true.
    """
    return probe_audio(data, start, max_seconds, cancelled).decode(rate, cancelled)


def probe_audio(
    data: bytes, start: float | None, max_seconds: float | None, cancelled: Cancelled
) -> ProbedAudio:
    """Measures by decoding: a header's duration may be missing or wrong, and a small file can hold days."""
    if not data:
        raise _invalid(f"The audio is empty. {_REMEDY}")
    seconds = silence = 0.0
    gaps = []
    notices: list[Notice] = []
    files = split_files(data, cancelled)
    for frame in _frames(files, cancelled, notices):
        if not _MIN_RATE <= frame.sample_rate <= _MAX_RATE:
            raise _invalid(
                f"The audio's sample rate is {frame.sample_rate} Hz. "
                f"Use one from {_MIN_RATE} to {_MAX_RATE} Hz."
            )
        if start is not None and frame.time is not None:
            gap = frame.time - start - seconds - silence
            if gap > _MIN_GAP_SECONDS or (gap and not seconds):
                gaps.append((seconds, gap))
                silence += gap
        seconds += frame.samples / frame.sample_rate
        if max_seconds is not None and seconds + silence > max_seconds:
            raise _too_long(f"{max_seconds:g} seconds")
        if seconds + max(silence, 0) > MAX_HOURS * 3600:
            raise _too_long(f"{MAX_HOURS} hours")
    return ProbedAudio(files, seconds, gaps, notices[:_MAX_NOTICES])


def _with_gaps(samples: Samples, gaps: list[tuple[int, int]]) -> Samples:
    pieces = np.split(samples, [at for at, _ in gaps])
    timed = np.zeros(max(1, len(samples) + sum(gap for _, gap in gaps)), np.float32)
    position = 0
    for piece, gap in zip(pieces, [0, *(gap for _, gap in gaps)], strict=True):
        position += gap
        kept = piece[max(0, -position) :]
        timed[max(0, position) :][: len(kept)] = kept
        position += len(piece)
    return timed


def _frames(files: list[bytes], cancelled: Cancelled, notices: list[Notice]) -> Iterator[av.AudioFrame]:
    """The sound of each file in turn. Whatever cannot be read is named in `notices`."""
    for number, file in enumerate(files):
        try:
            yield from _file_frames(file, cancelled, notices)
        except _UnreadableError:
            if len(files) == 1:
                raise
            problem = f"The audio is {len(files)} files joined, and number {number + 1} cannot be read."
            notices.append(Notice(code="audio_damaged", message=f"{problem} {_RESEND}"))


def _file_frames(data: bytes, cancelled: Cancelled, notices: list[Notice]) -> Iterator[av.AudioFrame]:
    is_cut = is_truncated(data)
    problem = f"The file is not audio in a known format, {OPEN_FAILURES}. {_REMEDY}"
    if is_cut:
        problem = f"The audio is truncated, and what is left of it cannot be read. {_RESEND}"
    seconds = failed_seconds = 0.0
    data = with_true_size(data)
    with open_container(data, _unreadable(problem)) as container:
        stream = _sound_track(container, notices)
        for packet in itertools.chain(read_packets(container, stream), [None]):
            stop_if(cancelled)
            if packet is not None:
                _check_packet(packet, stream.codec_context.name)
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:  # The packets after a damaged one may be intact.
                failed_seconds += float((packet.duration or 0) * packet.time_base) if packet else 0
                continue
            for frame in frames:
                seconds += frame.samples / (frame.sample_rate or 1)
                yield frame
        missing = max(failed_seconds, _stated_seconds(container, stream, data) - seconds)
    if is_cut:
        problem = f"The audio is truncated: it is shorter than its header says, and ends at {seconds:.1f} s."
        notices.append(Notice(code="media_truncated", message=f"{problem} {_RESEND}"))
    elif missing > _MIN_MISSING_SECONDS:
        problem = f"The audio is truncated or damaged: {missing:.1f} s of it cannot be read."
        notices.append(Notice(code="audio_damaged", message=f"{problem} {_RESEND}"))


def _sound_track(container: InputContainer, notices: list[Notice]) -> av.AudioStream:
    if not (tracks := container.streams.audio):
        raise _unreadable(f"The file has no sound track. {_REMEDY}")
    if tracks[0].codec_context is None:
        raise _unreadable(f"The audio's codec is not one that can be decoded. {_REMEDY}")
    if len(tracks) > 1:
        message = f"The file has {len(tracks)} sound tracks, and only the first is read. Mix them into one."
        notices.append(Notice(code="sound_tracks_ignored", message=message))
    return tracks[0]


def _stated_seconds(container: InputContainer, stream: av.AudioStream, data: bytes) -> float:
    """0 unless the file counts its samples. For other files, FFmpeg's duration is an estimate."""
    name = container.format.name
    has_count = name == "mp3" and 0.95 * len(data) < stated_size(data, after_id3_tag(data)) <= len(data)
    if not (has_count or name in _FORMATS_WITH_A_COUNT) or not (stream.duration and stream.time_base):
        return 0
    return float(stream.duration * stream.time_base)


def _check_packet(packet: "av.Packet[Any]", codec: str) -> None:
    """PyAV decodes all of a packet at once, before its length can be checked against a limit."""
    too_large = packet.size > _MAX_PACKET_BYTES and not codec.startswith("pcm_")
    # A dozen bytes of FLAC can be a megabyte of silence. Counting sync codes gives an upper bound on frames.
    too_dense = codec == "flac" and sum(map(bytes(packet).count, _FLAC_SYNC_CODES)) > _MAX_FLAC_FRAMES
    if too_large or too_dense:
        raise _invalid(f"The audio has too much sound in one packet. Encode it again. {_REMEDY}")


def _converted(frames: Iterable[av.AudioFrame], **target: Any) -> Iterator[av.AudioFrame]:
    """The frames as float32. Each change of rate, format or channels in the file needs a new resampler."""
    for _, run in itertools.groupby(frames, lambda x: (x.sample_rate, x.format.name, x.layout.name)):
        yield from _resampled(run, av.AudioResampler(format="flt", threads=1, **target))


def _resampled(frames: Iterable[av.AudioFrame], resampler: av.AudioResampler) -> Iterator[av.AudioFrame]:
    try:
        for frame in frames:
            frame.pts = None  # A damaged file's timestamps may jump.
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
    except av.FFmpegError as error:
        raise _invalid("The audio's rate or channels cannot be converted. Send it as 16 kHz mono.") from error


def _mono(frame: av.AudioFrame) -> av.AudioFrame:
    # FFmpeg's own downmix needs the channel layout, which many files do not give.
    channels = frame.layout.nb_channels
    # Cleaned before resampling, which would spread one bad sample over its neighbours.
    packed = np.nan_to_num(frame.to_ndarray(), posinf=0, neginf=0).clip(-1, 1).reshape(-1, channels)
    mean = np.einsum("sc->s", packed) / channels
    if channels == 2:
        # A miswired cable inverts one channel, and then the sound is in their difference.
        difference = packed[:, 0] - mean
        if np.square(difference).sum() > _OPPOSITE_PHASE_RATIO * np.square(mean).sum():
            mean = difference
    mono = av.AudioFrame.from_ndarray(mean[None], format="flt", layout="mono")
    mono.sample_rate = frame.sample_rate
    return mono


def _joined(frames: Iterable[av.AudioFrame], length: int) -> Samples:
    """Fills one array, where `concatenate` would hold a long recording twice."""
    samples = np.empty(length, np.float32)
    filled = 0
    for frame in frames:
        fitting = frame.to_ndarray()[0, : length - filled]
        samples[filled : filled + len(fitting)] = fitting
        filled += len(fitting)
    return samples[:filled]


def _too_long(limit: str) -> TooLongError:
    message = f"The audio is longer than the limit of {limit}. Send it in parts."
    return TooLongError(message, code="invalid_audio")
