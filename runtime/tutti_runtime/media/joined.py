"""Splits audio files that were joined end to end. In most formats, FFmpeg would read only the first."""

import bisect
import itertools
import re

from tutti.errors import InvalidRequestError
from tutti_runtime.media.cancel import Cancelled, stop_if
from tutti_runtime.media.truncation import after_id3_tag, stated_size
from tutti_runtime.media.wav import sound_chunk

MAX_FILES = 10_000
# How each format begins. All are long enough not to occur in sound by chance. Each pattern starts with a
# literal, which is many times quicker to search for than a choice.
_SIGNATURES = {
    "wav": rb"RIFF....WAVE",
    "rf64": rb"RF64....WAVE",
    "w64": rb"riff\x2e\x91\xcf\x11\xa5\xd6",
    "aiff": rb"FORM....AIF[FC]",
    "caf": rb"caff\0\x01\0\0desc",
    "au": rb"\.snd\0\0\0.....\0\0\0",
    "amr": rb"#!AMR(?:-WB)?\n",
    "flac": rb"fLaC[\0\x80]\0\0\x22",
    "ogg": rb"OggS\0\x02\0{8}",
    "matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",
    "mp4": rb"ftyp(?<=\0\0\0.ftyp)[\w ]{4}",
    # The first frame of an MP3 file, which most encoders fill with its length.
    "mpeg": rb"\xff[\xe2-\xfb]..\0{9,32}(?:Xing|Info)\0\0\0",
    # Not the tag that a WAV or AIFF file has in a chunk.
    "id3": rb"ID3(?<!(?:id3|ID3) ....ID3)[\x02-\x04]\0.[\0-\x7f]{4}[A-Z][A-Z0-9]{2}",
}
_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _SIGNATURES.items()}
# These may have FLAC's signature inside them, and need not state where they end.
_FLAC_WRAPPERS = ("matroska", "caf")
_MPEG_FRAME = re.compile(rb"\xff[\xe0-\xff]")


def split_files(data: bytes, cancelled: Cancelled) -> list[bytes]:
    """Each file in `data`, which is usually one."""
    # Most spoken questions are such a WAV, and need not wait for a search.
    is_one_wav = (sound := sound_chunk(data)) and sound.start + sound.size == len(data)
    if is_one_wav or _format_at(data, after_id3_tag(data)) is None:
        return [data]
    signatures, starts = _signatures(data), [0]
    while (start := _next_start(data, starts[-1], signatures)) is not None:
        stop_if(cancelled)
        starts.append(start)
    return [data[_own_start(data, start) : end] for start, end in itertools.pairwise([*starts, len(data)])]


def _own_start(data: bytes, start: int) -> int:
    """An ID3 tag helps FFmpeg to recognise an MP3 file. Before other formats, it is in the way."""
    after = after_id3_tag(data, start)
    return start if _format_at(data, after) == "mpeg" else after


def _signatures(data: bytes) -> list[tuple[int, str]]:
    found = []
    for name, pattern in _PATTERNS.items():
        matches = list(itertools.islice(pattern.finditer(data), MAX_FILES + 1))
        if len(matches) > MAX_FILES:
            problem = f"The audio is over {MAX_FILES:,} files joined end to end. Encode it as one."
            raise InvalidRequestError(problem, code="invalid_audio")
        found += [(match.start() - 4 * (name == "mp4"), name) for match in matches]
    return sorted(found)


def _next_start(data: bytes, start: int, signatures: list[tuple[int, str]]) -> int | None:
    start = after_id3_tag(data, start)
    own = _format_at(data, start)
    end = _earliest_end(data, start, own)
    for at, name in signatures[bisect.bisect_left(signatures, (end, "")) :]:
        is_wrapped_flac = own in _FLAC_WRAPPERS and name == "flac" and at > end
        is_wrapped_mp3 = own == "wav" and name == "mpeg" and at == end
        is_only_a_tag = name == "id3" and _format_at(data, after_id3_tag(data, at)) is None
        if not (is_wrapped_flac or is_wrapped_mp3 or is_only_a_tag):
            return at
    return None


def _earliest_end(data: bytes, start: int, name: str | None) -> int:
    """A signature before this belongs to the file's own metadata or attachments."""
    if sound := sound_chunk(data, start):
        return sound.start
    if name == "id3":  # Some programs put a new tag before the old one.
        start = after_id3_tag(data, start)
    elif name == "ogg":  # Each of a file's tracks has a first page, and they all come first.
        while _PATTERNS["ogg"].match(data, start) and (following := data.find(b"OggS", start + 1)) > 0:
            start = following
    elif name in ("matroska", "mp4", "caf") and start < (end := stated_size(data, start)) <= len(data):
        return end
    return start + 1


def _format_at(data: bytes, at: int) -> str | None:
    if _MPEG_FRAME.match(data, at):
        return "mpeg"
    return next((name for name, x in _PATTERNS.items() if x.match(data, at + 4 * (name == "mp4"))), None)
