"""Reads a JSON object field by field. What nothing has read is refused by name, so nothing is ignored."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, TypeVar

from tutti.errors import InvalidRequestError, TooLargeError, quoted

T = TypeVar("T")

UINT32_MAX = 2**32 - 1
MAX_DEPTH = 128
# Once parsed, three bytes such as `[],` take twenty times as much memory.
MAX_VALUES = 500_000
MAX_LIST_ITEMS = 16_384
_COUNTED_AT_ONCE = 16 << 10
_MAX_NAME_LENGTH = 100
_TYPE_NAMES = {
    str: "a string",
    bool: "a boolean",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def invalid(param: str, problem: str, code: str | None = None) -> InvalidRequestError:
    return InvalidRequestError(f"{param} {problem}", param=param, code=code)


def unsupported(param: str, remedy: str = "Leave it out.") -> InvalidRequestError:
    return invalid(param, f"is not supported by this server. {remedy}", "unsupported_parameter")


def typed(value: object, kind: type[T], param: str) -> T:
    if type(value) is not kind:
        raise invalid(param, f"must be {_TYPE_NAMES[kind]}, but is {_TYPE_NAMES[type(value)]}.")
    if kind is str:
        try:
            str(value).encode()
        except UnicodeEncodeError:
            raise invalid(param, "holds half of a surrogate pair. Send valid Unicode.") from None
    return value


def whole_number(value: object, param: str, low: int, high: int) -> int:
    # Some languages write every number with a decimal point.
    number = typed(int(value) if isinstance(value, float) and value.is_integer() else value, int, param)
    if not low <= number <= high:
        raise invalid(param, f"must be from {low} to {high}, but is {quoted(number)}.")
    return number


def parse_json(body: bytes) -> object:
    # Counted with no regard for strings, which is far quicker than parsing. No prompt has so many.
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


def _count(body: bytes, mark: bytes) -> int:
    """Most of a large body is base64, which `find` passes many times faster than `count`."""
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


class Fields:
    """A field that is null counts as absent."""

    def __init__(self, value: object, path: str = "") -> None:
        members = typed(value, dict, path or "The request's body")
        self._unread: dict[str, Any] = {name: item for name, item in members.items() if item is not None}
        self._path = path

    @classmethod
    def of_body(cls, body: bytes) -> "Fields":
        fields = cls(parse_json(body))
        # The SDK merges `extra_body` into the top level, and examples for curl send it as it is.
        for name, value in fields.child("extra_body")._unread.items():
            if fields._unread.setdefault(name, value) != value:
                raise invalid(_shown(name), "has another value in extra_body. Give it once.")
        return fields

    def param(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def holds(self, name: str, kind: type = object) -> bool:
        return name in self._unread and isinstance(self._unread[name], kind)

    def get(self, name: str, kind: type[T]) -> T | None:
        return typed(self._unread.pop(name), kind, self.param(name)) if name in self._unread else None

    def text(self, name: str) -> str:
        return self.get(name, str) or ""

    def require(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise invalid(self.param(name), f"is missing. Give {_TYPE_NAMES[kind]}.", "missing_parameter")
        return value

    def integer(self, name: str, low: int = 0, high: int = UINT32_MAX) -> int | None:
        return whole_number(self._unread.pop(name), self.param(name), low, high) if self.holds(name) else None

    def number(self, name: str) -> float | None:
        if type(self._unread.get(name)) is int:
            return self.integer(name, -(2**53), 2**53)
        return self.get(name, float)

    def seed(self) -> int | None:
        seed = self.integer("seed", -(2**63), 2**64 - 1)
        return None if seed is None else seed % 2**64

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        value = self.get(name, str)
        if value is not None and value not in choices:
            raise invalid(self.param(name), f"cannot be {quoted(value)}. Choose from: {', '.join(choices)}.")
        return value

    def voice(self, name: str = "voice") -> str:
        if not self.holds(name, dict):
            return self.text(name)
        voice = self.child(name)
        chosen = voice.require("id", str)
        voice.finish()
        return chosen

    def child(self, name: str) -> "Fields":
        """An object that may be absent, and is then empty."""
        return Fields(self._unread.pop(name, {}), self.param(name))

    def items(self, name: str) -> list[tuple[Any, str]]:
        """Each item of a list that may be absent, with its path."""
        items, param = self.get(name, list) or (), self.param(name)
        if len(items) > MAX_LIST_ITEMS:
            problem = f"has {len(items):,} items, and the limit is {MAX_LIST_ITEMS:,}. Send fewer."
            raise invalid(param, problem, "too_many_items")
        return [(item, f"{param}[{n}]") for n, item in enumerate(items)]

    def skip(self, *names: str) -> None:
        """For fields that do not bear on the answer."""
        for name in names:
            self._unread.pop(name, None)

    def finish(self, neutral: Mapping[str, tuple[object, ...]] | None = None) -> None:
        """Refuses each field that is left, unless it has one of the `neutral` values, which ask nothing."""
        for name, value in self._unread.items():
            harmless = (neutral or {}).get(name)
            if harmless is None:
                raise unsupported(self.param(_shown(name)))
            if value not in harmless:
                raise unsupported(self.param(name), f"Leave it out, or set it to {json.dumps(harmless[0])}.")


def _shown(name: str) -> str:
    return name if name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH else quoted(name)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
