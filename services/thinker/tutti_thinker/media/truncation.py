"""Whether a file is shorter than its own structure says. FFmpeg does not report that."""

import struct

# A writer that cannot seek back to the header puts 0 there, or some size from about 2 GiB up.
_UNKNOWN_RIFF_SIZE = 0x7FF00000
# Some count the header twice.
_RIFF_SLACK = 64
_ASF_HEADER = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
# Bounds the work on a file that has only tiny parts.
_MAX_PARTS = 1_000_000


def is_truncated(data: bytes) -> bool:
    """False for formats that are written as a stream and state no length, such as a browser's webm."""
    try:
        if data[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
            return _mp4_end(data) > len(data)
        if data.startswith(b"\x1a\x45\xdf\xa3"):
            return _matroska_end(data) > len(data)
        if data.startswith(b"RIFF") and data[8:12] in (b"AVI ", b"WAVE"):
            size = int.from_bytes(data[4:8], "little")
            return len(data) + _RIFF_SLACK < size < _UNKNOWN_RIFF_SIZE
        if data.startswith((b"GIF87a", b"GIF89a")):
            return _gif_end(data) > len(data)
        if data.startswith(b"FLV"):
            return _flv_end(data) > len(data)
        if data.startswith(_ASF_HEADER) and (start := data.find(_ASF_PROPERTIES)) >= 0:
            size, flags = struct.unpack_from("<Q40xI", data, start + 40)
            return not flags & 1 and size > len(data)  # The flag marks a broadcast, which has no size.
    except (IndexError, struct.error):
        return True
    return False


def _mp4_end(data: bytes) -> int:
    position = 0
    for _ in range(_MAX_PARTS):
        if position + 8 > len(data):
            break
        size, kind = struct.unpack_from(">I4s", data, position)
        if size == 1:
            (size,) = struct.unpack_from(">Q", data, position + 8)
        # Some phones append notes of their own, which are not boxes.
        if size < 8 or (position + size > len(data) and kind not in (b"moov", b"moof", b"mdat")):
            break
        position += size
    return position


def _matroska_end(data: bytes) -> int:
    """The end of the second element, which holds all but the file's signature."""
    position = 0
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
