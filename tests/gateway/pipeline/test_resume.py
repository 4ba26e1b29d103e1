"""What another replica is sent when a stage is lost in mid-reply, and what the client sees of it."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.gateway.scripted import ACCEPTED, DONE, QUESTION, SPOKEN, Stage, events, for_ever, gateway, until
from tutti import tensors
from tutti.errors import UnavailableError
from tutti.pieces import join_frames, split_frame
from tutti.v1.code2wav_pb2 import VocodeResponse
from tutti.v1.diffusion_pb2 import DrawResponse
from tutti.v1.gateway_pb2 import ChatRequest, GatewayServiceDrawRequest
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_CODES
from tutti.v1.talker_pb2 import TalkResponse
from tutti.v1.tensor_pb2 import DATA_TYPE_FLOAT32, DATA_TYPE_INT32, Frame, TensorSpec
from tutti.v1.thinker_pb2 import HearResponse, ThinkResponse
from tutti_gateway.pipeline import resume
from tutti_gateway.routing import replica

WORDS = 4
ROLES = tuple(ACCEPTED)
LOST = UnavailableError("Socket closed")


class Chain:
    """Two replicas of each role that resume as the protocol says. Word n becomes frame n, then chunk n.

    `losses` gives the writes, counted over both of a role's replicas, at which a stream is lost.
    """

    def __init__(self, states, codes, width=1, **losses):
        self._types = {"thinker": states, "talker": codes}
        self._width, self._losses = width, losses
        self.writes = dict.fromkeys(ROLES, 0)
        self.starts = {role: [] for role in ROLES}
        first, second = ([TensorSpec(name="x", dtype=kind, width=width)] for kind in (states, codes))
        info = {"thinker": {"gives": first}, "talker": {"takes": first, "gives": second}}
        self.stages = [self._stage(role, info.get(role, {"takes": second})) for role in ROLES * 2]

    def _stage(self, role, info):
        async def script(requests, write):
            async def fallible(message):
                self.writes[role] += 1
                if self.writes[role] in self._losses.get(role, ()):
                    raise LOST
                await write(message)

            self.starts[role].append(start := stage.starts[-1])
            await fallible(ACCEPTED[role])
            await getattr(self, role)(start, requests, fallible)

        stage = Stage(role, script, **info)
        return stage

    def _pieces(self, role, position):
        kind = np.float32 if self._types[role] == DATA_TYPE_FLOAT32 else np.int32
        values = tensors.encode(np.full((1, self._width), position, kind))
        return split_frame(Frame(position=position, tensors={"x": values}))

    async def _positions(self, requests):
        position = 0
        async for frame in join_frames(request.frame async for request in requests):
            assert frame.position <= position
            assert (tensors.decode(frame.tensors["x"]) == frame.position).all()
            if frame.position == position:
                yield position
                position += 1

    async def thinker(self, start, requests, write):
        await write(ThinkResponse(notice={"code": "once"}))
        assert list(start.resume_token_ids) == list(range(len(start.resume_token_ids)))
        for word in range(WORDS):
            if word == WORDS - 1:
                await anext(requests)  # Credit, which the talker sends only once.
            if word >= len(start.resume_token_ids):
                await write(ThinkResponse(delta={"token_id": word, "text": str(word)}))
            for piece in self._pieces("thinker", word):
                await write(ThinkResponse(frame=piece))
        await write(ThinkResponse(done=DONE))

    async def talker(self, start, requests, write):
        forced = start.resume.position if self._types["talker"] == DATA_TYPE_INT32 else 0
        assert [frame.position for frame in start.resume.frames] == list(range(forced))
        await write(TalkResponse(credit={"rows": 9}))
        async for position in self._positions(requests):
            for piece in self._pieces("talker", position) if position >= start.resume.position else ():
                await write(TalkResponse(frame=piece))
        await write(TalkResponse(done=DONE))

    async def code2wav(self, start, requests, write):
        async for position in self._positions(requests):
            if 1000 * position >= start.resume_sample:
                samples = tensors.encode(np.full(1000, position / 10, np.float32))
                await write(VocodeResponse(audio={"samples": samples}))
        await write(VocodeResponse(done=DONE))

    def lose(self, **losses):
        self._losses, self.writes = losses, dict.fromkeys(ROLES, 0)
        self.starts = {role: [] for role in ROLES}


async def reply(apis):
    """Each kind's events, in order."""
    start = {"prompt": {"token_ids": [1]}, "modalities": [MODALITY_AUDIO, MODALITY_CODES]}
    given = [event async for event in apis.grpc.Chat(iter([ChatRequest(start=start)]), timeout=60)]
    assert given.pop().HasField("done")
    return sorted(given, key=lambda event: event.WhichOneof("kind"))


