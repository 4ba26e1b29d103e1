"""Which replica gets a request, and what happens when that replica drains or fails."""

import asyncio
import base64
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.gateway.scripted import (
    ACCEPTED,
    QUESTION,
    SPOKEN,
    Stage,
    chain,
    events,
    for_ever,
    gateway,
    think,
    until,
)
from tutti.errors import UnavailableError
from tutti.v1.stage_pb2 import MODALITY_TEXT, MODALITY_VIDEO
from tutti_gateway import server
from tutti_gateway.routing import pool


def thinkers(count=2, script=None):
    return [Stage("thinker", script, inputs=[MODALITY_TEXT, MODALITY_VIDEO]) for _ in range(count)]


def counts(stages):
    return [len(stage.starts) for stage in stages]


def turns(*texts):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]}


def about_video(data, question="Why?"):
    url = f"data:video/mp4;base64,{base64.b64encode(data).decode()}"
    return turns([{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": question}])


def held_until(release):
    async def script(requests, write):
        await release.wait()
        await think(requests, write)

    return script


async def test_idle_replicas_take_turns_even_for_the_same_question():
    stages = [*chain(), *chain()]
    async with gateway(*stages) as apis:
        for _ in range(4):
            await apis.chat(SPOKEN)
    assert counts(stages) == [2] * 6


async def test_the_requests_of_other_gateways_count_as_load():
    stages = thinkers()
    stages[0].load.streams = 5
    async with gateway(*stages) as apis:
        for _ in range(3):
            await apis.chat(QUESTION)
    assert counts(stages) == [0, 3]


async def test_conversations_and_videos_stay_where_they_began():
    stages = thinkers(3)
    async with gateway(*stages) as apis:
        for body in (turns("Ann"), about_video(b"one"), about_video(b"two")):
            await apis.chat(body)
        for body, expected in (
            (about_video(b"two", "Who?"), [1, 1, 2]),
            (about_video(b"two", "When?"), [1, 1, 3]),
            (turns("Ann", "Yes?", "More"), [2, 1, 3]),
            (turns("Ann", "Yes?", "More", "Yes?", "Again"), [3, 1, 3]),
            (about_video(b"one", "Who?"), [3, 2, 3]),
        ):
            await apis.chat(body)
            assert counts(stages) == expected


async def test_cache_affinity_is_ignored_for_a_much_busier_replica():
    stages = thinkers(script=for_ever)
    async with gateway(*stages) as apis:
        asking = []
        for _ in range(6):
            asking.append(asyncio.create_task(apis.chat(about_video(b"one"))))
            await until(lambda: sum(counts(stages)) == len(asking))
        assert counts(stages) == [4, 2]
        for task in asking:
            task.cancel()


async def test_replicas_follow_their_dns_records(monkeypatch):
    monkeypatch.setattr(pool, "_LOOK_UP_SECONDS", 0.02)
    release, records, asked = asyncio.Event(), [], []
    first = Stage("thinker", held_until(release), host="127.0.0.2")
    second = Stage("thinker", host="127.0.0.3", port=first.port)

    def resolve(name):
        asked.append(name)
        if not records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return list(records)

    async def publish(*hosts):
        records[:], before = hosts, len(asked)
        await until(lambda: len(asked) > before + 1)
        return [stage["address"] for stage in (await apis.http.get("/health")).json()["stages"]]

    name = f"thinker.test:{first.port}"
    async with gateway(first, second, resolve=resolve, thinker=(name,)) as apis:
        assert await publish() == [name]
        assert "no address yet" in (await apis.chat(QUESTION)).json()["error"]["message"]
        await publish("127.0.0.2")
        await apis.health_is(200)
        held = asyncio.create_task(apis.chat(QUESTION))
        await until(lambda: first.open_calls)

        # Kubernetes removes a pod's record as soon as the pod begins to drain.
        assert await publish("127.0.0.3") == [first.address, second.address]
        await until(lambda: not apis.gateway.models.problem())
        assert (await apis.chat(QUESTION)).status_code == 200
        release.set()
        assert (await held).status_code == 200
        assert await publish("127.0.0.3") == [second.address]

        # No replica is dropped while the DNS server is down.
        assert await publish() == [second.address]
        assert (await apis.chat(QUESTION)).status_code == 200
    assert (counts([first, second]), set(asked)) == ([1, 2], {"thinker.test"})


def test_a_host_with_both_kinds_of_address_is_one_replica():
    assert set(pool.look_up("localhost")) == {"127.0.0.1"}


async def test_a_call_that_races_a_drain_moves_in_every_stage():
    leaving, staying = chain(), chain()
    async with gateway(*leaving, *staying) as apis:
        for stage in leaving:
            stage.state = "refusing"
        spoken = await apis.chat(SPOKEN)
        read = await apis.http.post("/v1/audio/speech", json={"input": "Hi", "response_format": "pcm"})
        metrics = await apis.metrics()
    assert spoken.json()["choices"][0]["message"]["content"] == "Hello there."
    assert len(read.content) == 1500 * 2
    assert [metrics["tutti_retries_total", stage.role] for stage in staying] == [1, 2, 2]
    assert not any(value for key, value in metrics.items() if key[0] == "tutti_errors_total")


async def test_a_moved_call_brings_all_of_its_media_past_any_number_of_drains():
    video, received = bytes(range(256)) * 20_000, bytearray()

    async def script(requests, write):
        while len(received) < len(video):
            received.extend((await anext(requests)).media_piece)
        await think(requests, write)

    stages = thinkers(5, script)
    async with gateway(*stages) as apis:
        for stage in stages[:-1]:
            stage.state = "refusing"
        assert (await apis.chat(about_video(video))).status_code == 200
    assert received == video


@pytest.mark.parametrize("accepts", [False, True])
async def test_a_request_that_kills_replicas_is_not_offered_to_all(accepts):
    async def die(requests, write):
        if accepts:
            await write(ACCEPTED["thinker"])
        raise UnavailableError("Socket closed")

    stages = thinkers(4, die)
    async with gateway(*stages) as apis:
        assert (await apis.chat(QUESTION)).status_code == 503
    assert sum(counts(stages)) == 3


async def test_a_call_does_not_move_to_another_model():
    stages = Stage("thinker"), Stage("thinker", model="other")
    async with gateway(*stages) as apis:
        stages[0].state = "refusing"
        response = await apis.chat(QUESTION)
    assert f"thinker at {stages[0].address} is shutting down" in response.json()["error"]["message"]
    assert counts(stages) == [0, 0]


async def test_a_gateway_that_drains_finishes_its_replies_and_takes_no_more(monkeypatch):
    monkeypatch.setattr(server, "_FINISH_SECONDS", 0.05)
    release = asyncio.Event()
    stages = chain(held_until(release))
    async with gateway(*stages) as apis:
        held = asyncio.create_task(apis.chat(SPOKEN))
        await until(lambda: stages[0].open_calls)
        apis.gateway.shutdown.begin()
        assert (await apis.health_is(503))["status"] == "draining"
        refusal = await apis.chat(QUESTION)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "draining")
        assert refusal.headers["connection"] == "close"
        assert await apis.grpc.Chat(iter([])).code() == grpc.StatusCode.UNAVAILABLE
        answer = await health_pb2_grpc.HealthStub(apis.channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.NOT_SERVING
        await asyncio.sleep(0.3)  # Longer than a gateway that does not drain would wait.
        release.set()
        assert (await held).json()["choices"][0]["message"]["content"] == "Hello there."
        await apis.serving


async def test_a_drain_has_a_limit():
    async def accept_and_hang(requests, write):
        await write(ACCEPTED["thinker"])
        await for_ever()

    async with (
        gateway(Stage("thinker", accept_and_hang), drain_seconds=0) as apis,
        apis.stream(QUESTION) as response,
    ):
        apis.gateway.shutdown.begin()
        assert [event async for event in events(response)][-1]["error"]["code"] == "draining"
