"""Decodes the base64 files in a JSON body before it is parsed, since parsing would copy each several times.

In place of a file's base64, the parser sees that of its key in the request's `Uploads`.
"""

import asyncio
import base64
import contextlib
import json
import re
import urllib.parse
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import TypeVar

from tutti.errors import InvalidRequestError
from tutti_gateway.api.rest.exchange import Exchange
from tutti_gateway.api.schemas.parsing import MAX_JSON_BYTES, check_json_size, parse_body
from tutti_gateway.media.fetch import decode_base64
from tutti_gateway.media.uploads import SMALL_BYTES, Uploads

T = TypeVar("T")

# A smaller body is parsed in less time than it takes to hand it to a thread.
_LARGE_BODY_BYTES = 256 << 10
# A JSON Schema may have any fields, and all of them reach the model as they are.
_SCHEMA_FIELDS = ("tools", "response_format", "text", "structured_outputs", "guided_json")
# A field that may hold a file, up to where its base64 begins.
_FIELD = re.compile(
    rb'"(?:data|(?P<url>(?:audio_|image_|video_)?url))"\s{0,64}:\s{0,64}"'
    rb'(?i:data:(?:(?:[^"\\]|\\.){0,256}?;base64|(?(url)(?!)|[^",]{0,256})),)?'
    rb'(?(url)(?<=,))(?=[^",]{%d})' % (2 * SMALL_BYTES)
)
_STEP_BYTES = 256 << 10
# The longest escape is JSON's \uXXXX.
_ESCAPE_AT_END = re.compile(rb"[\\%][^\\%]{0,4}\Z")
_NO_SPACES = str.maketrans("", "", " \t\r\n")


async def read_with_files(
    exchange: Exchange, read: Callable[[bytes], T], verbatim: Collection[str] = ()
) -> T:
    """`verbatim` are top-level fields, besides the schemas, in which a field such as `data` is no file."""

    def run(body: bytes) -> T:
        return read(_without_files(_in_utf8(body), exchange.call.uploads, {*_SCHEMA_FIELDS, *verbatim}))

    if len(exchange.body) > _LARGE_BODY_BYTES:
        return await asyncio.to_thread(run, exchange.take_body())
    return run(exchange.take_body())


def _in_utf8(body: bytes) -> bytes:
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        with contextlib.suppress(UnicodeError):  # The parser reports it.
            return body.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    return body


def _without_files(body: bytes, uploads: Uploads, verbatim: Set[str]) -> bytes:
    keys = {
        (start, end): _key(body, start, end, is_url, uploads) for start, end, is_url in _long_fields(body)
    }
    if not keys:
        return body
    if isinstance(fields := parse_body(short := _replaced(body, keys)), dict):
        strings = set(re.split(b'[",]', json.dumps([fields.get(name) for name in verbatim]).encode()))
        if not strings.isdisjoint(keys.values()):
            return _replaced(body, {span: key for span, key in keys.items() if key not in strings})
    return short


def _key(body: bytes, start: int, end: int, is_url: bool, uploads: Uploads) -> bytes:
    try:
        return base64.b64encode(uploads.add(_decoded(body, start, end, is_url)))
    except (InvalidRequestError, ValueError):
        # Also invalid, so that it is reported later, with its field's path.
        return b"%d!" % start


def _replaced(body: bytes, keys: Mapping[tuple[int, int], bytes]) -> bytes:
    kept: list[bytes | memoryview] = []
    view, position = memoryview(body), 0
    for (start, end), key in keys.items():
        kept += [view[position:start], key]
        position = end
    kept.append(view[position:])
    check_json_size(sum(map(len, kept)))
    return b"".join(kept)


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
