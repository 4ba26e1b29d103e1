"""The large files of one request, each held once.

Protobuf copies a bytes field whenever it is set or read, and keeps every copy until its message is freed. So
inside the gateway a large file stays here, and its `Media.data` holds only a short key.
"""

import secrets
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tutti.pieces import PIECE_BYTES
from tutti.v1.prompt_pb2 import Media
from tutti_gateway.allocator import return_memory

# A file of up to this size stays in its message.
SMALL_BYTES = 4 << 10
# No client can know it, so no file is taken for a key. Its length is a multiple of 3, for base64.
KEY_PREFIX = secrets.token_bytes(18)


class MediaPiece(NamedTuple):
    """Stands in for a `media_piece` message, which is built only as it is sent."""

    kind: Callable[..., Any]
    uploads: "Uploads"
    key: bytes
    start: int

    def SerializeToString(self) -> bytes:
        data = self.uploads.find(self.key)[self.start : self.start + PIECE_BYTES]
        return bytes(self.kind(media_piece=bytes(data)).SerializeToString())


class Uploads:
    def __init__(self) -> None:
        self._files: dict[bytes, bytes | bytearray] = {}

    def add(self, data: bytes | bytearray) -> bytes:
        """What to put in `Media.data`. It depends on the content, since requests are routed by it."""
        if len(data) <= SMALL_BYTES:
            return bytes(data)
        key = KEY_PREFIX + zlib.crc32(data[:: len(data) // SMALL_BYTES]).to_bytes(4) + len(data).to_bytes(8)
        if key in self._files:
            key += len(self._files).to_bytes(4)
        self._files[key] = data
        return key

    def find(self, key: bytes) -> bytes | bytearray:
        """The file that `add` gave this value for."""
        return self._files.get(key, key)

    def detach(self, items: Iterable[Media], kind: Callable[..., Any]) -> list[MediaPiece]:
        """Like `pieces.detach_media`, but gives requests of type `kind`."""
        pieces = []
        for media in items:
            key = media.data
            media.size = len(self.find(key))
            media.ClearField("data")
            pieces += [MediaPiece(kind, self, key, start) for start in range(0, media.size, PIECE_BYTES)]
        return pieces

    def clear(self) -> None:
        """Frees the files now, even if a traceback still refers to the request."""
        return_memory(sum(map(len, self._files.values())))
        self._files.clear()
