"""Tells what a user's file contains from its bytes, since its name may be wrong."""

import io
import json
import re

_PICTURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftyp(avif|heic|heix|mif1)",
    re.DOTALL,
)


def text_encoding(data: bytes) -> str:
    """The encoding of a text that begins with these bytes: UTF-8, unless a byte order mark says otherwise."""
    found = json.detect_encoding(data)
    # Its other answers are guesses from zero bytes, which would read some binary files as text.
    return found if found in ("utf-16", "utf-32") else "utf-8-sig"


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
