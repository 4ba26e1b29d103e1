"""Applies a language's rules for numbers, signs and abbreviations to a stream of words."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import regex

from tutti_talker.text.word_normalizer import BREAK

# Stands for the spaces inside one reading, such as "twelve dollars", so that no phrase ends there.
JOIN = "\u00a0"

Match: TypeAlias = "regex.Match[str]"

_CONTEXT_WORDS = 8
_MAX_HELD_WORDS = 24
# A reading must fit in a phrase. A longer one is passed on in pieces.
_PIECE = regex.compile(rf"[^ ]{{1,150}}(?=[ {JOIN}]|$)|[^ ]{{1,150}}")


class Rule:
    """`reading` is a template or a function. A function returns None to leave the match as it is."""

    def __init__(self, pattern: str, reading: str | Callable[[Match], str | None]) -> None:
        self._source, self._reading = pattern, reading

    def apply(self, text: str, start: int) -> str:
        """The text before `start` is context: a pattern can look behind at it, but not change it."""
        return str(self._pattern.sub(self._read, text, pos=start))

    @functools.cached_property
    def _pattern(self) -> "regex.Pattern[str]":
        # A space in a pattern also matches inside an earlier rule's reading.
        return regex.compile(self._source.replace(" ", r"\s"))

    def _read(self, match: Match) -> str:
        said = match.expand(self._reading) if isinstance(self._reading, str) else self._reading(match)
        return str(match[0] if said is None else regex.sub(" +", JOIN, said))


@dataclass(frozen=True)
class Language:
    # In order. Each sees the result of those before it.
    rules: Sequence[Rule]
    # Whether a word may begin something that a rule reads.
    begins: Callable[[str], bool]
    # Whether the reading of these words may depend on the next word.
    continues: Callable[[Sequence[str]], bool]
    # For signs that would otherwise be removed as markdown. They apply to one written word.
    spellings: Sequence[tuple[str, str]]
    # How a table's check mark and cross are said.
    yes_and_no: tuple[str, str]
    reads_inch_marks: bool = False

    def warm_up(self) -> None:
        """Compiles the patterns, which a process that never speaks this language does not pay for."""
        for rule in self.rules:
            rule.apply("", 0)


class Normalizer:
    """Holds words back only while their reading is open, so ordinary words pass at once."""

    def __init__(self, language: Language) -> None:
        self._language = language
        self._context: deque[str] = deque(maxlen=_CONTEXT_WORDS)
        self._held: list[str] = []

    def read(self, word: str) -> list[str]:
        if word == BREAK:
            said = self._release() if self._held else []
            self._context.clear()
            return [*said, BREAK]
        if not self._held and not self._language.begins(word):
            self._context.append(word)
            return [word]
        self._held.append(word)
        if len(self._held) < _MAX_HELD_WORDS and self._language.continues(self._held):
            return []
        return self._release()

    def _release(self) -> list[str]:
        context = "".join(f"{word} " for word in self._context)
        text = context + " ".join(self._held)
        for rule in self._language.rules:
            text = rule.apply(text, len(context))
        self._context.extend(self._held)
        self._held = []
        return [word for piece in _PIECE.findall(text, len(context)) if (word := piece.strip())]


def any_of(words: str | Sequence[str] | dict[str, str]) -> str:
    """A pattern for any of the words, the longest first."""
    listed = words.split() if isinstance(words, str) else words
    escaped = (regex.escape(word, literal_spaces=True) for word in sorted(listed, key=len, reverse=True))
    return f"(?:{'|'.join(escaped)})"


def table(text: str) -> dict[str, str]:
    """From "a b=one two; c=three", the reading of each of a, b and c."""
    entries = (entry.split("=") for entry in text.split(";"))
    return {written: said.strip() for spellings, said in entries for written in spellings.split()}
