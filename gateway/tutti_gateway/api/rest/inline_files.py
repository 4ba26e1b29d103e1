"""Decodes the base64 files in a JSON body before it is parsed, since parsing would copy each several times.

In place of a file's base64, the parser sees that of its key in the request's `Uploads`.
"""

import base64
import json
import re
import urllib.parse
from collections.abc import Callable, Iterator

from tutti.errors import InvalidRequestError
from tutti_gateway.api.rest.chat.request import ParsedChat
from tutti_gateway.api.schemas.parsing import MAX_JSON_BYTES, check_json_size
from tutti_gateway.media.fetch import decode_base64
from tutti_gateway.media.uploads import KEY_PREFIX, SMALL_BYTES, Uploads

# A field that may hold a file, up to where its base64 begins.
_FIELD = re.compile(
    rb'"(?:data|(?P<url>(?:audio_|image_|video_)?url))"\s{0,64}:\s{0,64}"'
    rb'(?i:data:(?:[^"\\]|\\.){0,256}?;base64,)?(?(url)(?<=,))(?=[^",]{%d})' % (2 * SMALL_BYTES)
)
_ENCODED_PREFIX = base64.b64encode(KEY_PREFIX)
_STEP_BYTES = 256 << 10
# The longest escape is JSON's \uXXXX.
_ESCAPE_AT_END = re.compile(rb"[\\%][^\\%]{0,4}\Z")
_NO_SPACES = str.maketrans("", "", " \t\r\n")


def read_chat(body: bytes, uploads: Uploads, read: Callable[[bytes], ParsedChat]) -> ParsedChat:
    request = read(_without_files(body, uploads))
    # A tool's schema may have any fields, and all of them are part of the prompt.
    if any(_ENCODED_PREFIX.decode() in tool for tool in request.start.prompt.tools):
        return read(body)
    return request


def _without_files(body: bytes, uploads: Uploads) -> bytes:
    kept: list[bytes | memoryview] = []
    view, position = memoryview(body), 0
    for start, end, is_url in _long_fields(body):
        try:
            key = base64.b64encode(uploads.add(_decoded(body, start, end, is_url)))
        except (InvalidRequestError, ValueError):
            # Also invalid, so that it is reported later, with its field's path.
            key = _ENCODED_PREFIX + b"!"
        kept += [view[position:start], key]
        position = end
    kept.append(view[position:])
    check_json_size(sum(map(len, kept)))
    return b"".join(kept) if position else body


def _long_fields(body: bytes) -> Iterator[tuple[int, int, bool]]:
    """Each one's start and end, and whether it is in a URL."""
    position, last = 0, MAX_JSON_BYTES
    while (field := _FIELD.search(body, position, last)) and (end := body.find(b'"', field.end())) > 0:
        if body[end - 1] != ord("\\"):  # Base64 has no quotation mark.
            yield field.end(), end, bool(field["url"])
            last += end - field.end()
        position = end + 1


def _decoded(body: bytes, start: int, end: int, is_url: bool) -> bytearray:
    # Growing it piece by piece would leave copies behind in the heap.
    file, size = bytearray((end - start) * 3 // 4), 0
    for piece in _decoded_pieces(body, start, end, is_url):
        file[size : size + len(piece)] = piece
        size += len(piece)
    del file[size:]
    return file


def _decoded_pieces(body: bytes, start: int, end: int, is_url: bool) -> Iterator[bytes]:
    rest = ""
    while start < end:
        piece = body[start : min(start + _STEP_BYTES, end)]
        if start + len(piece) < end and (escape := _ESCAPE_AT_END.search(piece, len(piece) - 6)):
            piece = piece[: escape.start()]
        start += len(piece)
        text = json.loads(b'"' + piece + b'"') if b"\\" in piece else piece.decode("ascii")
        digits = rest + (urllib.parse.unquote(text) if is_url else text).translate(_NO_SPACES)
        # Padding is valid only at the very end, so it waits for whatever follows.
        whole = len(digits.rstrip("=")) // 4 * 4
        yield decode_base64(digits[:whole], "")
        rest = digits[whole : whole + 8]
    yield decode_base64(rest, "")
