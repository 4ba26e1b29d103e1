"""Corrects the size in a WAV or AIFF header. FFmpeg stops where the header says that the sound ends.

A program that writes to a pipe cannot go back to its header. It leaves 0 there, or a huge size, or the size
of its first write.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_ByteOrder = Literal["little", "big"]

# Sizes from about 2 GiB up stand for "unknown".
UNKNOWN_SIZE = 0x7FF00000
_HEADER_BYTES = 8
# Bounds the work on a file that has only tiny chunks.
_MAX_CHUNKS = 10_000
_CHUNK_NAME = re.compile(rb"[\w(][\w ()]{3}")
# Metadata that may follow the sound. These are long enough not to occur in it by chance.
_METADATA = re.compile(
    rb"LIST....(?:INFO|adtl)|(?:id3|ID3) ....ID3|ID3[\x02-\x04]\0.[\0-\x7f]{4}[A-Z][A-Z0-9]{2}|APETAGEX",
    re.DOTALL,
)
_MAX_METADATA_BYTES = 4 << 20
_ID3V1_BYTES = 128


class Chunk(NamedTuple):
    name: bytes
    # Where its content starts, and the size that it states.
    start: int
    size: int


def sound_chunk(data: bytes, at: int = 0) -> Chunk | None:
    """The chunk that holds the samples, if a WAV or AIFF file starts at `at`."""
    if data[at : at + 4] + data[at + 8 : at + 12] not in (b"RIFFWAVE", b"FORMAIFF", b"FORMAIFC"):
        return None
    order, position = _byte_order(data, at), at + 12
    for _ in range(_MAX_CHUNKS):
        chunk = _chunk_at(data, position, order)
        if chunk is None or chunk.name in (b"data", b"SSND"):
            return chunk
        position = chunk.start + chunk.size + chunk.size % 2
    return None


def with_true_size(data: bytes) -> bytes:
    """The file with all of its sound in one chunk of the right size. Other formats are returned unchanged."""
    if (sound := sound_chunk(data)) is None:
        return data
    order, view = _byte_order(data, 0), memoryview(data)
    spans = list(itertools.islice(_spans(data, sound, order), _MAX_CHUNKS))
    samples = [view[start:end] for is_sound, start, end in spans if is_sound]
    if (size := sum(map(len, samples))) == sound.size:
        return data
    others = [view[start:end] for is_sound, start, end in spans if not is_sound]
    body: list[bytes | memoryview] = [view[8 : sound.start - 4], size.to_bytes(4, order), *samples]
    if order == "big":  # AIFF may describe its samples after them.
        body += [bytes(size % 2), *others]
    return b"".join([view[:4], sum(map(len, body)).to_bytes(4, order), *body])


def _spans(data: bytes, sound: Chunk, order: _ByteOrder) -> Iterator[tuple[bool, int, int]]:
    """From the first sample on: whether each span of the file is sound, its start and its end."""
    position = sound.start + (sound.size if sound.start + sound.size <= len(data) else 0)
    yield True, sound.start, position
    end = len(data) - (_ID3V1_BYTES if data[-_ID3V1_BYTES:].startswith(b"TAG") else 0)
    is_odd = (position - sound.start) % 2
    while position + is_odd < end:
        # A chunk of an odd size should be followed by a byte of padding, but some writers leave that out.
        starts = (position + is_odd, position)
        if chunk := next(filter(None, (_whole_chunk_at(data, at, order) for at in starts)), None):
            is_sound, position, is_odd = chunk.name == sound.name, chunk.start + chunk.size, chunk.size % 2
            yield is_sound, chunk.start - (0 if is_sound else _HEADER_BYTES), position
            continue
        metadata = _METADATA.search(data, max(position, end - _MAX_METADATA_BYTES), end)
        if metadata and metadata.start() in starts:
            return
        start, position, is_odd = position, metadata.start() if metadata else end, 0
        yield True, start, position


def _whole_chunk_at(data: bytes, at: int, order: _ByteOrder) -> Chunk | None:
    """Samples can spell a name, and even a size that fits. They will hardly spell the next name too."""
    chunk = _chunk_at(data, at, order)
    if chunk is None or not _CHUNK_NAME.fullmatch(chunk.name) or chunk.start + chunk.size > len(data):
        return None
    end = chunk.start + chunk.size
    following = data[end : end + _HEADER_BYTES]
    is_followed = len(following) < _HEADER_BYTES or not any(following) or _CHUNK_NAME.search(following, 0, 5)
    return chunk if is_followed or _METADATA.match(data, at) else None


def _chunk_at(data: bytes, at: int, order: _ByteOrder) -> Chunk | None:
    start = at + _HEADER_BYTES
    if start > len(data):
        return None
    return Chunk(data[at : at + 4], start, int.from_bytes(data[at + 4 : start], order))


def _byte_order(data: bytes, at: int) -> _ByteOrder:
    return "little" if data.startswith(b"RIFF", at) else "big"
