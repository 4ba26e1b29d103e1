"""Tells what a user's file contains from its bytes, since its name may be wrong."""

import io
import json
import re

_PICTURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*"
    rb"|....ftyp(avi[fs]|hei[cxms]|hev[cxms]|mif1|msf1)",
    re.DOTALL,
)
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1f]")


def text_encoding(data: bytes) -> str:
    """The Unicode encoding (UTF-8, -16 or -32) of a text that begins with these bytes."""
    return json.detect_encoding(data)


def is_binary(text: str) -> bool:
    """Some binary files decode without an error. Real text has no NUL, and few other control characters."""
    return "\0" in text or len(_CONTROL.findall(text)) > len(text) / 3


def media_kind(data: bytes) -> str | None:
    """One of "image", "video" and "audio", or None for anything else."""
    if _PICTURE.match(data):
        return "image"
    import av  # Every `tutti` command imports this module, and few need FFmpeg.

    # MP4, WebM and Ogg hold sound or video, so only their tracks can tell.
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open anything else.
        with av.open(io.BytesIO(data), "r", options={"protocol_whitelist": "none"}) as container:
            cover_art = av.stream.Disposition.attached_pic
            if any(not track.disposition & cover_art for track in container.streams.video):
                return "video"
            return "audio" if container.streams.audio else None
    except (av.FFmpegError, ValueError):
        return None
