"""The values of the gateway's metrics, and its log lines."""

import asyncio
import logging

import grpc
import numpy as np
import pytest

from tests.gateway.scripted import ACCEPTED, DONE, QUESTION, SPOKEN, Stage, chain, gateway, until
from tutti import tensors
from tutti.errors import InvalidRequestError, TuttiError
from tutti.v1.code2wav_pb2 import VocodeResponse
from tutti.v1.gateway_pb2 import ChatRequest, GatewayServiceDescribeRequest
from tutti.v1.stage_pb2 import StageDone, StageLoad
from tutti.v1.thinker_pb2 import ThinkResponse
from tutti_gateway.pipeline.byte_queue import ByteQueue
from tutti_gateway.pipeline.playback import Playback

SECRET = "swordfish"


@pytest.fixture
def lines(caplog):
    """Gives the fields of each request's line so far."""
    caplog.set_level(logging.INFO, "tutti")
    return lambda: [record.fields for record in caplog.records if record.name == "tutti.requests"]


def fails_with(error):
    async def script(requests, write):
        raise error

    return script


def nonzero(metrics, name):
    return {key[1:]: value for key, value in metrics.items() if key[0] == name and value}


def test_an_underrun_begins_only_when_all_audio_has_been_played():
    playback = Playback()
    silences = [
        playback.add(seconds, now) for now, seconds in ((10, 1), (10.5, 1), (12, 1), (15, 1), (16, 1))
    ]
    assert silences == pytest.approx([0, 0, 0, 1.95, 0])
    assert playback.underruns == 1


async def test_a_byte_queue_counts_only_the_time_that_it_was_full():
    queue = ByteQueue(1000)
    await queue.put("small", 1)
    await anext(queue)
    assert queue.full_seconds == 0
    await queue.put("large", 1000)
    await asyncio.sleep(0.05)
    await anext(queue)
    assert queue.full_seconds > 0.04


@pytest.mark.parametrize(("seconds", "playback"), [(0.01, "stuttered"), (60, "smooth")])
async def test_speech_that_comes_late_is_an_underrun(seconds, playback):
    async def vocode(requests, write):
        await write(ACCEPTED["code2wav"])
        sound = VocodeResponse(audio={"samples": tensors.encode(np.zeros(int(16_000 * seconds), np.float32))})
        await write(sound)
        await until(lambda: apis.gateway.metrics.registry.get_sample_value("tutti_audio_seconds_total"))
        await asyncio.sleep(0.3)
        await write(sound)
        await write(VocodeResponse(done=DONE))

    async with gateway(*chain(code2wav=vocode)) as apis:
        timings = (await apis.chat({**SPOKEN, "include_timings": True})).json()["timings"]
        metrics = await apis.metrics()
    assert nonzero(metrics, "tutti_spoken_replies_total") == {(playback,): 1}
    assert metrics["tutti_playback_underruns_total",] == (playback == "stuttered")
    assert (metrics["tutti_playback_underrun_seconds_total",] > 0.2) == (playback == "stuttered")
    assert metrics["tutti_audio_seconds_total",] == pytest.approx(2 * seconds)
    assert 0.25 < metrics["tutti_real_time_factor_sum",] * 2 * seconds <= timings["total_seconds"]


async def test_a_replys_times_are_counted_and_logged(lines):
    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta={"text": SECRET}))
        await until(lambda: apis.gateway.metrics.registry.get_sample_value(first_tokens))
        for _ in range(3):
            await asyncio.sleep(0.05)
            await write(ThinkResponse(delta={"text": SECRET}))
        await write(ThinkResponse(done=StageDone(queue_seconds=7, total_seconds=900, tokens=4)))

    first_tokens, stages = "tutti_time_to_first_token_seconds_count", chain(think)
    async with gateway(*stages) as apis:
        await apis.chat(SPOKEN, headers={"x-request-id": 'a" b=%s'})
        metrics = await apis.metrics()
    assert metrics["tutti_time_between_tokens_seconds_count",] == 3
    assert (
        0.14
        < metrics["tutti_time_between_tokens_seconds_sum",]
        < metrics["tutti_request_seconds_sum", "chat"]
    )
    assert metrics["tutti_stage_queue_seconds_sum", "thinker"] == 7
    # A stage's clock, however wrong, does not enter a hop's time.
    assert max(nonzero(metrics, "tutti_transfer_seconds_sum").values()) < 900
    (line,) = lines()
    assert (line["id"], line["route"], line["status"], line["prompt_tokens"]) == ("a__b=_s", "chat", 200, 3)
    assert list(line["stages"]) == ["thinker", "talker", "code2wav"]
    thinker = {"replica": stages[0].address, "queue_seconds": 7, "total_seconds": 900, "tokens": 4}
    assert line["stages"]["thinker"] == thinker
    assert SECRET not in str(line)


