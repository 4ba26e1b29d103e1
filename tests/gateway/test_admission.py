"""Past capacity: who waits, who is refused, and how each API and client reports it."""

import asyncio
import contextlib
import json
import time

import grpc
import pytest

from tests.gateway.api.realtime.client import MANUAL, connect, silence
from tests.gateway.api.realtime.test_session import Thinker
from tests.gateway.scripted import ACCEPTED, DONE, QUESTION, SPOKEN, Stage, chain, events, gateway, until
from tests.tutti.cli.test_batch import Echo, batch_here, results_in
from tutti import rest
from tutti.client import AsyncClient, Client
from tutti.errors import OverloadedError
from tutti.v1.gateway_pb2 import ChatRequest, ChatStart, GatewayServiceDrawRequest, SpeakRequest
from tutti.v1.prompt_pb2 import Recording
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse
from tutti_gateway import admission
from tutti_gateway.pipeline.call import Call

NO_QUEUE = {"max_concurrent_requests": 1, "max_queued_requests": 0}
START = {"prompt": {"messages": [{"role": "user", "parts": [{"text": "Hi"}]}]}}


class Gate:
    """A thinker's script: a word at once, and another when the gate opens."""

    def __init__(self):
        self.opened = asyncio.Event()

    async def __call__(self, requests, write):
        await write(ACCEPTED["thinker"])
        for word in ("Hello", " there."):
            await write(ThinkResponse(delta=TextDelta(text=word)))
            await write(ThinkResponse(frame=Frame(text=word)))
            await self.opened.wait()
        await write(ThinkResponse(done=DONE))


@contextlib.asynccontextmanager
async def full(*others, **settings):
    """A gateway whose only slot is taken until `apis.gate` opens."""
    gate = Gate()
    async with gateway(thinker := Stage("thinker", gate), *others, **NO_QUEUE | settings) as apis:
        apis.gate, apis.thinker, apis.queue = gate.opened, thinker, apis.gateway.admission.replies
        first = asyncio.create_task(apis.chat(QUESTION))
        await until(lambda: thinker.open_calls)
        yield apis
        gate.opened.set()
        assert (await first).status_code == 200
        await until(lambda: not apis.queue.running and not apis.queue.waiting)


def refusals(apis):
    labels = {"queue": "replies", "reason": "full"}
    return apis.gateway.metrics.registry.get_sample_value("tutti_admission_refused_total", labels)


def asking(text):
    return {"messages": [{"role": "user", "content": text}]}


async def test_speech_goes_on_while_others_wait_in_order_and_the_rest_get_429():
    gate = Gate()
    stages = chain(gate)
    async with gateway(*stages, max_concurrent_requests=1, max_queued_requests=3) as apis:
        queue, waiting = apis.gateway.admission.replies, []
        async with apis.stream(SPOKEN) as listener:
            for name in "abc":
                waiting.append(asyncio.create_task(apis.chat(asking(name))))
                await until(lambda: len(queue.waiting) == len(waiting))
            refused = await apis.chat(QUESTION)
            during = await apis.metrics()
            assert (await apis.http.get("/v1/models")).is_success
            assert len(stages[0].starts) == 1
            gate.opened.set()
            received = [event async for event in events(listener)]
        assert [(await task).status_code for task in waiting] == [200] * 3
        after = await apis.metrics()
    assert received[-1] == "[DONE]"
    assert any(x["choices"][0]["delta"].get("audio", {}).get("data") for x in received[:-1])
    assert [x.prompt.messages[0].parts[0].text for x in stages[0].starts] == ["Hi", "a", "b", "c"]
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "4")
    assert refused.json()["error"]["type"] == "rate_limit_error"
    gauges = [(f"tutti_admission_{name}", "replies") for name in ("places", "running", "waiting")]
    assert [[metrics[key] for key in gauges] for metrics in (during, after)] == [[1, 1, 3], [1, 0, 0]]
    assert after["tutti_admission_refused_total", "replies", "full"] == 1
    assert after["tutti_admission_wait_seconds_count", "replies"] == 3
    assert after["tutti_errors_total", "overloaded", "gateway"] == 1


async def test_a_wait_times_out():
    async with full(max_queued_requests=1, max_queue_seconds=0.1) as apis:
        refused = await apis.chat(QUESTION)
        assert (refused.status_code, "--max-queue-seconds" in refused.text) == (429, True)


async def test_a_client_that_disconnects_leaves_the_queue():
    async with full(max_queued_requests=3) as apis, connect(apis.http.base_url) as client:
        over_rest = asyncio.create_task(apis.chat(QUESTION))
        over_grpc = apis.grpc.Chat(iter([ChatRequest(start=START)]))
        await client.write("Hi")
        await client.connection.response.create()
        await until(lambda: len(apis.queue.waiting) == 3)
        over_rest.cancel()
        over_grpc.cancel()
        await client.connection.response.cancel()
        await until(lambda: not apis.queue.waiting)
    assert len(apis.thinker.starts) == 1


