"""The default model's thinker works ahead on a turn that is still being spoken."""

import contextlib

import grpc
import pytest

from tests.gateway.api.realtime.client import MANUAL, connect, silence, speech
from tests.support.live import hear_live
from tests.support.processes import ServerProcess, StageProcess

TRANSCRIPTION = "conversation.item.input_audio_transcription"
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


@pytest.mark.slow
async def test_captions_go_on_when_a_thinker_is_killed_and_a_drain_does_not_wait_for_the_turn():
    with contextlib.ExitStack() as stack:
        thinkers = [
            stack.enter_context(StageProcess("thinker", "--model", "openai/whisper-base")) for _ in range(2)
        ]
        addresses = ",".join(x.ready().address for x in thinkers)
        server = stack.enter_context(ServerProcess("gateway", "--thinker", addresses)).ready()
        async with connect(server.url, extra_query={"intent": "transcription"}) as client:
            await client.update(type="transcription", **MANUAL)

            async def say(text):
                """The long silence makes its words final."""
                await client.append(speech(text) + silence(4000), size=1 << 20)
                await client.next(f"{TRANSCRIPTION}.delta")

            await say("Good morning.")
            survivor, hearing = sorted(thinkers, key=lambda x: x.describe().load.streams)
            hearing.popen.kill()
            await say("Where is the station?")
            survivor.stop()
            assert survivor.popen.returncode == 0
    captions = "".join(x.delta for x in client.seen if x.type == f"{TRANSCRIPTION}.delta")
    assert captions == "Good morning. Where is the station?"
