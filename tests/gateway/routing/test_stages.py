"""Stages that are down, still loading, or incompatible."""

import asyncio

import grpc
import pytest

from tests.gateway.scripted import QUESTION, SPOKEN, Stage, chain, for_ever, gateway, until
from tests.support.processes import run_tutti
from tutti import rpc
from tutti.v1.gateway_pb2 import GatewayServiceDescribeRequest
from tutti.v1.stage_pb2 import StageInfo
from tutti.v1.tensor_pb2 import DATA_TYPE_BFLOAT16, DATA_TYPE_FLOAT32, DATA_TYPE_INT32, TensorSpec
from tutti_gateway.routing import replica
from tutti_gateway.routing.compatibility import incompatibility


def spec(name="hidden", dtype=DATA_TYPE_FLOAT32, width=8):
    return TensorSpec(name=name, dtype=dtype, width=width)


@pytest.mark.parametrize(
    ("receiver", "is_compatible"),
    [
        ({}, True),
        ({"takes": [spec(dtype=DATA_TYPE_BFLOAT16)]}, True),
        ({"takes": [spec(dtype=DATA_TYPE_INT32)]}, False),
        ({"takes": [spec(width=9)]}, False),
        ({"takes": [spec(), spec("other")]}, False),
        ({"voices": ["cy", "bob", "ann"]}, True),
        ({"voices": ["ann"]}, False),
    ],
)
def test_compatibility(receiver, is_compatible):
    sender = StageInfo(gives=[spec()], voices=["ann", "bob"])
    assert (not incompatibility(sender, StageInfo(**receiver))) == is_compatible


async def test_an_incompatibility_names_both_sides_and_text_still_works():
    stages = Stage("thinker", gives=[spec()]), Stage("talker", takes=[spec(width=9)]), Stage("code2wav")
    async with gateway(*stages) as apis:
        refusal, text, health = (
            await apis.chat(SPOKEN),
            await apis.chat(QUESTION),
            await apis.health_is(503),
        )
    assert (refusal.status_code, text.status_code) == (503, 200)
    for words in (stages[0].address, stages[1].address, "width 8", "width 9"):
        assert words in refusal.json()["error"]["message"]
    assert [stage["serving"] for stage in health["stages"]] == [True, False, True]
    assert health["outputs"] == ["text"]
    assert not stages[1].starts


async def test_the_compatible_replica_is_chosen_and_its_tensors_are_asked_for():
    thinker = Stage("thinker", gives=[spec("spare"), spec()])
    talkers = Stage("talker", takes=[spec(width=9)]), Stage("talker", takes=[spec()])
    async with gateway(thinker, *talkers, Stage("code2wav")) as apis:
        assert (await apis.chat(SPOKEN)).status_code == 200
    assert [len(talker.starts) for talker in talkers] == [0, 1]
    assert thinker.starts[0].frames.tensors == ["hidden"]


async def test_the_wrong_role_at_an_address():
    stages = chain()
    stages[1].info.role = "code2wav"
    async with gateway(*stages) as apis:
        response = await apis.chat(SPOKEN)
    assert response.status_code == 503
    assert f"talker at {stages[1].address} is a code2wav" in response.json()["error"]["message"]


async def test_a_stage_loads_serves_dies_and_comes_back():
    _, talker, _ = stages = chain()
    talker.state = "loading"
    async with gateway(*stages) as apis:
        assert "still loading" in (await apis.chat(SPOKEN)).json()["error"]["message"]
        talker.state = "serving"
        await apis.health_is(200)
        await talker.stop()
        refusal = await apis.chat(SPOKEN)
        assert refusal.status_code == 503
        assert f"talker at {talker.address}" in refusal.json()["error"]["message"]
        assert "is down" in (await apis.health_is(503))["stages"][1]["problem"]
        await talker.start()
        await apis.health_is(200)
        assert (await apis.chat(SPOKEN)).status_code == 200


async def test_a_frozen_stage_fails_the_request_that_waits_on_it(monkeypatch):
    monkeypatch.setattr(replica, "_IDLE_POLL_SECONDS", 0.05)
    thinker = Stage("thinker", for_ever)
    async with gateway(thinker) as apis:
        asking = asyncio.create_task(apis.chat(QUESTION))
        await until(lambda: thinker.open_calls)
        thinker.state = "frozen"
        monkeypatch.setattr(replica, "_DESCRIBE_SECONDS", 0.05)
        waiting, later = await asking, await apis.chat(QUESTION)
    assert (waiting.status_code, later.status_code, len(thinker.starts)) == (503, 503, 1)
    assert "frozen" in waiting.json()["error"]["message"]


async def test_requests_go_to_the_replica_with_the_fewest_open_ones():
    thinkers = Stage("thinker", for_ever), Stage("thinker", for_ever)
    async with gateway(*thinkers) as apis:
        asking = [asyncio.create_task(apis.chat(QUESTION)) for _ in range(4)]
        await until(lambda: sum(thinker.open_calls for thinker in thinkers) == 4)
        assert [thinker.open_calls for thinker in thinkers] == [2, 2]
        for task in asking:
            task.cancel()


async def test_default_modalities():
    async with gateway(*chain(), default_modalities=("text", "audio")) as apis:
        unasked, text = await apis.chat(QUESTION), await apis.chat({**QUESTION, "modalities": ["text"]})
    assert "audio" in unasked.json()["choices"][0]["message"]
    assert "audio" not in text.json()["choices"][0]["message"]


async def test_the_api_key_guards_rest_and_grpc_but_not_health_or_metrics():
    async with gateway(Stage("thinker"), api_key="sesame") as apis:
        for offered, status in (
            (b"", 401),
            (b"Bearer sesam\xe9", 401),
            (b"Basic sesame", 401),
            (b"Bearer sesame", 200),
        ):
            headers = {"authorization": offered}
            assert (await apis.chat(QUESTION, headers=headers)).status_code == status
            assert (await apis.http.get("/v1/models", headers=headers)).status_code == status
        assert [(await apis.http.get(path)).status_code for path in ("/health", "/metrics")] == [200, 200]
        request = GatewayServiceDescribeRequest()
        assert (await apis.grpc.Describe(request, metadata=[("authorization", "Bearer sesame")])).model
        for call in (
            apis.grpc.Describe(request),
            apis.grpc.Chat(iter([])),
            apis.grpc.Transcribe(iter([])),
        ):
            assert await call.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(("busy", "free"), [("--port", "--grpc-port"), ("--grpc-port", "--port")])
def test_a_busy_port_is_one_line(busy, free):
    with rpc.listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        result = run_tutti(
            "gateway", "--thinker", f"127.0.0.1:{port}", busy, port, free, rpc.free_port("127.0.0.1")
        )
    (line,) = result.stderr.splitlines()
    assert f"another {busy}" in line
    assert result.returncode == 1
