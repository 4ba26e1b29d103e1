"""Speech, transcripts and notices from a model whose talker reads its thinker's tensors."""

import json

import httpx
import pytest

from tests.gateway.scripted import ACCEPTED, DONE, SPOKEN, Stage, events, gateway
from tutti.tensors import wire_type
from tutti.v1.prompt_pb2 import Segment, TranscriptDone
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, MODALITY_AUDIO, MODALITY_TEXT, Notice, StageDone
from tutti.v1.talker_pb2 import TalkResponse
from tutti.v1.tensor_pb2 import Frame, TensorSpec
from tutti.v1.thinker_pb2 import FrameRequest, HearResponse, ThinkResponse

HIDDEN = TensorSpec(name="hidden", dtype=wire_type("float32"), width=4)
SPEECH = "/v1/audio/speech"


def omni(thinker=None, talker=None):
    return (
        Stage("thinker", thinker, gives=[HIDDEN]),
        Stage("talker", talker, takes=[HIDDEN], lead_token_ids=[7, 5]),
        Stage("code2wav"),
    )


async def test_a_given_text_goes_through_the_thinker_as_a_chat_does():
    thinker, talker, _ = stages = omni()
    async with gateway(*stages) as apis:
        await apis.chat(SPOKEN)
        speech = await apis.http.post(SPEECH, json={"input": "Hi", "stream": True, "max_new_tokens": 9})
    assert [start.say for start in thinker.starts] == ["", "Hi"]
    assert not thinker.starts[1].HasField("prompt")
    assert [start.frames for start in thinker.starts] == [
        FrameRequest(tensors=["hidden"], lead_token_ids=[7, 5])
    ] * 2
    assert talker.starts[1].sampling.max_tokens == 9
    *sounds, last = [event async for event in events(speech)]
    assert sounds
    assert last["usage"] == {"input_tokens": 2, "output_tokens": 2, "total_tokens": 4}


@pytest.mark.parametrize(("text", "codes"), [("😀 …", ["nothing_to_say"]), ("好😀", [])])
async def test_a_text_without_words_gets_a_warning(text, codes):
    async with gateway(*omni()) as apis:
        speech = await apis.http.post(SPEECH, json={"input": text, "response_format": "wav"})
    assert speech.status_code == 200
    assert [x["code"] for x in json.loads(speech.headers.get("x-tutti-warnings", "[]"))] == codes


@pytest.mark.parametrize(("text", "codes"), [("😀 …", ["nothing_to_say"]), ("好😀", []), (" ", [])])
async def test_a_reply_without_words_gets_the_same_warning(text, codes):
    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta={"text": text}))
        await write(ThinkResponse(frame=Frame()))
        await write(ThinkResponse(done=DONE))

    async with gateway(*omni(think)) as apis:
        reply = (await apis.chat(SPOKEN)).json()
    assert [x["code"] for x in reply.get("warnings", [])] == codes


async def test_a_reading_that_is_cut_short_never_looks_whole():
    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        await write(TalkResponse(frame=Frame()))
        await write(TalkResponse(done=StageDone(finish_reason=FINISH_REASON_LENGTH)))

    async with gateway(*omni(talker=talk)) as apis:
        whole = await apis.http.post(SPEECH, json={"input": "Hi", "response_format": "wav"})
        limited = await apis.http.post(SPEECH, json={"input": "Hi", "max_new_tokens": 1})
        with pytest.raises(httpx.RemoteProtocolError):
            await apis.http.post(SPEECH, json={"input": "Hi"})
    assert [warning["code"] for warning in json.loads(whole.headers["x-tutti-warnings"])] == [
        "speech_cut_short"
    ]
    assert limited.status_code == 200


async def test_the_thinkers_notices_are_warnings():
    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(notice=Notice(code="smaller", message="It was scaled down.")))
        await write(ThinkResponse(done=DONE))

    async with gateway(*omni(think)) as apis:
        reply = await apis.chat(SPOKEN)
    assert reply.json()["warnings"] == [{"code": "smaller", "message": "It was scaled down."}]


@pytest.mark.parametrize(
    ("inputs", "words"), [([MODALITY_AUDIO], "Heard."), ([MODALITY_TEXT], "cannot hear")]
)
async def test_a_thinker_with_audio_input_transcribes_with_no_asr_model(inputs, words):
    async def transcribe(requests, write):
        await write(HearResponse(segment=Segment(text="Heard.")))
        await write(HearResponse(done=TranscriptDone()))

    async with gateway(Stage("thinker", transcribe, inputs=inputs)) as apis:
        response = await apis.http.post("/v1/audio/transcriptions", files={"file": b"sound"})
    assert words in response.text
