"""Turns written words into spoken ones: removes markdown's symbols, and turns its lines into breaks."""

import re
import unicodedata
from collections.abc import Sequence

import regex

from tutti_talker.text.maths import FRACTIONS, SUPERSCRIPTS, split_at_signs

# Appears among the words where a line, a heading or a list item ends.
BREAK = "\n"
# Marks where something silent was removed. Letters on both sides join into one word, but digits do not.
GAP = "\u200b"
# A dash between two words: a pause, unless a language reads it as a range.
DASH = "–"

_MAX_WORD_LENGTH = 200
# espeak-ng silently drops the end of a very long word. Chinese is split between two Han characters.
_SPOKEN_WORD = regex.compile(r"\S{1,40}(?!\S)|\S{0,39}\p{Han}(?=\p{Han}{2})|\S{1,40}")
_LINE_MARK = re.compile(r"[-+*>#=_|:–—]+|(?:```|~~~)[`~]*[\w+#.-]*|\[[xX]?\]?")
_NUMBER = re.compile(
    rf"[-−(*`]*(?:[$€£]?[\d{FRACTIONS}][\d.,{FRACTIONS}]*[a-z]?|[b-z])(?:\^\w+)?[%)*`{SUPERSCRIPTS}]*[.,;:?!]?"
)
_YEAR = re.compile(r"\d{4}")
_PRICE = re.compile(r"[$€£](\d+)")
# Beside a number these are arithmetic. Anywhere else they are markdown, or a dash.
_OPERATORS = {"*": "×", "·": "×", "**": "^", "^": "^", "-": "−", "<": "<", ">": ">"}
_GAP_IN_NUMBER = re.compile(rf"(?<=\d){GAP}+(?=\d)")
_URL = re.compile(r"https?://(?:www\.)?([\w.-]*\w)\S*?([.,;:!?]*)[*_`\"')>]*$")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)[*`\"'‘’]+(?=\d)", " "),
        (r"!\[", ""),
        (r"[*`\"]|(?<!\w)['‘’]|['‘’](?!\w)", ""),
        (r"(?<![A-G])#(?!\d)|\$(?!\.?\d)(?<!\d\$)", " "),
        (r"[_~^\\\[\]{}()<>·]", " "),
        (r"\.{2,}|-{2,}|[—|]", ", "),
        (r"^-$", DASH),
        (r" +(?=[.,;:!?]+(?: |$))", ""),
    )
]


class WordNormalizer:
    """Reads a character at a time, so the result does not depend on how the text was split."""

    def __init__(self, spellings: Sequence[tuple[str, str]] = ()) -> None:
        """`spellings` are patterns and their replacements, which come before markdown is removed."""
        self._spellings = spellings
        self._written = ""
        self._previous = ""
        self._operator = ""
        self._line_has_words = False
        self._line_is_marked = False
        # The last line ended in mid-sentence. If the next starts in lower case, the sentence continues.
        self._maybe_wrapped = False

    def push(self, text: str) -> list[str]:
        words: list[str] = []
        for char in text:
            if not char.isspace():
                self._written += char
            if self._written and (char.isspace() or len(self._written) >= _MAX_WORD_LENGTH):
                written, self._written = _GAP_IN_NUMBER.sub(" ", self._written).replace(GAP, ""), ""
                words += self._end_word(written) if written else []
            if char == "\n":
                words += self._end_line()
        return words

    def _end_line(self) -> list[str]:
        prose = self._line_has_words and not self._line_is_marked
        self._maybe_wrapped = prose and (self._previous[-1].isalnum() or self._previous[-1] == ",")
        self._line_has_words = self._line_is_marked = False
        self._operator = ""
        return [] if self._maybe_wrapped else [BREAK]

    def _end_word(self, written: str) -> list[str]:
        before = [BREAK] if self._maybe_wrapped and not written[0].islower() else []
        self._maybe_wrapped = False
        if not self._line_has_words and _LINE_MARK.fullmatch(written):
            self._line_is_marked = True
            return before
        if self._line_has_words and written in _OPERATORS and not self._operator:
            self._operator = written
            return before
        before += self._say_operator(written)
        self._previous, self._line_has_words = written, True
        return before + _spoken(self._respelled(written))

    def _respelled(self, written: str) -> str:
        for pattern, replacement in () if written.isalpha() else self._spellings:
            written = regex.sub(pattern, replacement, written)
        return written

    def _say_operator(self, following: str) -> list[str]:
        operator, self._operator = self._operator, ""
        if operator and _is_arithmetic(self._previous, operator, following):
            return [_OPERATORS[operator]]
        return _spoken(operator)


def _is_arithmetic(left: str, operator: str, right: str) -> bool:
    numbers = [_NUMBER.fullmatch(left), _NUMBER.fullmatch(right)]
    if operator in "-·":
        return all(numbers) and not _is_range(left, right)
    return any(numbers)


def _is_range(left: str, right: str) -> bool:
    low, high = (_PRICE.match(word.replace(",", "")) for word in (left, right))
    if low and high:
        return int(low[1]) < int(high[1])
    return bool(_YEAR.fullmatch(left) and _YEAR.match(right))


def _spoken(written: str) -> list[str]:
    text = unicodedata.normalize("NFC", written)
    if text.isascii() and text.isalpha():
        return list(_SPOKEN_WORD.findall(text))
    parts = split_at_signs(_URL.sub(r"\1\2", text))
    parts[::2] = map(_without_marks, parts[::2])
    return list(_SPOKEN_WORD.findall(" ".join(parts)))


def _without_marks(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text
