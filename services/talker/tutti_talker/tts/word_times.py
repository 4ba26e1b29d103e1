"""Finds where each written word lies in the sound, from the durations of a phrase's phonemes."""

import difflib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import regex

from tutti.tensors import Array
from tutti.v1.talker_pb2 import WordTime, WordTimes
from tutti_talker.text.phrases import Phrase
from tutti_talker.text.sources import words_of

_WITHOUT_SPACES = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Myanmar}]")

# One letter of a phoneme, or a space, with its start and end in seconds.
_Letter = tuple[str, float, float]


@dataclass(frozen=True)
class Timing:
    """The phonemes of one segment of sound. Times are from the segment's start."""

    phonemes: Sequence[str]
    # When each phoneme starts, and when the last one ends.
    edges: Array
    seconds: float


class WordTimer:
    """One reply's state. It must be given every phrase, in order."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._text_end = 0

    def add(self, phrase: Phrase, timings: Sequence[Timing], phonemize: Callable[[str], str]) -> WordTimes:
        letters, words = list(self._letters(timings)), words_of([phrase.text])
        cuts = _word_edges([phonemize(word) for word in words], [letter for letter, _, _ in letters])
        parts = (letters[start:stop] for start, stop in itertools.pairwise(cuts))
        times = WordTimes()
        for source, same in itertools.groupby(zip(phrase.sources, words, parts, strict=False), itemgetter(0)):
            _, said, sounds = zip(*same, strict=True)
            heard = [letter for part in sounds for letter in part if letter[0] != " "]
            if heard and source > self._text_end:
                count = source - self._text_end if _WITHOUT_SPACES.search("".join(said)) else 1
                times.words.extend(_divided(source, heard[0][1], heard[-1][2], count))
                self._text_end = source
        return times

    def _letters(self, timings: Sequence[Timing]) -> Iterator[_Letter]:
        """Punctuation is left out, so that a pause belongs to no word."""
        for timing in timings:
            edges = (timing.edges + self._seconds).tolist()
            for phoneme, (start, end) in zip(timing.phonemes, itertools.pairwise(edges), strict=False):
                yield from ((letter, start, end) for letter in phoneme if letter.isalpha() or letter == " ")
            self._seconds += timing.seconds
            yield " ", self._seconds, self._seconds


def _word_edges(words: Sequence[str], letters: Sequence[str]) -> list[int]:
    """Where each word begins among a phrase's letters, and where the last ends.

    Spaces alone do not tell: a phonemizer joins "of the", and makes several words of "1990". So the
    phonemes of each word on its own are aligned with those of the phrase.
    """
    alone = ["".join(x for x in word if x.isalpha() or x == " ").strip() + " " for word in words]
    expected = "".join(alone)
    blocks = difflib.SequenceMatcher(None, list(expected), letters, autojunk=False).get_matching_blocks()
    matches = [(a + step, b + step) for a, b, size in blocks for step in range(size)]
    known, found = zip((-1, -1), *matches, (len(expected), len(letters)), strict=True)
    spaces = np.cumsum([len(word) for word in alone[:-1]]) - 1
    return [0, *np.ceil(np.interp(spaces, known, found)).astype(int).tolist(), len(letters)]


def _divided(text_end: int, start: float, end: float, count: int) -> Iterator[WordTime]:
    """`count` characters that end at `text_end` share the time equally."""
    edges = itertools.pairwise(np.linspace(start, end, count + 1).tolist())
    for offset, (first, last) in enumerate(edges, text_end - count + 1):
        yield WordTime(text_end=offset, start_seconds=first, end_seconds=last)
