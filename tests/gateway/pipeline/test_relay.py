"""The flow of one reply between stages that misbehave."""

import asyncio
import base64

import httpx
import pytest

from tests.gateway.scripted import (
    ACCEPTED,
    DONE,
    QUESTION,
    SPOKEN,
    Stage,
    chain,
    events,
    for_ever,
    gateway,
    until,
)
from tutti.errors import InvalidRequestError, TuttiError
from tutti.v1.code2wav_pb2 import VocodeResponse
from tutti.v1.gateway_pb2 import ChatRequest, ChatStart
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, MODALITY_AUDIO, MODALITY_CODES, Credit, StageDone
from tutti.v1.talker_pb2 import TalkRequest, TalkResponse
from tutti.v1.tensor_pb2 import Frame, Tensor
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse

WORD = ThinkResponse(delta=TextDelta(text="word "))
BIG_FRAME = Frame(tensors={"hidden": Tensor(data=bytes(1 << 20))}, continues=True)


def accept_and_hang(role):
    async def script(requests, write):
        await write(ACCEPTED[role])
        await for_ever()

    return script


async def write_frames_for_ever(requests, write):
    await write(ACCEPTED["thinker"])
    await write(WORD)
    while True:
        await write(ThinkResponse(frame=BIG_FRAME))


async def test_id_deadline_seed_and_each_stages_sampling_reach_the_stages():
    stages = chain()
    stages[1].info.voices.extend(["ann", "bob"])
    stages[2].info.voices.extend(["bob", "ann"])
    per_stage = [{"top_k": 5}, {"top_k": 6, "seed": 9}, {"top_k": 7}]
    async with gateway(*stages) as apis:
        response = await apis.chat(
            {**SPOKEN, "sampling_params_list": per_stage}, headers={"x-request-id": "my id;1"}
        )
    assert response.headers["x-request-id"] == "my_id_1"
    assert [stage.metadata[0]["x-request-id"] for stage in stages] == ["my_id_1"] * 3
    assert all(stage.deadlines[0] < 4000 for stage in stages)
    thinker, talker, code2wav = (stage.starts[0] for stage in stages)
    assert [start.sampling.top_k for start in (thinker, talker, code2wav)] == [5, 6, 7]
    assert thinker.sampling.seed == code2wav.sampling.seed != talker.sampling.seed == 9
    assert talker.voice == code2wav.voice == "ann"


async def test_a_grpc_clients_deadline_reaches_the_stage():
    thinker = Stage("thinker")
    async with gateway(thinker) as apis:
        start = ChatRequest(start=ChatStart(prompt=Prompt(token_ids=[1])))
        assert [event async for event in apis.grpc.Chat(iter([start]), timeout=100)][-1].HasField("done")
    assert thinker.deadlines[0] < 110


async def test_text_and_credit_flow_while_the_talker_reads_nothing():
    text_has_arrived = asyncio.Event()

    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        for _ in range(40):
            await write(ThinkResponse(frame=BIG_FRAME))
        await write(WORD)
        await write(ThinkResponse(delta=TextDelta(text=f"credit {(await anext(requests)).credit.rows}")))
        assert await anext(requests, None) is None
        await write(ThinkResponse(done=DONE))

    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        await text_has_arrived.wait()
        await write(TalkResponse(credit=Credit(rows=77)))
        await write(TalkResponse(done=DONE))

    async with gateway(*chain(think, talk)) as apis, apis.stream(SPOKEN) as response:
        seen = []
        async for event in events(response):
            seen.append(event)
            if "word" in str(event):
                text_has_arrived.set()
    assert "credit 77" in str(seen)
    assert seen[-1] == "[DONE]"


async def test_a_talker_that_finishes_first_loses_none_of_its_frames():
    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        for _ in range(300):
            await write(ThinkResponse(frame=Frame(text="a" * 5000)))
        await write(WORD)
        await write(ThinkResponse(done=DONE))

    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        for _ in range(20):
            await write(TalkResponse(frame=(await anext(requests)).frame))
        await write(TalkResponse(done=StageDone(finish_reason=FINISH_REASON_LENGTH)))

    async with gateway(*chain(think, talk)) as apis:
        for _ in range(5):
            choice = (await apis.chat(SPOKEN)).json()["choices"][0]
            assert (choice["message"]["content"], choice["finish_reason"]) == ("word ", "length")
            assert len(base64.b64decode(choice["message"]["audio"]["data"])) == 20 * 1500 * 2


async def test_responses_that_come_as_one_are_forwarded_one_by_one_and_in_order():
    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        further = [{"delta": {"text": "B"}}, {"frame": {"text": "b"}}, {"delta": {"text": "C"}}]
        await write(ThinkResponse(frame={"text": "a"}, further=further))
        await write(ThinkResponse(frame={"text": "c"}))
        await write(ThinkResponse(delta={"text": "D"}, further=[{"done": DONE}]))

    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        received.extend([request async for request in requests])
        await write(TalkResponse(done=DONE))

    received, stages = [], chain(think, talk)
    async with gateway(*stages) as apis:
        answer = (await apis.chat(SPOKEN)).json()
    assert stages[0].starts[0].takes_further
    assert answer["choices"][0]["message"]["content"] == "BCD"
    assert received == [TalkRequest(frame={"text": text}) for text in "abc"]


