"""Speculative decoding: a draft saves passes over the decoder, and changes no token."""

import pytest

from tests.support.clips import question
from tutti_runtime.media.audio import decode_audio
from tutti_thinker.asr.window import DecodingOptions

SAID = "Could you tell me how far it is from the old station to the river, and how long it takes to walk?"


@pytest.fixture(scope="module")
def decode(whisper):
    window = whisper.window(decode_audio(question(SAID)), 160_000, DecodingOptions())
    feed, passes = window._feed_for, []
    window._feed_for = lambda *tokens: passes.append(None) or feed(*tokens)

    def run(draft):
        passes.clear()
        window.draft = whisper.tokenizer.text_tokens(draft)
        return window.decode(0, None), len(passes)

    return run


@pytest.mark.parametrize(
    ("draft", "most_passes"),
    [
        (SAID, 4),
        (SAID.replace("old station", "cold nation's edge"), 8),
        ("Could you tell me how far it is from the old station to the riv.", 14),
        ("Nothing of the kind. " * 500, 30),
    ],
    ids=["right", "wrong in the middle", "cut short", "wrong and too long"],
)
def test_a_draft_changes_nothing_but_the_work(decode, draft, most_passes):
    plain, plain_passes = decode("")
    result, passes = decode(draft)
    assert result.tokens == plain.tokens
    assert result.logprobs == pytest.approx(plain.logprobs, abs=1e-2)
    assert passes <= most_passes
    assert plain_passes > 20
