"""OpenAI's voice names, --voice-map and speed, on each API, with scripted stages."""

import base64

import grpc
import numpy as np
import pytest

from tests.gateway.api.realtime.client import connect
from tests.gateway.scripted import ACCEPTED, DONE, SPOKEN, Stage, gateway
from tutti import settings, tensors
from tutti.v1.code2wav_pb2 import Samples, VocodeResponse
from tutti.v1.gateway_pb2 import SpeakRequest

VOICE_MAP = settings.voice_map("Nova = BOB, onyx=nobody")
FIXED = {"slowest": 1, "fastest": 1}
TONE = np.sin(np.arange(32_000, dtype=np.float32) * 2 * np.pi * 400 / 16_000) / 2


def stages(code2wav=None, **talker):
    voices = ["ann", "bob", "echo"]
    return Stage("thinker"), Stage("talker", voices=voices, **talker), Stage("code2wav", code2wav)


async def two_seconds(requests, write):
    await write(ACCEPTED["code2wav"])
    await write(VocodeResponse(audio=Samples(samples=tensors.encode(TONE))))
    await write(VocodeResponse(done=DONE))


def speech(apis, **body):
    return apis.http.post("/v1/audio/speech", json={"input": "Hi.", "response_format": "pcm", **body})


async def speak(apis, **options):
    return b"".join([x.audio async for x in apis.grpc.Speak(SpeakRequest(text="Hi.", speech=options))])


async def test_every_api_maps_openais_names_and_says_whether_a_voice_was_named():
    chain = stages()
    expected = {"": "ann", "Alloy": "ann", "ann": "ann", "nova": "BOB", "echo": "echo"}
    async with gateway(*chain, voice_map=VOICE_MAP) as apis, connect(apis.http.base_url) as client:
        assert (await client.update()).audio.output.voice == "ann"
        await client.write("Hi")
        for asked, voice in expected.items():
            await speech(apis, voice=asked)
            await apis.chat({**SPOKEN, "audio": {"format": "pcm16", "voice": asked}})
            await speak(apis, voice=asked)
            await client.update(audio={"output": {"voice": asked}})
            await client.respond()
            sent = [(start.voice, start.voice_follows_language) for start in chain[1].starts]
            assert sent == [(voice, asked in ("", "Alloy"))] * 4
            chain[1].starts.clear()


async def test_a_map_to_a_voice_that_is_not_served_names_the_flag():
    async with gateway(*stages(), voice_map=VOICE_MAP) as apis, connect(apis.http.base_url) as client:
        response = await speech(apis, voice="onyx")
        await client.connection.send(
            {"type": "session.update", "session": {"audio": {"output": {"voice": "onyx"}}}}
        )
        refused = (await client.until("error"))[-1].error
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "unknown_voice")
    assert "--voice-map gives onyx the voice 'nobody'" in error["message"]
    assert (refused.message, refused.param) == (error["message"], "session.audio.output.voice")


@pytest.mark.parametrize("text", ["alloy", "alloy=", "aloy=ann", "alloy=ann,ALLOY=bob"])
def test_a_malformed_map_is_refused(text):
    with pytest.raises(ValueError, match="must be as alloy=VOICE"):
        settings.voice_map(text)


@pytest.mark.parametrize("is_fixed", [True, False])
async def test_the_gateway_stretches_only_for_a_talker_with_a_fixed_speed(is_fixed):
    chain = stages(two_seconds, speeds=FIXED if is_fixed else None)
    async with gateway(*chain) as apis, connect(apis.http.base_url) as client:
        pcm = (await speech(apis, speed=2)).content
        chat = (await apis.chat({**SPOKEN, "audio": {"format": "pcm16", "speed": 2}})).json()
        assert base64.b64decode(chat["choices"][0]["message"]["audio"]["data"]) == pcm
        assert await speak(apis, speed=2) == pcm
        await client.update(audio={"output": {"speed": 2}})
        await client.write("Hi")
        item = (await client.respond()).output[0]
        # Truncation counts the audio that the client got, which has only one second.
        await client.connection.conversation.item.truncate(item_id=item.id, content_index=0, audio_end_ms=700)
        await client.until("conversation.item.truncated")
        await client.respond(output_modalities=["text"])
    assert len(pcm) / 48_000 == pytest.approx(1 if is_fixed else 2, abs=0.03)
    assert {start.speed for start in chain[1].starts} == {1 if is_fixed else 2}
    heard = "".join(part.text for x in chain[0].starts[-1].prompt.messages[1:] for part in x.parts)
    assert heard == ("Hello" if is_fixed else "")


@pytest.mark.parametrize("speed", [0, 4.5, float("nan")])
async def test_a_speed_out_of_range_is_refused_before_it_reaches_the_filter(speed):
    async with gateway(*stages(speeds=FIXED)) as apis:
        with pytest.raises(grpc.aio.AioRpcError, match=r"speed must be from 0\.25 to 4"):
            await speak(apis, speed=speed)
