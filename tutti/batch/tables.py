"""Reads CSV and TSV files, as spreadsheets and pandas save them."""

import collections
import contextlib
import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tutti.batch.fields import REQUEST_FIELDS, has_prompt, plain_name, unpacked
from tutti.batch.media import kind_of_file
from tutti.errors import InvalidRequestError, quoted

# The last is in no text. It reads a table of one column, whose commas are part of the prompt.
_DELIMITERS = ",\t;|\x1f"
_SUFFIXES = (".csv", ".tsv")
_LINES_TO_SNIFF = 40
_COLUMN_NAME = re.compile(r"[\w .:()#/-]{0,40}")
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,. ]\d{3}){1,6}")
_TEXT_FIELDS = ("audio", "voice", "speaker", "stop")
_FRACTION_FIELDS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

Lines = Callable[[], Iterator[str]]


def read_table(lines: Lines, suffix: str) -> Iterator[tuple[int, Any]] | None:
    """Each row's line and fields, or None if the file is not a table."""
    csv.field_size_limit(1 << 30)  # A cell may hold a whole file, as base64.
    start = list(itertools.islice(((n, x) for n, x in enumerate(lines()) if x.strip()), _LINES_TO_SNIFF))
    texts, is_named = [text for _, text in start], suffix.lower() in _SUFFIXES
    # A title may stand above the header.
    for index, (skipped, _) in enumerate(start):
        for delimiter in _DELIMITERS:
            if _is_header(texts[index:], delimiter, is_named, is_first=index == 0):
                return _rows(lines, skipped, delimiter)
    _refuse_table_without_prompts(texts, is_named)
    return None


def _is_header(lines: list[str], delimiter: str, is_named: bool, is_first: bool) -> bool:
    """A file of prompts may have a line with commas and the word "question", so its name decides a doubt."""
    names = next(_reader(lines[:1], delimiter))
    if not has_prompt(names):
        return False
    if len(names) == 1:
        return delimiter == _DELIMITERS[-1] and (is_named or is_first)
    widths = [len(row) for row in itertools.islice(_reader(lines[1:], delimiter), 3)]
    fits = len(names) in widths or (is_first and all(_IDENTIFIER.fullmatch(name) for name in names))
    return is_named or (fits and all(map(_COLUMN_NAME.fullmatch, names)))


def _refuse_table_without_prompts(lines: list[str], is_named: bool) -> None:
    for delimiter in _DELIMITERS:
        names, *rows = _reader(lines, delimiter)
        is_grid = len(names) > 1 and {len(row) for row in rows[:5]} == {len(names)}
        has_names = all(map(_IDENTIFIER.fullmatch, names))
        has_media = is_grid and all(any(map(kind_of_file, row)) for row in rows[:5])
        if (is_grid or has_names) if is_named else (is_grid and has_names) or has_media:
            raise InvalidRequestError(
                f"is a table with no column named prompt. Its first row is {quoted(names, 200)}. "
                'Name the column of prompts "prompt". A list of prompts alone may also be a .txt file.'
            )


def _reader(lines: Iterable[str], delimiter: str, **options: Any) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **options)


def _cells(lines: Lines, skipped: int, delimiter: str, **options: Any) -> Iterator[tuple[int, list[str]]]:
    reader, line = _reader(itertools.islice(lines(), skipped, None), delimiter, **options), skipped + 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        # The rows after a stray quote cannot be told apart, so this fails the file.
        raise InvalidRequestError(
            f"has a stray quote in the row at line {line} ({error}). "
            'Put that cell in quotes, and write each " in it twice.'
        ) from None


def _rows(lines: Lines, skipped: int, delimiter: str) -> Iterator[tuple[int, Any]]:
    quoting: int = csv.QUOTE_MINIMAL
    if delimiter == "\t":
        # Spreadsheets quote a TSV file's cells. Most other programs do not, and leave quotes as they are.
        try:
            collections.deque(_cells(lines, skipped, delimiter, strict=True), maxlen=0)
        except InvalidRequestError:
            quoting = csv.QUOTE_NONE
    rows = _cells(lines, skipped, delimiter, strict=True, quoting=quoting)
    _, header = next(rows)
    names = [plain if (plain := plain_name(name)) in REQUEST_FIELDS else name for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InvalidRequestError(f"has two columns named {quoted(twice[0])}. Number them, as in image_2.")
    # Concatenated files repeat the header.
    return ((line, _fields(names, cells)) for line, cells in rows if cells != header and not _is_rule(cells))


def _is_rule(cells: list[str]) -> bool:
    """The line under a markdown table's header."""
    return all(re.fullmatch(r"(:?-{3,}:?)?", cell) for cell in cells)


def _fields(names: list[str], cells: list[str]) -> dict[str, Any] | InvalidRequestError:
    if any(cells[len(names) :]):
        return InvalidRequestError(
            f"This row has {len(cells)} cells, and the header has {len(names)}. "
            "Put quotes around a cell that has the separator in it."
        )
    columns = enumerate(itertools.zip_longest(names, cells[: len(names)]), 1)
    return {name or f"column_{n}": _value(name, cell) for n, (name, cell) in columns if name or cell}


def _value(name: str, cell: str | None) -> Any:
    """The user's own columns stay text, so an id keeps its zeros. The server refuses a wrong value."""
    # A regular expression such as [12] would be taken for a list.
    if not cell or name not in REQUEST_FIELDS or name in ("guided_regex", "guided_grammar"):
        return cell or None
    if name in _TEXT_FIELDS:
        return unpacked(cell)
    text = unicodedata.normalize("NFKC", cell).lower()
    if name in _FRACTION_FIELDS:
        text = text.replace(",", ".")  # These are all below 10, so a comma is a decimal comma.
    elif _THOUSANDS.fullmatch(text):
        # 1.000 may mean one or a thousand.
        return cell if re.fullmatch(r"\d+\.000", text) else int(re.sub(r"\D", "", text))
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(scalar := json.loads(text), int | float):
            # pandas writes 12 as 12.0 in a column that has an empty cell.
            return int(scalar) if isinstance(scalar, float) and scalar.is_integer() else scalar
    return unpacked(cell)
