"""Cuts a transcript into subtitle cues of a readable size, and writes them as SRT or WebVTT."""

import html
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tutti.v1.prompt_pb2 import Segment

# A cue has at most two lines. An East Asian character takes two columns.
LINE_COLUMNS = 42
MAX_CUE_SECONDS = 7.0
# A shorter cue is shown for longer, where the next one leaves time.
_MIN_CUE_SECONDS = 1.0
# No cue stays up through a pause of this length.
_LONG_PAUSE_SECONDS = 1.0
_CLOSERS = "\"'”’»)\\]」』）"
_SENTENCE_END = re.compile(rf"[.?!…。？！؟।][{_CLOSERS}]*$")
_CLAUSE_END = re.compile(rf"[,;:—，、；：،][{_CLOSERS}]*$")
_TITLE = re.compile(r"(?:Mrs?|Ms|Dr|Prof|St|Sra?|Mme|[A-Z])\.")
_INSIDE_WORD = re.compile(r"\w\w|[.,:]\d", re.ASCII)
_NEVER_FIRST = re.compile(r"[,.;:?!%，。、；：？！」』）]|[-']\w")
# What it costs to cut between two words. One more cue costs 1, so a sentence's end is worth a cut.
_AT_SENTENCE, _AT_CLAUSE, _AT_SPACE, _IN_PHRASE = -1.5, 0.5, 3.0, 10.0


class _Word(NamedTuple):
    # With the space before it, if any.
    text: str
    start: float
    end: float
    ends_segment: bool = False


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def subtitles(segments: Sequence[Segment], shape: str, seconds: float = math.inf) -> str:
    """`shape` is "srt" or "vtt", and `seconds` is the length of the recording."""
    blocks = ["WEBVTT\n\n"] if shape == "vtt" else []
    for number, cue in enumerate(cues(segments, seconds), 1):
        times, text = f"{_timestamp(cue.start)} --> {_timestamp(cue.end)}", "\n".join(cue.lines)
        if shape == "vtt":
            blocks.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{text}\n\n")
    return "".join(blocks)


def cues(segments: Sequence[Segment], seconds: float = math.inf) -> list[Cue]:
    words = [piece for segment in segments for word in _words(segment) for piece in _fitted(word)]
    layout = _Layout(words)
    found = []
    for first, stop in layout.spans():
        start = words[first].start
        following = words[stop].start if stop < len(words) else max(seconds, words[-1].end)
        end = min(max(words[stop - 1].end, start + _MIN_CUE_SECONDS), following)
        found.append(Cue(start, max(start, end), layout.lines(first, stop)))
    return found


def columns(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (x for x in text if unicodedata.category(x) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(x) in "WF" else 1 for x in visible)


def _words(segment: Segment) -> list[_Word]:
    """A segment without word times counts as one long word."""
    timed = [
        _Word(word.word, word.start_seconds, min(word.end_seconds, word.start_seconds + MAX_CUE_SECONDS))
        for word in segment.words
    ]
    given = timed or [_Word(segment.text, segment.start_seconds, segment.end_seconds)]
    # A blank line would end the cue.
    words = [word._replace(text=re.sub(r"\s+", " ", word.text)) for word in given if word.text.strip()]
    return [*words[:-1], *(word._replace(ends_segment=True) for word in words[-1:])]


def _fitted(word: _Word) -> Iterator[_Word]:
    """Splits what is longer than a line, at its spaces if it has any, and shares out its time."""
    if columns(word.text.removeprefix(" ")) <= LINE_COLUMNS:
        yield word
        return
    pieces = list(re.finditer(r" ?[^ ]+" if " " in word.text.strip() else r" ?[^ ]", word.text))
    step = (word.end - word.start) / len(word.text)
    for piece in pieces:
        start, end = word.start + step * piece.start(), word.start + step * piece.end()
        yield from _fitted(_Word(piece[0], start, end, word.ends_segment and piece is pieces[-1]))


class _Layout:
    """Chooses the cheapest cuts over the whole transcript, as a typesetter does for a paragraph."""

    def __init__(self, words: list[_Word]) -> None:
        self._words = words
        self._edges = [0, *itertools.accumulate(columns(word.text) for word in words)]
        # The cost of a cut before each word, and after the last.
        self._costs = [0.0, *itertools.starmap(_cut_cost, itertools.pairwise(words)), 0.0]

    def spans(self) -> list[tuple[int, int]]:
        """Each cue's first word, and the word after its last."""
        best = [(0.0, 0)]
        for stop in range(1, len(self._words) + 1):
            options = ((best[x][0] + self._cue_cost(x, stop), x) for x in self._possible_starts(stop))
            best.append(min(options))
        spans, stop = [], len(self._words)
        while stop:
            spans.append((best[stop][1], stop))
            stop = best[stop][1]
        return spans[::-1]

    def lines(self, first: int, stop: int) -> list[str]:
        cuts = [first, stop]
        if self._width(first, stop) > LINE_COLUMNS:
            widths = {x: (self._width(first, x), self._width(x, stop)) for x in range(first + 1, stop)}
            costs = [
                (self._costs[x] + 5 * abs(above - below) / LINE_COLUMNS, x)
                for x, (above, below) in widths.items()
                if max(above, below) <= LINE_COLUMNS
            ]
            cuts.insert(1, min(costs)[1])
        return ["".join(x.text for x in self._words[a:b]).strip() for a, b in itertools.pairwise(cuts)]

    def _possible_starts(self, stop: int) -> Iterator[int]:
        words, second_line = self._words, stop - 1
        yield stop - 1
        for first in range(stop - 2, -1, -1):
            if self._width(first, stop) <= LINE_COLUMNS:
                second_line = first
            if (
                self._width(first, second_line) > LINE_COLUMNS
                or words[stop - 1].end - words[first].start > MAX_CUE_SECONDS
                or words[first + 1].start - words[first].end >= _LONG_PAUSE_SECONDS
            ):
                return
            yield first

    def _cue_cost(self, first: int, stop: int) -> float:
        """A cue that would flash by costs more. The square evens out the cues of a long sentence."""
        too_brief = max(0.0, _MIN_CUE_SECONDS - (self._words[stop - 1].end - self._words[first].start))
        return 1 + self._costs[stop] + 3 * too_brief + (self._width(first, stop) / LINE_COLUMNS / 2) ** 2

    def _width(self, first: int, stop: int) -> int:
        return self._edges[stop] - self._edges[first] - self._words[first].text.startswith(" ")


def _cut_cost(before: _Word, after: _Word) -> float:
    text = before.text.strip()
    is_inside_word = _INSIDE_WORD.fullmatch(before.text[-1] + after.text[0])
    if is_inside_word or _NEVER_FIRST.match(after.text) or _TITLE.fullmatch(text):
        return _IN_PHRASE
    if _SENTENCE_END.search(text):
        return _AT_SENTENCE
    cost = _AT_CLAUSE if before.ends_segment or _CLAUSE_END.search(text) else _AT_SPACE
    pause = min(max(after.start - before.end, 0), _LONG_PAUSE_SECONDS)
    return max(cost - 5 * pause, _AT_SENTENCE)


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