async def test_a_client_that_reads_nothing_stops_its_thinker_at_a_bound():
    written = 0

    async def think(requests, write):
        nonlocal written
        await write(ACCEPTED["thinker"])
        while written < 2000:
            await write(ThinkResponse(delta=TextDelta(text="a" * 100_000)))
            written += 1

    async with gateway(Stage("thinker", think)) as apis, apis.stream(QUESTION):
        before = -1
        while before != written:
            before = written
            await asyncio.sleep(0.3)
        assert 0 < written < 1000


async def test_codes_pass_in_their_pieces_without_a_vocoder_and_audio_is_refused():
    frames = [BIG_FRAME, BIG_FRAME, Frame()]

    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        for frame in frames:
            await write(TalkResponse(frame=frame))
        await write(TalkResponse(done=DONE))

    async with gateway(Stage("thinker"), Stage("talker", talk)) as apis:
        start = ChatStart(prompt=Prompt(token_ids=[1]), modalities=[MODALITY_CODES])
        replies = [event async for event in apis.grpc.Chat(iter([ChatRequest(start=start)]))]
        refusal = await apis.chat(SPOKEN)
    assert [event.codes for event in replies if event.HasField("codes")] == frames
    assert refusal.status_code == 400
    assert "no code2wav" in refusal.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("accepts", [False, True])
async def test_a_client_that_leaves_cancels_every_stage(stream, accepts):
    stages = chain(*(accept_and_hang(role) if accepts else for_ever for role in ACCEPTED))
    async with gateway(*stages) as apis:
        asking = asyncio.create_task(apis.chat({**SPOKEN, "stream": stream}))
        await until(lambda: all(stage.open_calls for stage in stages))
        asking.cancel()
        await until(lambda: not any(stage.open_calls for stage in stages))
        metrics = (await apis.http.get("/metrics")).text
    assert 'tutti_requests_total{door="rest",outcome="cancelled",route="chat"} 1.0' in metrics
    assert "tutti_requests_in_flight 0.0" in metrics


async def test_a_grpc_client_that_leaves_cancels_every_stage():
    stages = chain(*map(accept_and_hang, ACCEPTED))
    async with gateway(*stages) as apis:
        start = ChatStart(prompt=Prompt(token_ids=[1]), modalities=[MODALITY_AUDIO])
        call = apis.grpc.Chat(iter([ChatRequest(start=start)]))
        assert (await call.read()).HasField("accepted")
        call.cancel()
        await until(lambda: not any(stage.open_calls for stage in stages))


async def test_one_stages_refusal_is_the_status_without_waiting_for_the_others():
    async def refuse(requests, write):
        raise InvalidRequestError("No such pace.", param="speed")

    stages = chain(for_ever, None, refuse)
    async with gateway(*stages) as apis:
        response = await apis.chat({**SPOKEN, "stream": True})
        await until(lambda: not any(stage.open_calls for stage in stages))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "speed")


@pytest.mark.parametrize(
    ("fault", "words"), [("raises", "out of memory"), ("ends", "before it was done"), ("dies", "went down")]
)
async def test_a_stage_that_fails_while_it_is_written_to_gives_an_error_event(fault, words):
    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        for _ in range(5):
            await anext(requests)
        if fault == "raises":
            raise TuttiError("out of memory")
        if fault == "dies":
            await asyncio.shield(stages[1].stop())

    stages = chain(write_frames_for_ever, talk)
    async with gateway(*stages) as apis:
        async with apis.stream(SPOKEN) as response:
            *before, last = [event async for event in events(response)]
        await until(lambda: not any(stage.open_calls for stage in stages))
    assert f"talker at {stages[1].address}" in last["error"]["message"]
    assert words in last["error"]["message"]
    assert [event["choices"][0]["finish_reason"] for event in before] == [None, None]


async def test_a_stages_own_error_is_not_lost_to_a_write_that_races_it():
    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        while True:
            await write(ThinkResponse(frame=Frame(text="a")))

    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        await anext(requests)
        raise InvalidRequestError("Too long to say.")

    async with gateway(*chain(think, talk)) as apis:
        messages = {(await apis.chat(SPOKEN)).json()["error"]["message"] for _ in range(30)}
    assert messages == {"Too long to say."}


async def test_raw_speech_that_fails_does_not_end_cleanly():
    async def vocode(requests, write):
        await write(ACCEPTED["code2wav"])
        await write(VocodeResponse(audio={"samples": Tensor(dtype=1, shape=[4000], data=bytes(16_000))}))

    async with gateway(*chain(code2wav=vocode)) as apis:
        with pytest.raises(httpx.RemoteProtocolError):
            await apis.http.post("/v1/audio/speech", json={"input": "Hi", "response_format": "pcm"})


async def test_a_gateway_that_stops_tells_its_open_streams():
    async with (
        gateway(Stage("thinker", accept_and_hang("thinker"))) as apis,
        apis.stream(QUESTION) as response,
    ):
        apis.gateway.shutdown.hurry()
        last = [event async for event in events(response)][-1]
    assert "shutting down" in last["error"]["message"]
