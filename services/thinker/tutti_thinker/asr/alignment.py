"""When each word is spoken: dynamic time warping (DTW) over Whisper's cross-attention, held to the VAD."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tutti_thinker.asr.speech import Span
from tutti_thinker.asr.window import FRAME_RATE
from tutti_thinker.media import SAMPLE_RATE

UNSPACED_LANGUAGES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})
_MEDIAN_FRAMES = 7
# A word may hold a shorter silence, as before a "t".
_MIN_PAUSE = SAMPLE_RATE // 5
_MAX_TAIL = SAMPLE_RATE // 4
_SENTENCE_ENDS = tuple(".?!…。？！؟।")
_CLOSING_QUOTES = "\"'”’»)」』"
# A segment ends at a pause of the first length, and is split if it passes the second.
_SEGMENT_PAUSE, _MAX_SEGMENT = SAMPLE_RATE * 3 // 2, 12 * SAMPLE_RATE


@dataclass(frozen=True)
class TimedWord:
    text: str
    # Which of the window's tokens it has.
    tokens: slice
    span: Span


def token_starts(attention: Tensor, begin: int) -> list[int]:
    """Where each token starts, from [heads, tokens, frames] of a window that starts at `begin`."""
    std, mean = attention.std(1, correction=0, keepdim=True), attention.mean(1, keepdim=True)
    scores = ((attention - mean) / (std + 1e-9)).mean(0)
    padded = F.pad(scores[None], (_MEDIAN_FRAMES // 2,) * 2, mode="replicate")[0]
    smoothed = padded.unfold(1, _MEDIAN_FRAMES, 1).median(-1).values
    return [begin + frame * SAMPLE_RATE // FRAME_RATE for frame in warp(-smoothed.double().numpy())]


def warp(costs: NDArray[np.float64]) -> list[int]:
    """The column at which the cheapest path from the first cell to the last enters each row."""
    # A path that enters a row at k and leaves it at j pays sums[j] - sums[k - 1]. So a running minimum
    # over k gives a whole row at once.
    sums = costs.cumsum(axis=1)
    totals, entries = [sums[0]], []
    for row, row_sums in zip(costs[1:], sums[1:], strict=True):
        above = np.minimum(totals[-1], np.r_[np.inf, totals[-1][:-1]])
        entries.append(above - (row_sums - row))
        totals.append(np.minimum.accumulate(entries[-1]) + row_sums)
    columns, last = [], costs.shape[1] - 1
    for entry, above in zip(reversed(entries), reversed(totals[:-1]), strict=True):
        column = int(entry[: last + 1].argmin())
        columns.append(column)
        last = column - 1 if column and above[column - 1] <= above[column] else column
    return [0, *reversed(columns)]


def timed_words(
    pieces: Sequence[tuple[str, int]], starts: Sequence[int], utterances: Sequence[Span], language: str
) -> list[TimedWord]:
    """Joins the tokenizer's pieces into words. `starts` has one more item, for the end of the last token."""
    words, at, speech = list[TimedWord](), 0, _without_short_pauses(utterances)
    for group in _grouped(pieces, language in UNSPACED_LANGUAGES):
        count = sum(tokens for _, tokens in group)
        # The mark after a word takes up the word's last sound, and then the pause.
        marks = group[-1][1] if len(group) > 1 and _is_punctuation(group[-1][0]) else 0
        word = Span(starts[at], starts[at + count - marks])
        begin, end = _on_speech(word, min(starts[at + count], word.end + _MAX_TAIL), speech)
        begin = max(begin, words[-1].span.end if words else 0)
        text = "".join(text for text, _ in group)
        words.append(TimedWord(text, slice(at, at + count), Span(begin, max(begin, end))))
        at += count
    return words


def sentences(words: Sequence[TimedWord]) -> list[Sequence[TimedWord]]:
    """The words in segments of about a sentence."""
    cuts = [n for n, pair in enumerate(pairwise(words), 1) if _is_between_sentences(*pair)]
    return [part for begin, end in pairwise([0, *cuts, len(words)]) for part in _shortened(words[begin:end])]


def _grouped(pieces: Sequence[tuple[str, int]], is_unspaced: bool) -> list[list[tuple[str, int]]]:
    groups: list[list[tuple[str, int]]] = []
    for text, count in pieces:
        before = "".join(text for text, _ in groups[-1]) if groups else ""
        # Latin words and numbers stay whole in an unspaced language too.
        is_apart = text.startswith(" ") or (is_unspaced and not (text + before[-1:]).isascii())
        # French puts a space before a question mark.
        closes = _is_punctuation(text) and (not text.startswith(" ") or text.strip() in "?!:;»%")
        if groups and (not is_apart or closes or _is_punctuation(before)):
            groups[-1].append((text, count))
        else:
            groups.append([(text, count)])
    return groups


def _is_punctuation(text: str) -> bool:
    return all(unicodedata.category(character)[0] in "PZ" for character in text)


def _without_short_pauses(utterances: Sequence[Span]) -> list[Span]:
    joined: list[Span] = []
    for utterance in utterances:
        is_close = joined and utterance.begin - joined[-1].end < _MIN_PAUSE
        joined.append(Span(joined.pop().begin, utterance.end) if is_close else utterance)
    return joined


def _on_speech(word: Span, latest_end: int, speech: Sequence[Span]) -> Span:
    """DTW gives every pause to some word. This keeps the word to the utterance that it overlaps most."""

    def overlap(utterance: Span) -> int:
        return min(word.end, utterance.end) - max(word.begin, utterance.begin)

    best = max(speech, key=overlap, default=word)
    return Span(max(word.begin, best.begin), min(latest_end, best.end)) if overlap(best) > 0 else word


def _is_between_sentences(word: TimedWord, following: TimedWord) -> bool:
    pause, text = following.span.begin - word.span.end, word.text.strip().rstrip(_CLOSING_QUOTES)
    may_be_abbreviation = text.endswith(".") and len(text) <= 4 and not text.islower() and pause < _MIN_PAUSE
    ends = text.endswith(_SENTENCE_ENDS) and not following.text.lstrip()[:1].islower()
    return pause >= _SEGMENT_PAUSE or (ends and not may_be_abbreviation)


def _shortened(words: Sequence[TimedWord]) -> list[Sequence[TimedWord]]:
    """Splits a long segment at the longest pause near its middle."""
    if len(words) < 4 or words[-1].span.end - words[0].span.begin <= _MAX_SEGMENT:
        return [words]
    middle = range(len(words) // 4, len(words) * 3 // 4 + 1)
    cut = max(middle, key=lambda n: words[n].span.begin - words[n - 1].span.end)
    return [*_shortened(words[:cut]), *_shortened(words[cut:])]
