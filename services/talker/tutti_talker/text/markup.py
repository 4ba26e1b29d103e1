"""Removes the markup that spans several words: HTML tags, entities and the URLs of markdown links.

Also reads a table's check marks and inch marks, which would be dropped as emoji and as quotes.
"""

import html

import regex

from tutti_talker.text.word_normalizer import GAP

_OPENERS = "<]&"
_MARKUP = regex.compile(
    r"""
    </?(?:a|b|i|u|p|br|hr|em|strong|su[bp]|code|pre|div|span|img|[uo]l|li|h[1-6]|table|t[rdh])
        (?:\ [a-z-]+="[^"\n]*")*\ ?/?>
    | \]\((?:[^\s()]|\([^\s()]*\))*(?:\ "[^"\n]*")?\)
    | &(?:amp|lt|gt|quot|apos|nbsp|[mn]dash);
    """,
    regex.VERBOSE,
)
_BLOCK_TAG = regex.compile(r"</?(?:p|br|hr|pre|div|li|h\d|t[rdh])\b")
# Limits both how long text waits for markup to close, and the work for each character.
_MAX_MARKUP_LENGTH = 500
_CELL_ENDS = "|\n"
_CHECKS, _CROSSES = "✅✓✔☑", "❌✗✘✕✖❎×"
_LENGTH = regex.compile(r"(?:^|[(*x×–-])[\p{N}./]*\p{N}$")
_MAX_LENGTH_CHARACTERS = 16


class MarkupFilter:
    """Reads a character at a time, so the result does not depend on how the text was split."""

    def __init__(self) -> None:
        self._held = ""

    def push(self, text: str) -> str:
        return "".join(map(self._read, text))

    def finish(self) -> str:
        """The text that was held back in case it was markup. A link's unfinished URL is dropped."""
        return "" if self._held.startswith("](") else self._held

    def _read(self, char: str) -> str:
        if not self._held and char not in _OPENERS:
            return char
        held, self._held = self._held, ""
        match = _MARKUP.fullmatch(held + char, partial=True) if len(held) < _MAX_MARKUP_LENGTH else None
        if match is None:
            return held + self._read(char)
        if match.partial:
            self._held = held + char
            return ""
        return _plain(held + char)


class CheckMarkReader:
    """Says a mark that is all of a table's cell, or all that follows a colon. Elsewhere it is decoration."""

    def __init__(self, yes: str, no: str) -> None:
        self._words = dict.fromkeys(_CHECKS, yes) | dict.fromkeys(_CROSSES, no)
        self._previous = self._mark = ""

    def push(self, text: str) -> str:
        return "".join(map(self._read, text))

    def _read(self, char: str) -> str:
        if char in " \t\r\ufe0f*":
            return "" if self._mark else char
        mark, previous, self._mark, self._previous = self._mark, self._previous, "", char
        if mark:
            return f" {self._words[mark] if char in _CELL_ENDS else mark} {char}"
        if char in self._words and previous in ("|", ":", "："):
            self._mark = char
            return ""
        return char


class InchMarkReader:
    """Writes 24" as 24in, unless the mark closes a quotation."""

    def __init__(self) -> None:
        self._word, self._in_quotation = "", False

    def push(self, text: str) -> str:
        return "".join(map(self._read, text))

    def _read(self, char: str) -> str:
        word = self._word
        self._word = "" if char.isspace() else word[-_MAX_LENGTH_CHARACTERS:] + char
        if char not in '"“”″\n':
            return char
        if (char == "″" or (char in '"”' and not self._in_quotation)) and _LENGTH.search(word):
            return "in"
        may_open = char == '"' and not self._in_quotation and not word[-1:].isalnum()
        self._in_quotation = char == "“" or may_open
        return char


def _plain(markup: str) -> str:
    if markup.startswith("&"):
        return html.unescape(markup)
    if markup.startswith("<sup"):
        return "^"
    return "\n" if _BLOCK_TAG.match(markup) else GAP
