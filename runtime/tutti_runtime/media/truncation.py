"""Whether a file is shorter than its own structure says. FFmpeg does not report that."""

import struct

from tutti_runtime.media.wav import UNKNOWN_SIZE, sound_chunk

# Some writers count the header twice, or count a tag.
_SLACK_BYTES = 64
_ASF_HEADER = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
# Bounds the work on a file that has only tiny parts.
_MAX_PARTS = 1_000_000


def is_truncated(data: bytes) -> bool:
    """False for formats that are written as a stream and state no length, such as a browser's webm."""
    return stated_size(data, after_id3_tag(data)) > len(data)


def after_id3_tag(data: bytes, start: int = 0) -> int:
    if not data.startswith(b"ID3", start) or len(header := data[start : start + 10]) < 10:
        return start
    size = sum(byte << 7 * (3 - place) for place, byte in enumerate(header[6:]))
    has_footer = bool(header[5] & 0x10)
    return start + 10 + size + 10 * has_footer


def stated_size(data: bytes, start: int = 0) -> int:
    """Where the file that begins at `start` says that it ends, or 0 if it does not say."""
    head = data[start : start + 16]
    try:
        if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
            return _mp4_end(data, start)
        if head.startswith(b"\x1a\x45\xdf\xa3"):
            return _matroska_end(data, start)
        if sound := sound_chunk(data, start):
            return sound.start + sound.size - _SLACK_BYTES if sound.size < UNKNOWN_SIZE else 0
        if head.startswith(b"RIFF") and head[8:12] in (b"AVI ", b"WAVE"):
            size = int.from_bytes(head[4:8], "little")
            return start + size - _SLACK_BYTES if size < UNKNOWN_SIZE else 0
        if head.startswith((b"RF64", b"riff")):  # The two kinds of WAV with sizes of 64 bits.
            (size,) = struct.unpack_from("<Q", data, start + (20 if head[0] == ord("R") else 16))
            return start + size if size < UNKNOWN_SIZE else 0
        if head.startswith(b"caff") and (at := data.find(b"data\0\0\0\0", start)) >= 0:
            return at + 12 + int.from_bytes(data[at + 4 : at + 12])
        if head.startswith(b"OggS"):
            return _ogg_end(data)
        if head.startswith(b"\xff"):
            return _mp3_end(data, start)
        if data.startswith((b"GIF87a", b"GIF89a")):
            return _gif_end(data)
        if data.startswith(b"FLV"):
            return _flv_end(data)
        if data.startswith(_ASF_HEADER) and (at := data.find(_ASF_PROPERTIES)) >= 0:
            size, flags = struct.unpack_from("<Q40xI", data, at + 40)
            return 0 if flags & 1 else size  # The flag marks a broadcast, which has no size.
    except (IndexError, struct.error):
        return len(data) + 1
    return 0


def _ogg_end(data: bytes) -> int:
    """The end of the last page that has begun."""
    table = data.rfind(b"OggS\0") + 27
    segments = data[table - 1]
    return table + segments + sum(data[table : table + segments])


def _mp3_end(data: bytes, start: int) -> int:
    """Most encoders write a first frame that has the number of frames and bytes in place of sound."""
    for at in (start + 13, start + 21, start + 36):
        name, flags, size = struct.unpack_from(">4sI4xI", data, at)
        if name in (b"Xing", b"Info") and flags & 3 == 3:
            # Some count the tags too.
            return int(size) - 2 * _SLACK_BYTES
    return 0


def _mp4_end(data: bytes, start: int) -> int:
    position = start
    for _ in range(_MAX_PARTS):
        if position + 8 > len(data):
            break
        size, kind = struct.unpack_from(">I4s", data, position)
        if size == 1:
            (size,) = struct.unpack_from(">Q", data, position + 8)
        # Some phones append notes of their own, which are not boxes.
        if size < 8 or (position + size > len(data) and kind not in (b"moov", b"moof", b"mdat")):
            break
        if kind == b"ftyp" and position > start:  # Another file follows.
            break
        position += size
    return position


def _matroska_end(data: bytes, position: int) -> int:
    """The end of the second element, which holds all but the file's signature."""
    for _ in range(2):
        position += 4
        length = 9 - data[position].bit_length()
        mask = (1 << 7 * length) - 1
        size = int.from_bytes(data[position : position + length]) & mask
        if size == mask:  # Unknown.
            return 0
        position += length + size
    return position


def _flv_end(data: bytes) -> int:
    position = int.from_bytes(data[5:9]) + 4
    for _ in range(_MAX_PARTS):
        if position >= len(data) or data[position] not in (8, 9, 18):  # Sound, picture and metadata.
            break
        position += 15 + int.from_bytes(data[position + 1 : position + 4])
    return position


def _gif_end(data: bytes) -> int:
    position = 13 + _palette_bytes(data[10])
    while (kind := data[position : position + 1]) in (b"!", b","):
        position += 2 if kind == b"!" else 11 + _palette_bytes(data[position + 9])
        while data[position]:
            position += data[position] + 1
        position += 1
    return position


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
