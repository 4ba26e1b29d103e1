"""Splits an input file into records. Its content tells its format: prompts, JSON lines, JSON or a table."""

import contextlib
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tutti.batch import tables
from tutti.batch.fields import has_prompt
from tutti.errors import InvalidRequestError, SetupError, quoted
from tutti.files import is_binary, text_encoding

# The line where it starts, and its JSON value, or else the InvalidRequestError that says why it has none.
Record = tuple[int, Any]

_LINES_TO_SNIFF = 20
_NOT_TEXT = "is not text. Save it as UTF-8: prompts, JSON lines, a JSON array or CSV."
_OPENS_JSON = re.compile(r'[\[{\s]+$|[\[{\s]+"')
_SURELY_OPENS_JSON = re.compile(r'[\[{\s]+$|\[\s*(\{\s*"|"[^"]*"\s*,)')
_SPACE = re.compile(r"\s*")


def read_records(path: Path) -> Iterator[Record]:
    name = quoted(str(path), 200)
    try:
        line = 0
        for line, value in _records(path):
            yield line, _checked(value)
        if not line:
            raise InvalidRequestError("has no rows. Add one for each request.")
    except UnicodeError:
        raise SetupError(f"{name} {_NOT_TEXT}") from None
    except OSError as error:
        raise SetupError(f"Cannot read {name}: {error}.") from None
    except InvalidRequestError as error:
        raise SetupError(f"{name} {error.message}") from None


def _records(path: Path) -> Iterator[Record]:
    if not path.is_file():
        raise InvalidRequestError("is not a file. Give a file of prompts, JSON lines, a JSON array or CSV.")
    first = [text for _, text in itertools.islice(_filled_lines(path), _LINES_TO_SNIFF)]
    if not first:
        raise InvalidRequestError("is empty. Write one prompt, or one JSON object, on each line.")
    if is_binary("".join(first)):
        raise InvalidRequestError(_NOT_TEXT)
    if (document := _document(path, first)) is not None:
        return iter(document)
    table = None if _looks_like_json(first[0]) else tables.read_table(lambda: _lines(path), path.suffix)
    if table:
        return table
    if any(map(_looks_like_json, first)):
        return ((line, _json_line(text)) for line, text in _filled_lines(path))
    if {"[", "{"} & set(first) and any(text.startswith('"') for text in first):
        raise InvalidRequestError(f"has {quoted(first[0])} before its JSON. Remove all that is not JSON.")
    return _filled_lines(path)


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as raw:
        # With this error handler, a bad byte fails only its own record.
        file = io.TextIOWrapper(raw, text_encoding(raw.peek(4)), "surrogateescape")
        # Concatenated files have a byte order mark at the start of each part.
        yield from (text.lstrip("\ufeff") for text in file)


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((line, text) for line, text in enumerate(map(str.strip, _lines(path)), 1) if text)


def _checked(value: Any) -> Any:
    if not isinstance(value, Exception) and re.search(
        "[\udc80-\udcff]", json.dumps(value, ensure_ascii=False)
    ):
        return InvalidRequestError("This line is not UTF-8. Save the file as UTF-8.")
    return value


def _looks_like_json(text: str) -> bool:
    """Even broken JSON must not be sent as a prompt, but a prompt may begin with a bracket."""
    return text[:80].replace(" ", "").startswith(('{"', '[{"', "{'", "[{'"))


def _json_line(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        where = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return InvalidRequestError(f"This line is not valid JSON: {where}. Write one object a line.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep only the last of two fields with one name, such as a row's second image."""
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[name] != value for name, value in pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has the field {quoted(name)} twice")
    return fields


def _document(path: Path, first: list[str]) -> list[Record] | None:
    """The records of a JSON array, or of objects that are spread over lines. None for any other file."""
    if not _OPENS_JSON.match(first[0]) and first != ["[]"]:
        return None
    is_whole = [isinstance(_json_line(text), dict | list) for text in first[:2]]
    if len(first) > 1 and is_whole[0]:
        return None
    try:
        return list(_values("".join(_lines(path))))
    except (ValueError, RecursionError) as error:
        is_broken_line = is_whole[1:] == [True] and first[0] != "["
        if is_broken_line or not _SURELY_OPENS_JSON.match(first[0]):
            return None
        raise InvalidRequestError(f"is not valid JSON: {error}. Correct it.") from None


def _values(text: str) -> Iterator[Record]:
    decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
    line, counted, end = 1, 0, 0
    while (start := _after_space(text, end)) < len(text):
        value, end = decode(text, start)
        for position, item in _items(text, start, value):
            line, counted = line + text.count("\n", counted, position), position
            yield line, item


def _items(text: str, start: int, value: Any) -> Iterator[tuple[int, Any]]:
    """Each row in the value at `start`, and its position."""
    if name := _wrapped_rows(value):
        found = re.compile(rf'"{re.escape(name)}"\s*:\s*(?=\[)').search(text, start)
        start, value = found.end() if found else start, value[name]
    if not isinstance(value, list) or is_conversation(value):
        yield start, value
        return
    for item in value:
        start = _after_space(text, start + 1)
        yield start, item
        with contextlib.suppress(ValueError):  # Only the line numbers depend on it.
            start = _after_space(text, json.JSONDecoder().raw_decode(text, start)[1])


def _wrapped_rows(value: Any) -> str | None:
    """The field that holds the rows, in an object such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or has_prompt(value) or "body" in value:
        return None
    lists = {name: x for name, x in value.items() if isinstance(x, list)}
    names = [name for name, x in lists.items() if any(isinstance(y, dict) and has_prompt(y) for y in x)]
    return names[0] if len(names) == 1 else None


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(x, dict) and "role" in x and not has_prompt(x) for x in value)


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