async def test_each_replicas_load_and_state():
    busy, loading, draining, down = stages = [
        Stage("thinker", max_num_seqs=8, device="cuda:1") for _ in range(4)
    ]
    busy.load = StageLoad(
        streams=9,
        running=4,
        waiting=5,
        busy_seconds=2.5,
        batches=10,
        batched_requests=35,
        blocks_used=25,
        blocks_total=100,
        preemptions=3,
        prefix_queries=70,
        prefix_hits=60,
        drafts=2,
        draft_tokens=9,
        accepted_tokens=5,
        media_queries=7,
        media_hits=6,
        memory_used_bytes=1000,
        memory_total_bytes=4000,
    )
    loading.state, draining.state = "loading", "draining"
    async with gateway(*stages) as apis:
        await down.stop()
        await until(lambda: apis.gateway.stages.replicas[-1].problem)
        metrics = await apis.metrics()
    states = ("serving", "loading", "draining", "down")
    assert nonzero(metrics, "tutti_stage_replicas") == {("thinker", state): 1 for state in states}
    assert {k[0].removeprefix("tutti_stage_"): v for k, v in metrics.items() if busy.address in k} == {
        "tutti_model_replica": 1,
        "requests_open": 9,
        "requests_running": 4,
        "requests_waiting": 5,
        "busy_seconds_total": 2.5,
        "batch_size_count": 10,
        "batch_size_sum": 35,
        "batch_size_limit": 8,
        "kv_cache_usage_ratio": 0.25,
        "preemptions_total": 3,
        "prefix_cache_queries_total": 70,
        "prefix_cache_hits_total": 60,
        "spec_decode_num_drafts_total": 2,
        "spec_decode_num_draft_tokens_total": 9,
        "spec_decode_num_accepted_tokens_total": 5,
        "media_cache_queries_total": 7,
        "media_cache_hits_total": 6,
        "device_memory_used_bytes": 1000,
        "device_memory_total_bytes": 4000,
    }
    assert ("tutti_stage_device_memory_used_bytes", "cuda:1", busy.address, "thinker") in metrics
    assert not any(down.address in key for key in metrics)


@pytest.mark.parametrize(
    ("error", "outcome", "cause"),
    [
        (InvalidRequestError(SECRET, param=SECRET), "refused", "invalid_request"),
        (InvalidRequestError(SECRET, code="context_length_exceeded"), "refused", "context_length"),
        (TuttiError(SECRET), "error", "internal"),
        (KeyError(SECRET), "error", "internal"),
        (RuntimeError(f"CUDA out of memory: {SECRET}"), "error", "out_of_memory"),
    ],
)
async def test_an_error_is_counted_by_stage_and_cause_and_its_words_are_not_logged(
    lines, caplog, error, outcome, cause
):
    async with gateway(*chain(talker=fails_with(error))) as apis:
        await apis.chat(SPOKEN)
        metrics = await apis.metrics()
    assert nonzero(metrics, "tutti_errors_total") == {(cause, "talker"): 1}
    assert nonzero(metrics, "tutti_requests_total") == {("rest", outcome, "chat"): 1}
    assert [(x["outcome"], x["cause"], x["failed_stage"]) for x in lines()] == [(outcome, cause, "talker")]
    assert SECRET not in caplog.text + str(lines())


async def test_every_route_of_rest_and_grpc_has_one_line_and_no_label_is_the_users(lines):
    key = {"authorization": "Bearer sesame"}
    async with gateway(*chain(), api_key="sesame") as apis:
        ids = [
            (await apis.http.request(method, path, json=body, headers=headers)).headers["x-request-id"]
            for method, path, body, headers in (
                ("POST", "/v1/chat/completions", QUESTION, {}),
                ("POST", "/v1/chat/completions", {**QUESTION, SECRET: 1}, key),
                ("POST", "/v1/audio/speech", {"input": SECRET}, key),
                ("POST", "/v1/audio/transcriptions", {}, key),
                ("POST", "/v1/images/generations", {"prompt": SECRET}, key),
                ("GET", f"/v1/models/{SECRET}", None, key),
                ("GET", "/v1/audio/voices", None, key),
                ("GET", f"/{SECRET}", None, key),
            )
        ]
        start = ChatRequest(start={"prompt": {"token_ids": [1]}})
        for call in (
            apis.grpc.Describe(GatewayServiceDescribeRequest()),
            apis.grpc.Chat(iter([start]), metadata=tuple(key.items())),
        ):
            assert await call.initial_metadata()
            ids.append((await call.initial_metadata())["x-request-id"])
            await until(lambda: len(lines()) == len(ids))
        metrics = await apis.metrics()
    assert [line["id"] for line in lines()] == ids
    assert [(line["door"], line["route"], line.get("cause")) for line in lines()] == [
        ("rest", "chat", "unauthenticated"),
        ("rest", "chat", "invalid_request"),
        ("rest", "speech", None),
        ("rest", "transcription", "invalid_request"),
        ("rest", "images", "invalid_request"),
        ("rest", "models", "not_found"),
        ("rest", "voices", None),
        ("rest", "unknown", "not_found"),
        ("grpc", "describe", "unauthenticated"),
        ("grpc", "chat", None),
    ]
    assert [line.get("status") for line in lines()] == [401, 400, 200, 400, 400, 404, 200, 404, None, None]
    assert metrics["tutti_errors_total", "unauthenticated", "gateway"] == 2
    assert SECRET not in str(lines()) + str(metrics)


@pytest.mark.parametrize(
    ("role", "start", "param"),
    [
        ("thinker", {"sampling": {"top_p": 9}}, "top_p"),
        ("talker", {"speech": {"talker_sampling": {"top_p": 9}}}, "speech.talker_sampling.top_p"),
        ("code2wav", {"speech": {"code2wav_sampling": {"top_p": 9}}}, "speech.code2wav_sampling.top_p"),
    ],
)
async def test_a_range_error_over_grpc_names_its_stage(role, start, param):
    start = {"prompt": {"token_ids": [1]}, "modalities": ["MODALITY_AUDIO"], **start}
    async with gateway(*chain()) as apis:
        with pytest.raises(grpc.aio.AioRpcError, match=f"The {role}'s top_p must be from 0 to 1") as caught:
            await apis.grpc.Chat(iter([ChatRequest(start=start)])).read()
    assert caught.value.trailing_metadata()["tutti-param"] == param
