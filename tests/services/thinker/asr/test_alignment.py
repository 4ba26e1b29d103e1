import numpy as np
import pytest
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from tutti_thinker.asr.alignment import sentences, timed_words, warp
from tutti_thinker.asr.speech import Span


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (6, 2), (7, 40), (30, 90)])
def test_the_path_is_that_of_transformers(shape):
    costs = np.random.default_rng(0).normal(size=shape)
    rows, columns = _dynamic_time_warping(costs)
    assert warp(costs) == [columns[rows == row][0] for row in range(len(costs))]


def words_of(pieces, language="en", utterances=()):
    """Each piece is one token, and takes a tenth of a second."""
    starts = [1600 * n for n in range(len(pieces) + 1)]
    return timed_words([(piece, 1) for piece in pieces], starts, utterances, language)


@pytest.mark.parametrize(
    ("language", "pieces", "words"),
    [
        ("en", " It|'s| 3|.|5|,| well|-|made|.", " It's| 3.5,| well-made."),
        ("es", " Y| ¿|qué|?", " Y| ¿qué?"),
        ("fr", " Quoi| ?| Non", " Quoi ?| Non"),
        ("zh", "我|用|i|Phone|。|好", "我|用|iPhone。|好"),
    ],
)
def test_pieces_join_into_words(language, pieces, words):
    assert "|".join(word.text for word in words_of(pieces.split("|"), language)) == words


def test_a_word_leaves_out_the_pause_that_the_path_gave_it():
    speech = [Span(16_000, 20_000), Span(40_000, 48_000)]
    words = timed_words([(" One", 1), (" two", 1)], [0, 19_000, 64_000], speech, "en")
    assert [word.span for word in words] == [(16_000, 19_000), (40_000, 48_000)]


def test_segments_end_with_sentences_and_stay_short():
    parts = sentences(words_of([" Ask", " Dr", ".", " Lee", " now", ".", " Why", "?", *[" And"] * 300]))
    assert ["".join(word.text for word in part) for part in parts[:2]] == [" Ask Dr. Lee now.", " Why?"]
    assert sum(map(len, parts[2:])) == 300
    assert max(map(len, parts)) <= 120
