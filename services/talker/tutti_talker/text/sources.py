"""Traces each spoken word back to the written word that it came from."""

import difflib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence


class Sources:
    """Follows the words through the normalizer and the segmenter. A source is where a written word ends."""

    def __init__(self) -> None:
        # The written words that the normalizer holds, and their sources.
        self._written: list[str] = []
        self._ends: list[int] = []
        # The source of each spoken word that is in no phrase yet.
        self._spoken: deque[int] = deque()

    def add(self, written: str, end: int, said: Sequence[str]) -> None:
        """`said` is what the normalizer released after `written`: nothing, or all that it held."""
        for word in words_of([written]):
            self._written.append(word)
            self._ends.append(end)
        if said:
            self._spoken.extend(self._matched(words_of(said), self._ends or [end]))
            self._written, self._ends = [], []

    def take(self, phrase: str) -> tuple[int, ...]:
        """The sources of the next phrase's words. The segmenter changes only their punctuation."""
        return tuple(self._spoken.popleft() for _ in words_of([phrase]))

    def _matched(self, said: list[str], ends: list[int]) -> Iterator[int]:
        if len(ends) == 1:
            yield from itertools.repeat(ends[0], len(said))
            return
        matcher = difflib.SequenceMatcher(None, self._written, said, autojunk=False)
        for change, start, stop, first, last in matcher.get_opcodes():
            if change == "equal":
                yield from ends[start:stop]
            else:  # A reading may reorder its words, so all of them have the source of the last.
                yield from itertools.repeat(ends[max(stop - 1, 0)], last - first)


def words_of(texts: Iterable[str]) -> list[str]:
    """A lone sign is not counted, since the segmenter may drop it."""
    return [word for text in texts for word in text.split() if any(map(str.isalnum, word))]
