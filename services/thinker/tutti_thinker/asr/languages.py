"""Which language a window is in, and where in it the language changes."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from tutti_thinker.asr.speech import Span
from tutti_thinker.asr.window import likeliest
from tutti_thinker.media import SAMPLE_RATE

# Gives each language's probability in a span.
Detector = Callable[[Span], dict[str, float]]

# Less speech than this says little about its language.
_MIN_PHRASE = 2 * SAMPLE_RATE
_RULED_OUT, _POSSIBLE, _LIKELY, _SURE = 0.02, 0.1, 0.5, 0.8


def choose_language(probabilities: dict[str, float], spoken: int, previous: str) -> str:
    """The language of the speech before stays, unless another is evident. `spoken` counts samples."""
    best = likeliest(probabilities)
    is_evident = probabilities[best] >= (_LIKELY if spoken >= _MIN_PHRASE else _SURE)
    return best if is_evident or not previous else previous


def rival_language(probabilities: dict[str, float], language: str, spoken: int) -> str:
    """Another language worth trying, or "". Detection confuses close ones, as Spanish and Catalan."""
    others = {code: each for code, each in probabilities.items() if code != language and each >= _POSSIBLE}
    return likeliest(others) if others and spoken >= _MIN_PHRASE else ""


def language_runs(
    utterances: Sequence[Span], language: str, roughly: Detector, exactly: Detector, rival: str = ""
) -> list[tuple[Span, str]]:
    """The speech in runs of one language, or [] if all of it is in one. `language` is that of the whole.

    The slow detector is asked only about the phrases in which the rough one doubts that language.
    `rival` is another that the whole may be in.
    """
    phrases = _phrases(utterances)
    if len(phrases) < 2:
        return []
    found = [
        {language: 1.0} if roughly(phrase)[language] >= _LIKELY else exactly(phrase) for phrase in phrases
    ]
    sure = {likeliest(each) for each in found if max(each.values()) >= _SURE}
    # A phrase may rule out the whole's language, and yet waver between close ones.
    is_rival_heard = rival and any(
        each[language] < _RULED_OUT and max(each.values()) < _SURE for each in found
    )
    spoken = sorted({language, *sure, *([rival] if is_rival_heard else [])})
    runs: list[tuple[Span, str]] = []
    for phrase, each in zip(phrases, found, strict=True):
        own = likeliest({code: each.get(code, 0.0) for code in spoken})
        begin = runs.pop()[0].begin if runs and runs[-1][1] == own else phrase.begin
        runs.append((Span(begin, phrase.end), own))
    return runs if len(runs) > 1 else []


def _phrases(utterances: Sequence[Span]) -> list[Span]:
    """Joins each short utterance to a neighbour, across the shortest pauses first."""
    phrases = list(utterances)
    while pauses := [
        (other.begin - one.end, n)
        for n, (one, other) in enumerate(pairwise(phrases))
        if min(one.length, other.length) < _MIN_PHRASE
    ]:
        _, n = min(pauses)
        phrases[n : n + 2] = [Span(phrases[n].begin, phrases[n + 1].end)]
    return phrases
