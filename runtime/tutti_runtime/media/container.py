"""Opens an untrusted audio or video file, and reads its packets."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from tutti.errors import InvalidRequestError

MAX_HOURS = 4
MAX_FRAME_PIXELS = 8192 * 8192
_MAX_TRACKS = 64
# FFmpeg's error does not tell these apart.
OPEN_FAILURES = f"is damaged, or has over {_MAX_TRACKS} tracks"
_OPTIONS = {
    # Only formats that hold their own data: a playlist or a concat script would open other files and URLs.
    "format_whitelist": "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,au,amr,avi,asf,flv,mpeg,mpegts,gif",
    "protocol_whitelist": "none",
    # FFmpeg would search the start of every wav for a disguised codec, which takes ten times the decoding.
    "max_probe_packets": "1",
    "max_streams": str(_MAX_TRACKS),
}
# For the decoders, which FFmpeg runs even to open a file. A frame may be larger than its header says.
DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}


def open_container(data: bytes, refusal: InvalidRequestError) -> InputContainer:
    try:
        return av.open(
            io.BytesIO(data),
            "r",
            options=DECODER_OPTIONS,
            container_options=_OPTIONS,
            metadata_errors="ignore",
        )
    except (av.FFmpegError, ValueError, OSError) as error:
        raise refusal from error


def read_packets(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """As many of a stream's packets as can be read. Empty ones, which would end a decoder, are left out."""
    # PyAV raises IndexError when a new stream appears in mid-file.
    with contextlib.suppress(av.FFmpegError, IndexError):
        yield from (packet for packet in container.demux(stream) if packet.size)


def decoded(stream: Stream, packet: "av.Packet[Any] | None") -> list[Any]:
    """A packet's frames, or for None those that the decoder still holds."""
    try:
        return list(stream.decode(packet))  # type: ignore[attr-defined]
    except av.FFmpegError:  # The packets after a damaged one may be intact.
        return []
