import math

import pytest

from tutti.batch.scoring import letter_probabilities, wilson_interval


def token(text, **probabilities):
    listed = [{"token": name.replace("_", " "), "logprob": math.log(p)} for name, p in probabilities.items()]
    return {"token": text, "top_logprobs": listed}


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([token("B", A=0.3, _A=0.2, B=0.4)], (0.5, 0.4)),
        ([token(" Answer", _A=0.02, _B=0.01), token(":", _A=1e-9), token(" B", _A=0.1, _B=0.8)], (0.1, 0.8)),
        # Letters that come after other words are no longer the answer.
        ([token("Red", A=2e-9, B=1e-9), token("\n", A=1e-9), token("B", B=0.9)], (2e-9, 1e-9)),
        ([token("A", A=0.5, B=0.1), token("\n", A=1e-9), token("B", B=0.9)], (0.5, 0.1)),
        (
            [token("<think>", A=1e-9), token("A", A=0.9), token("</think>", A=1e-9), token("B", B=0.7)],
            (0, 0.7),
        ),
    ],
)
def test_the_letters_are_compared_where_the_reply_gives_its_answer(tokens, expected):
    assert tuple(letter_probabilities(tokens, "AB").values()) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize(("right", "count"), [(0, 10), (1, 1), (7, 9), (81, 263)])
def test_the_interval_is_wilsons(right, count):
    """By its definition: the proportions from which the observed one is 1.96 standard errors away."""
    low, high = wilson_interval(right, count)
    assert low < high
    for p in (low, high):
        assert (right / count - p) ** 2 == pytest.approx(1.96**2 * p * (1 - p) / count, rel=1e-4, abs=1e-12)
