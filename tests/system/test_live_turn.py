"""The default model's thinker works ahead on a turn that is still being spoken."""

import grpc
import pytest

from tests.gateway.api.realtime.client import silence, speech
from tests.support.live import hear_live

RULES = {"role": "system", "parts": [{"text": "You answer travellers at a railway station. " * 12}]}


def test_a_turn_is_transcribed_in_part_and_its_context_is_prefilled(compact):
    pcm = speech("What is the capital of France?")
    (partial,) = hear_live(compact, pcm, transcription={}, context={"messages": [RULES]})
    assert (partial.text, partial.settled_ms) == ("What is the capital of France?", 0)
    messages = [RULES, {"role": "user", "parts": [{"text": partial.text}]}]
    events = compact.chat(prompt={"messages": messages}, sampling={"max_tokens": 1})
    assert events["done"][0].stages[0].done.cached_tokens >= events["accepted"][0].prompt_tokens - 16 > 80
    compact.wait_until_idle()


def test_speech_before_a_long_silence_is_settled(compact):
    first = speech("Good morning.") + silence(4000)
    partials = hear_live(compact, first + speech("Where is the station?"), transcription={"language": "en"})
    assert [x.text for x in partials if x.settled_ms and x.text] == ["Good morning."]
    assert 0 < max(x.settled_ms for x in partials) < len(first) / 48
    assert partials[-1].text == " Where is the station?"


def test_nothing_is_done_while_the_other_stages_are_busy(compact):
    assert hear_live(compact, speech("What is the capital of France?"), is_busy=True, transcription={}) == []


def test_a_bad_option_is_named(compact):
    with pytest.raises(grpc.RpcError, match="The language 'klingon' is unknown"):
        hear_live(compact, silence(500), transcription={"language": "klingon"})
