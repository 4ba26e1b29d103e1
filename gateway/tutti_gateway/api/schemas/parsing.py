"""Parses a request's JSON, within limits on its size and depth."""

import json
from typing import Any, NoReturn

from tutti.errors import InvalidRequestError, TooLargeError
from tutti_gateway.api.schemas.errors import invalid, shown_name

MAX_DEPTH = 128
# Once parsed, three bytes such as `[],` take twenty times as much memory.
MAX_VALUES = 500_000
# Without the files in it. Parsing copies text several times, and no prompt may pass 4 MB.
MAX_JSON_BYTES = 32 << 20
_COUNTED_AT_ONCE = 16 << 10


def parse_body(raw: bytes) -> Any:
    """The SDK merges `extra_body` into the top level, but examples for curl send it as a field."""
    body = parse_json(raw)
    if isinstance(body, dict) and isinstance(extra := body.get("extra_body"), dict):
        for name, value in extra.items():
            if body.get(name) is None:
                body[name] = value
            elif value not in (None, body[name]):
                raise invalid(shown_name(name), "has another value in extra_body. Give it once.")
    return body


def parse_json(body: bytes) -> object:
    check_json_size(len(body))
    # This also counts marks inside strings, but is far quicker than parsing. No real prompt has so many.
    containers = _count(body, b"[") + _count(body, b"{")
    if containers + _count(body, b",") > MAX_VALUES:
        raise TooLargeError(
            f"The JSON has more than {MAX_VALUES:,} commas and brackets. Send less, and files as base64.",
            code="request_too_large",
        )
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
        if containers <= MAX_DEPTH or not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    except ValueError as error:
        cause = str(error).partition(";")[0]  # What follows is advice for Python programmers.
        raise InvalidRequestError(f"The body is not valid JSON: {cause}.", code="invalid_json") from None
    raise InvalidRequestError(
        f"The body's JSON is nested too deeply. The limit is {MAX_DEPTH} levels.", code="invalid_json"
    )


def check_json_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise TooLargeError(
            f"Apart from its base64 files, the JSON passes the limit of {MAX_JSON_BYTES >> 20} MiB. Cut it.",
            code="request_too_large",
        )


def _count(body: bytes, mark: bytes) -> int:
    """Most of a large body is base64, which `find` scans many times faster than `count`."""
    total, at = 0, body.find(mark)
    while at >= 0:
        total += body.count(mark, at, at + _COUNTED_AT_ONCE)
        at = body.find(mark, at + _COUNTED_AT_ONCE)
    return total


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            x for y in level if isinstance(y, dict | list) for x in (y.values() if isinstance(y, dict) else y)
        ]
    return any(isinstance(x, dict | list) for x in level)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