@pytest.mark.parametrize(
    ("states", "codes", "width"),
    [
        (DATA_TYPE_FLOAT32, DATA_TYPE_INT32, 1),
        (DATA_TYPE_INT32, DATA_TYPE_FLOAT32, 1),
        (DATA_TYPE_FLOAT32, DATA_TYPE_FLOAT32, 1),
        pytest.param(DATA_TYPE_FLOAT32, DATA_TYPE_FLOAT32, 530_000, id="in pieces"),
    ],
)
async def test_a_reply_is_the_same_wherever_a_stage_is_lost(states, codes, width):
    chain = Chain(states, codes, width)
    async with gateway(*chain.stages) as apis:
        expected, writes = await reply(apis), dict(chain.writes)
        assert [event.delta.text for event in expected if event.HasField("delta")] == list("0123")
        for role, count in writes.items():
            for at in range(1, count + 1) if width == 1 else (count - 1, count - 2):
                chain.lose(**{role: [at]})
                assert await reply(apis) == expected, (role, at)
                assert len(chain.starts[role]) == 2
        for at in range(3, 6) if width == 1 else ():
            chain.lose(**dict.fromkeys(ROLES, (at, at + 3)))
            assert await reply(apis) == expected
        await until(lambda: not any(stage.open_calls for stage in chain.stages))


@pytest.mark.parametrize(
    ("states", "codes", "lost", "streams"),
    [
        (DATA_TYPE_FLOAT32, DATA_TYPE_INT32, "thinker", [2, 1, 1]),
        (DATA_TYPE_FLOAT32, DATA_TYPE_INT32, "talker", [2, 2, 1]),
        (DATA_TYPE_FLOAT32, DATA_TYPE_INT32, "code2wav", [1, 1, 2]),
        (DATA_TYPE_INT32, DATA_TYPE_FLOAT32, "talker", [1, 2, 1]),
        (DATA_TYPE_INT32, DATA_TYPE_FLOAT32, "code2wav", [1, 2, 2]),
    ],
)
async def test_only_float_frames_are_recomputed(states, codes, lost, streams):
    chain = Chain(states, codes, **{lost: [5]})
    async with gateway(*chain.stages) as apis:
        await reply(apis)
        metrics = await apis.metrics()
    assert [len(chain.starts[role]) for role in ROLES] == streams
    assert [metrics["tutti_retries_total", role] for role in ROLES] == [role == lost for role in ROLES]
    assert {metrics["tutti_stage_latency_seconds_count", role] for role in ROLES} == {1}


async def test_past_the_size_limit_of_the_resume_state_only_a_failover_is_an_error(monkeypatch):
    monkeypatch.setattr(resume, "MAX_KEPT_BYTES", 30)
    chain = Chain(DATA_TYPE_FLOAT32, DATA_TYPE_INT32)
    async with gateway(*chain.stages) as apis:
        assert (await apis.chat(SPOKEN)).status_code == 200
        chain.lose(code2wav=[5])
        response = await apis.chat(SPOKEN)
    assert response.status_code == 503
    assert "too long for another replica" in response.json()["error"]["message"]


async def test_a_frozen_replica_fails_over(monkeypatch):
    monkeypatch.setattr(replica, "_MAX_TIMEOUTS", 2)
    monkeypatch.setattr(replica, "_DESCRIBE_SECONDS", 0.5)
    monkeypatch.setattr(replica, "_IDLE_POLL_SECONDS", 0.05)

    async def freeze(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta={"token_id": 7, "text": "Oh. "}))
        stages[0].state = "frozen"
        await for_ever()

    stages = Stage("thinker", freeze), Stage("thinker")
    async with gateway(*stages) as apis:
        response, health = await apis.chat(QUESTION), await apis.health_is(200)
    assert response.json()["choices"][0]["message"]["content"] == "Oh. Hello there."
    assert stages[1].starts[0].resume_token_ids == [7]
    assert [stage["serving"] for stage in health["stages"]] == [False, True]


async def test_with_no_replica_a_stream_ends_in_an_error_without_waiting_for_a_health_check(monkeypatch):
    for name in ("_POLL_SECONDS", "_IDLE_POLL_SECONDS", "_DESCRIBE_SECONDS"):
        monkeypatch.setattr(replica, name, 3600)

    async def begin(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta={"text": "Oh"}))
        await for_ever()

    thinker = Stage("thinker", begin)
    async with gateway(thinker) as apis, apis.stream(QUESTION) as response:
        async for event in events(response):
            if "Oh" in str(event):
                await thinker.stop()
        assert event["error"]["code"] == "stage_unavailable"
        assert "went down" in event["error"]["message"]
        assert (await apis.metrics())["tutti_retries_total", "thinker"] == 0
        assert (await apis.http.get("/health")).status_code == 503


