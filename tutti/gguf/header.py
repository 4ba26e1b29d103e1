"""The header of a GGUF file: its keys, and its table of tensors.

The `gguf` library's reader needs the whole file, and takes seconds over a large vocabulary.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tutti.errors import SetupError, quoted

T = TypeVar("T")

MAGIC = b"GGUF"
DOWNLOAD_AGAIN = "Download it again."

_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
# The `struct` code of each other type of value, by its number.
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_MAX_DIMENSIONS = 4
# A header's size is not stored, so ever more of the file is tried. Qwen's and Llama 3's fit in 8 MiB.
_READ_SIZES = (1 << 16, 1 << 23, 1 << 25, 1 << 27)


class TensorInfo(NamedTuple):
    filename: str
    # Outermost first, as torch has it.
    shape: tuple[int, ...]
    # ggml's number for its type.
    type: int
    # From the start of the file.
    offset: int


@dataclass(frozen=True)
class Strings:
    """An array of strings, which stays encoded: only the thinker needs a vocabulary."""

    data: bytes

    def decode(self) -> list[str]:
        data, unpack, position, strings = self.data, _LENGTH.unpack_from, 0, []
        while position < len(data):
            start = position + _LENGTH.size
            position = start + unpack(data, position)[0]
            strings.append(data[start:position].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class Header:
    # The model's name, for errors.
    title: str
    keys: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A key's value. One that has no `default` is required."""
        value = self.keys.get(key, default)
        if value is None:
            raise self.error(f"lacks the key {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"has the wrong type of value in the key {key}")
        return value

    def error(self, fault: str, remedy: str = "Download it again, or convert it again.") -> SetupError:
        return SetupError(f"The GGUF model {self.title} {fault}. {remedy}")


def read_header(title: str, filename: str, first_bytes: Callable[[str, int], bytes]) -> Header:
    """`title` names the file in errors."""
    for size in _READ_SIZES:
        parser = _Parser(first_bytes(filename, size))
        if not parser.data.startswith(MAGIC):
            raise SetupError(f"{title} is not a GGUF file: {_what_instead(parser.data)}")
        try:
            return Header(title, *parser.parse(filename))
        except EOFError:
            if len(parser.data) < size:
                break
        except ValueError as error:
            raise SetupError(f"The GGUF file {title} cannot be read: {error}") from error
    raise SetupError(f"The GGUF file {title} is cut short or damaged, in {parser.place}. {DOWNLOAD_AGAIN}")


def _what_instead(data: bytes) -> str:
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`."
    if data.lstrip().startswith(b"<"):
        return "it is a web page. Download the file itself, from the page's download link."
    if data[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "it is in GGML, the format before GGUF. Download a GGUF edition."
    return f"it {f'begins with {quoted(data[:4])}' if data else 'is empty'}. {DOWNLOAD_AGAIN}"


class _Parser:
    """Raises EOFError if `data` ends too soon, and ValueError with the cause and the remedy."""

    def __init__(self, data: bytes) -> None:
        self.data, self.place, self._position = data, "its first bytes", len(MAGIC)

    def parse(self, filename: str) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in _VERSIONS:
            found = "it is big-endian" if version >> 24 in _VERSIONS else f"it is of version {version}"
            raise ValueError(f"{found}. Use a little-endian file of version 2 or 3.")
        keys = dict(self._key() for _ in range(key_count))
        table = [self._tensor() for _ in range(tensor_count)]
        alignment = keys.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0:
            raise ValueError(f"the key general.alignment is {quoted(alignment)}. {DOWNLOAD_AGAIN}")
        start = self._position + -self._position % alignment
        return keys, {name: TensorInfo(filename, shape, kind, start + at) for name, shape, kind, at in table}

    def _key(self) -> tuple[str, Any]:
        name = self._string()
        self.place = f"or after the key {quoted(name)}"
        (kind,) = self._unpack("I")
        if kind == _STRING:
            return name, self._string()
        if kind != _ARRAY:
            return name, self._unpack(self._code(name, kind))[0]
        kind, count = self._unpack("IQ")
        if kind == _STRING:
            return name, self._strings(count)
        code = self._code(name, kind)
        return name, memoryview(self._take(count * struct.calcsize(code))).cast(code)  # type: ignore[call-overload]

    def _tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._string()
        self.place = f"or after the entry of the tensor {quoted(name)}"
        (dimensions,) = self._unpack("I")
        if dimensions > _MAX_DIMENSIONS:
            raise ValueError(f"the tensor {quoted(name)} has {dimensions} dimensions. {DOWNLOAD_AGAIN}")
        *sizes, kind, offset = self._unpack(f"{dimensions}QIQ")
        return name, tuple(reversed(sizes)), kind, offset

    def _code(self, key: str, kind: int) -> str:
        if kind not in _CODES:
            raise ValueError(f"the key {quoted(key)} has the unknown type {kind}. {DOWNLOAD_AGAIN}")
        return _CODES[kind]

    def _strings(self, count: int) -> Strings:
        data, unpack, end = self.data, _LENGTH.unpack_from, self._position
        try:
            for _ in range(count):
                end += 8 + unpack(data, end)[0]
        except (struct.error, OverflowError):
            raise EOFError from None
        return Strings(self._take(end - self._position))

    def _string(self) -> str:
        return self._take(*self._unpack("Q")).decode(errors="replace")

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _take(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        if self._position > len(self.data):
            raise EOFError
        return self.data[start : self._position]
