"""The gateway's limits on size: what is just inside is served, and what is outside names the limit."""

import json
import tracemalloc

import grpc
import pytest
import websockets

from tests.gateway.api.realtime.test_session import socket
from tests.gateway.scripted import QUESTION, Stage, gateway
from tests.gateway.security.test_connections import post, sending
from tutti.errors import TooLargeError
from tutti_gateway.api.rest import exchange
from tutti_gateway.api.schemas.base import MAX_LIST_ITEMS
from tutti_gateway.api.schemas.parsing import MAX_DEPTH, parse_json
from tutti_gateway.api.websockets import MAX_EVENT_BYTES


def nested(depth):
    return {**QUESTION, "metadata": json.loads("[" * (depth - 1) + "]" * (depth - 1))}


async def test_nesting_items_text_and_form_fields():
    async with gateway(Stage("thinker")) as apis:
        for body, status, words in (
            (nested(MAX_DEPTH), 200, "Hello"),
            (nested(MAX_DEPTH + 1), 400, "128 levels"),
            ({"messages": [{"role": "user", "content": "[" * 999}]}, 200, "Hello"),
            ({"messages": QUESTION["messages"] * MAX_LIST_ITEMS}, 200, "Hello"),
            ({"messages": QUESTION["messages"] * (MAX_LIST_ITEMS + 1)}, 400, "16,384"),
            ({"messages": [{"role": "user", "content": "x" * 4_000_000}]}, 200, "Hello"),
            ({"messages": [{"role": "user", "content": "x" * 4_200_000}]}, 400, "4194304"),
        ):
            answer = await apis.chat(body)
            assert (answer.status_code, words in answer.text) == (status, True), answer.text
        form = {"files": {"file": b"x"}, "data": {"prompt": ["x"] * 1001}}
        assert "1000" in (await apis.http.post("/v1/audio/transcriptions", **form)).text


def test_a_flood_of_values_is_refused_before_it_takes_memory():
    body = b"[" + b"[]," * 1_000_000 + b"0]"
    tracemalloc.start()
    try:
        with pytest.raises(TooLargeError, match="500,000"):
            parse_json(body)
        assert tracemalloc.get_traced_memory()[1] < len(body)
    finally:
        tracemalloc.stop()


async def test_a_body_is_refused_by_its_stated_length_or_as_it_passes_the_limit(monkeypatch):
    async def pieces():
        for _ in range(3):
            yield bytes(1 << 20)

    async with gateway(Stage("thinker")) as apis:
        async with sending(apis, post(QUESTION, missing=exchange.MAX_BODY_BYTES)) as reader:
            assert b" 413 " in await reader.readline()
        monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 2 << 20)
        assert (await apis.http.post("/v1/chat/completions", content=pieces())).status_code == 413


async def test_an_event_is_refused_by_its_stated_length():
    async with gateway(Stage("thinker")) as apis, socket(apis) as client:
        await client.recv()
        client.transport.write(b"\x81\xff" + (MAX_EVENT_BYTES + 1).to_bytes(8) + b"mask")
        with pytest.raises(websockets.ConnectionClosed, match="1009"):
            await client.recv()


@pytest.mark.parametrize("method", ["Describe", "Chat", "Speak", "Transcribe", "Draw"])
async def test_a_grpc_call_without_a_readable_message(method):
    async with gateway(Stage("thinker")) as apis:
        for sent, code in (
            ([], "INVALID_ARGUMENT"),
            ([b"\xff"], "INVALID_ARGUMENT"),
            ([bytes(5 << 20)], "RESOURCE_EXHAUSTED"),
        ):
            call = apis.channel.stream_stream(f"/tutti.v1.GatewayService/{method}")(iter(sent))
            assert await call.code() == grpc.StatusCode[code]
