"""Captions from partial transcripts. Each may differ from the last, but a caption can only grow."""

import difflib
import itertools
import re
from collections.abc import Sequence

# Chinese, Japanese, Thai, Lao, Tibetan, Burmese and Khmer have no spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")


class Captions:
    """A word is shown once two transcripts in a row agree on it, and both have a word after it."""

    def __init__(self) -> None:
        # The words that are shown, and those of the last transcript. Both start where final text ends.
        self._shown: list[str] = []
        self._last: list[str] = []

    def add(self, partial: str) -> str:
        """The words that have become stable."""
        last, self._last = self._last, _WORD.findall(partial)
        pairs = zip(self._unshown(last)[:-1], self._unshown(self._last)[:-1], strict=False)
        stable = [new for _, new in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        self._shown += stable
        return "".join(stable)

    def settle(self, final: str) -> str:
        """The rest of a part whose text is final. Later transcripts start after it."""
        words = _WORD.findall(final)
        rest = self._unshown(words)
        # Words of the next part may be shown already.
        self._shown, self._last = self._shown[_covered(words, self._shown) :], []
        return "".join(rest)

    def rest_of(self, final: str, settled: str = "") -> str:
        """What the whole transcript adds. It may have heard the `settled` parts again, and differently."""
        words = _WORD.findall(final.removeprefix(settled))
        if not final.startswith(settled):
            words = words[_covered(_WORD.findall(settled), words) :]
        return "".join(self._unshown(words))

    def _unshown(self, words: list[str]) -> list[str]:
        return words[_covered(self._shown, words) :]


def _covered(known: Sequence[str], words: Sequence[str]) -> int:
    """How many of `words` say what `known` says, though some may be spelt, split or heard differently."""
    matcher = difflib.SequenceMatcher(None, [*map(_bare, known)], [*map(_bare, words)], autojunk=False)
    # A common word may also match by chance, far from its place.
    blocks = [
        block for block in matcher.get_matching_blocks()[:-1] if abs(block.a - block.b) <= block.size + 2
    ]
    return len(known) + (blocks[-1].b - blocks[-1].a if blocks else 0)


def _bare(word: str) -> str:
    return "".join(filter(str.isalnum, word)).casefold()
