import math
from types import SimpleNamespace

import pytest

from tutti_thinker.asr.numbers import with_whole_numbers
from tutti_thinker.asr.window import DecodingResult


@pytest.mark.parametrize(
    ("heard", "expected"),
    [
        ("Dial 5-00 at 28.8 kilobits, or 1, 2, 3, 4.", "Dial 500 at 28.8 kilobits, or 1234."),
        ("6.00", "600"),
        ("鑫 5-00鑫 1-鑫2", "鑫 500鑫 1-鑫2"),
    ],
)
def test_a_number_is_joined_unless_its_pieces_are_likelier(whisper, heard, expected):
    tokenizer = whisper.tokenizer

    def logprobs_of(tokens, after, context):
        return [-9.0 if tokenizer.text(tokens).startswith(" 288") else -0.25] * len(tokens)

    tokens = tokenizer.text_tokens(heard)
    result = DecodingResult(tokens, (-0.1,) * (len(tokens) + 1))
    found = with_whole_numbers(result, SimpleNamespace(logprobs_of=logprobs_of), tokenizer, ())
    assert tokenizer.text(found.tokens) == f" {expected}"
    assert len(found.logprobs) == len(found.tokens) + 1


def test_a_number_whose_pieces_are_too_long_to_score_is_left_alone(whisper):
    tokens = whisper.tokenizer.text_tokens("28.8")

    def logprobs_of(scored, after, context):
        return [-math.inf if len(scored) >= len(tokens) else -9.0] * len(scored)

    result = DecodingResult(tokens, (-0.1,) * (len(tokens) + 1))
    window = SimpleNamespace(logprobs_of=logprobs_of)
    assert with_whole_numbers(result, window, whisper.tokenizer, ()) == result