@pytest.mark.parametrize(("second", "status"), [("abc", 200), ("axc", 503), ("a", 503)])
async def test_a_transcript_goes_on_only_if_the_other_replica_gives_the_same_one(second, status):
    def transcribes(segments, ends):
        async def script(requests, write):
            assert (await anext(requests)).media_piece == b"sound"
            for text in segments:
                await write(HearResponse(segment={"text": text}))
            if not ends:
                raise LOST
            await write(HearResponse(done={}))

        return Stage("thinker", script, inputs=[MODALITY_AUDIO])

    stages = transcribes("ab", ends=False), transcribes(second, ends=True)
    async with gateway(*stages) as apis:
        response = await apis.http.post("/v1/audio/transcriptions", files={"file": b"sound"})
    assert response.status_code == status
    assert response.json().get("text") == "abc" or "differently" in response.json()["error"]["message"]
    assert stages[0].starts[0].HasField("seed")
    assert stages[0].starts == stages[1].starts


async def test_after_a_failover_in_mid_picture_each_step_and_picture_comes_once():
    def draws(ends):
        async def script(requests, write):
            await write(DrawResponse(progress={"steps": 2}))
            for number in range(2):
                await write(DrawResponse(progress={"step": number + 1, "steps": 2}))
                pixels = tensors.encode(np.full((900, 900, 3), 10 + number, np.uint8))
                for piece in split_frame(Frame(position=number, tensors={"pixels": pixels})):
                    if number and not ends and not piece.continues:
                        raise LOST
                    await write(DrawResponse(frame=piece))
            await write(DrawResponse(done=DONE))

        return Stage("diffusion", script)

    stages = draws(ends=False), draws(ends=True)
    async with gateway(*stages) as apis:
        request = GatewayServiceDrawRequest(start={"prompt": "A cup", "count": 2})
        given = [event async for event in apis.grpc.Draw(request)]
    assert [event.progress.step for event in given if event.HasField("progress")] == [0, 1, 2]
    pictures = [Image.open(io.BytesIO(event.picture.data)) for event in given if event.HasField("picture")]
    assert [picture.getextrema()[0] for picture in pictures] == [(10, 10), (11, 11)]
    assert stages[0].starts == stages[1].starts


@pytest.mark.parametrize("first", ["accepted", "notice"])
async def test_it_does_not_matter_how_each_replica_groups_its_responses(first):
    async def think(requests, write):
        done = len(max((x.resume_token_ids for stage in stages for x in stage.starts), key=len))
        words = [ThinkResponse(delta={"token_id": n, "text": str(n)}) for n in range(done, done + 2)]
        burst = [ACCEPTED["thinker"], ThinkResponse(notice={"code": "once"}), *words]
        if first == "notice":
            await write(burst.pop(0))
        packed = ThinkResponse(further=burst[1:])
        packed.MergeFrom(burst[0])
        await write(packed)
        if not done:
            raise LOST
        await write(ThinkResponse(done=DONE))

    stages = Stage("thinker", think), Stage("thinker", think)
    async with gateway(*stages) as apis:
        asked = ChatRequest(start={"prompt": {"token_ids": [1]}})
        given = [event async for event in apis.grpc.Chat(iter([asked]), timeout=60)]
    assert [event.WhichOneof("kind") for event in given] == ["accepted", "notice", *["delta"] * 4, "done"]
    assert "".join(event.delta.text for event in given) == "0123"


async def test_word_times_follow_the_stretch_and_are_not_repeated():
    streams = []

    async def talk(requests, write):
        streams.append(requests)
        await write(ACCEPTED["talker"])
        for end in (1, 2):
            await write(TalkResponse(words={"words": [{"text_end": end, "end_seconds": 3 * end}]}))
            if len(streams) == 1:
                raise LOST
        await write(TalkResponse(done=DONE))

    talkers = [Stage("talker", talk, speeds={"slowest": 1, "fastest": 2}) for _ in range(2)]
    start = {
        "prompt": {"messages": [{"role": "user", "parts": [{"text": "Hi"}]}]},
        "modalities": [MODALITY_AUDIO],
        "speech": {"speed": 3},
        "include_words": True,
    }
    async with gateway(Stage("thinker"), *talkers, Stage("code2wav")) as apis:
        words = [
            word async for x in apis.grpc.Chat(iter([ChatRequest(start=start)])) for word in x.words.words
        ]
    assert [(word.text_end, word.end_seconds) for word in words] == [(1, 2), (2, 4)]
    assert [x.include_words for talker in talkers for x in talker.starts] == [True, True]