async def test_every_api_refuses_in_its_own_way_and_pictures_are_counted_apart():
    async with full(Stage("diffusion")) as apis, connect(apis.http.base_url) as client:
        for route in ("audio/speech", "audio/transcriptions"):
            assert (await apis.http.post(f"/v1/{route}")).status_code == 429
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await apis.grpc.Speak(SpeakRequest(text="Hi")).read()
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert caught.value.trailing_metadata()["retry-after"] == "1"
        assert (await apis.http.post("/v1/images/generations", json={"prompt": "A cat"})).is_success
        assert (await apis.chat({**QUESTION, "modalities": ["image"]})).is_success
        await client.write("Hi")
        await client.connection.response.create()
        assert (await client.next("error")).error.code == "overloaded"
        assert (await client.next("response.done")).response.status == "failed"
        apis.gate.set()
        await until(lambda: not apis.queue.running)
        assert (await client.respond()).status == "completed"


async def test_each_operation_takes_a_slot_by_itself():
    async with full(Stage("diffusion")) as apis:
        served = apis.gateway
        for operation in (
            served.chat(ChatStart(**START), Call()),
            served.speak(SpeakRequest(text="Hi"), Call()),
            served.transcribe(Recording(), Call()),
        ):
            with pytest.raises(OverloadedError):
                async with operation:
                    pass
        async with served.draw(GatewayServiceDrawRequest(), Call()):
            assert served.admission.pictures.running == 1


async def test_a_spoken_turn_needs_only_one_slot():
    async with (
        gateway(Thinker(), max_concurrent_requests=1) as apis,
        connect(apis.http.base_url) as client,
    ):
        await client.update(**MANUAL)
        for _ in range(2):
            await client.append(silence(100))
            await client.connection.input_audio_buffer.commit()
        assert (await client.respond()).status == "completed"


async def test_the_default_follows_the_replicas_that_serve():
    thinkers = [Stage("thinker", max_num_seqs=64), Stage("thinker", max_num_seqs=24)]
    async with gateway(*thinkers, Stage("diffusion", max_num_seqs=1)) as apis:
        metrics = await apis.metrics()
        assert [metrics["tutti_admission_places", name] for name in ("replies", "pictures")] == [176, 32]
        thinkers[0].state = "draining"
        assert (await apis.metrics())["tutti_admission_places", "replies"] == 48


async def test_large_bodies_share_a_budget_that_small_ones_never_meet(monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD_BYTES", 3 << 20)
    large = {**QUESTION, "user": "x" * ((3 << 20) - 200)}
    async with full(max_queued_requests=9) as apis:
        waiting = [asyncio.create_task(apis.chat(large))]
        await until(lambda: apis.queue.waiting)
        assert "limit of 3 MiB" in (await apis.chat(large)).text
        with pytest.raises(grpc.aio.AioRpcError, match="limit of 3 MiB"):
            await apis.grpc.Speak(SpeakRequest(text=large["user"])).read()
        waiting.append(asyncio.create_task(apis.chat({**QUESTION, "user": "x" * 9999})))
        await until(lambda: len(apis.queue.waiting) == 2)
        apis.gate.set()
        assert [(await task).status_code for task in waiting] == [200, 200]
        assert (await apis.chat(large)).status_code == 200


async def test_the_clients_ask_again_when_they_are_told_to():
    async with full(max_concurrent_requests=3) as apis:
        address, url = f"127.0.0.1:{apis.gateway.settings.grpc_port}", apis.gateway.settings.url
        others = [asyncio.create_task(apis.chat(QUESTION)) for _ in range(2)]
        await until(lambda: apis.queue.running == 3)
        async with AsyncClient(address, max_retries=0) as impatient, AsyncClient(address) as client:
            with pytest.raises(OverloadedError):
                await impatient.chat("Hi")
            with Client(address) as blocking:
                began = time.monotonic()
                streamed = rest.events(url, rest.CHAT, {**QUESTION, "stream": True}, None)
                replies = asyncio.gather(
                    client.chat("Hi"),
                    asyncio.to_thread(blocking.chat, "Hi"),
                    asyncio.to_thread(list, streamed),
                )
                await until(lambda: refusals(apis) >= 4)
                apis.gate.set()
                first, second, chunks = await replies
        await asyncio.gather(*others)
    assert (first.text, second.text, "there" in json.dumps(chunks)) == ("Hello there.", "Hello there.", True)
    assert time.monotonic() - began >= 1  # Retry-After. A busy machine cannot break a lower bound.


async def test_a_batch_loses_no_line_to_an_overloaded_server(tmp_path):
    (tmp_path / "input").write_text("a\nb\nc\n")

    async def before(prompt):
        await until(lambda: refusals(apis))

    async with gateway(Echo(before), max_concurrent_requests=2, max_queued_requests=0) as apis:
        began = time.monotonic()
        assert await batch_here(tmp_path, apis) == 0
    assert [line["text"] for line in results_in(tmp_path)] == ["A", "B", "C"]
    assert time.monotonic() - began >= 1  # Retry-After. A busy machine cannot break a lower bound.
