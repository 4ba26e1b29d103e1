"""Clients that stall, on every API."""

import asyncio
import contextlib
import json
import socket
import ssl

import grpc
import pytest
import websockets

from tests.gateway.scripted import ACCEPTED, DONE, HOST, QUESTION, Stage, gateway, think, until
from tests.gateway.security.test_tls import certified, serving
from tests.gateway.test_admission import START
from tutti.v1.gateway_pb2 import ChatRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse

TIMEOUT = 0.5
WORD = "x" * 16_000


class VerboseThinker(Stage):
    def __init__(self, words=1 << 30):
        super().__init__("thinker", self._talk)
        self.written, self._words = 0, words

    async def _talk(self, requests, write):
        await write(ACCEPTED["thinker"])
        for _ in range(self._words):
            await write(ThinkResponse(delta=TextDelta(text=WORD)))
            self.written += len(WORD)
        await write(ThinkResponse(done=DONE))

    async def is_cancelled(self, apis):
        await until(lambda: self.written and not self.open_calls)
        await until(lambda: not apis.gateway.shutdown.open_calls)
        # gRPC's windows hold most of this.
        return self.written < 64 << 20 and not apis.gateway.admission.replies.running


def narrow_socket(apis):
    """Loopback would otherwise buffer megabytes for a client that does not read."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    sock.connect((HOST, apis.gateway.settings.port))
    return sock


@contextlib.asynccontextmanager
async def sending(apis, data, **tls):
    reader, writer = await asyncio.open_connection(sock=narrow_socket(apis), **tls)
    writer.write(data)
    try:
        async with asyncio.timeout(30):
            yield reader
    finally:
        writer.transport.abort()


def post(body, missing=0):
    data = json.dumps(body)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(data) + missing}"
    return f"{head}\r\n\r\n{data}".encode()


async def test_a_rest_client_that_stops_reading_is_dropped():
    async with (
        gateway(thinker := VerboseThinker(), client_timeout_seconds=TIMEOUT) as apis,
        sending(apis, post({**QUESTION, "stream": True})),
    ):
        assert await thinker.is_cancelled(apis)


async def test_a_tls_client_that_leaves_a_whole_answer_unread_is_dropped(tmp_path):
    files = certified(tmp_path)
    tls = {"ssl": ssl.create_default_context(cafile=files.authority), "server_hostname": HOST}
    async with (
        serving(files, thinker := VerboseThinker(500), client_timeout_seconds=TIMEOUT) as apis,
        sending(apis, post(QUESTION), **tls) as reader,
    ):
        assert await thinker.is_cancelled(apis)
        with contextlib.suppress(ConnectionError):
            assert len(await reader.read()) < thinker.written


async def test_a_slow_reader_and_a_slow_stage_are_not_stalls():
    async def slow(requests, write):
        await asyncio.sleep(1.5)
        await think(requests, write)

    async def read_slowly(apis):
        async with sending(apis, post({**QUESTION, "stream": True})) as reader:
            while not (line := await reader.readline()).startswith(b"data: [DONE]"):
                assert line
                await asyncio.sleep(len(line) / 1e6)

    async with (
        gateway(VerboseThinker(150), client_timeout_seconds=1) as fast,
        gateway(Stage("thinker", slow), client_timeout_seconds=1) as late,
    ):
        _, answer = await asyncio.gather(read_slowly(fast), late.chat(QUESTION))
    assert answer.status_code == 200


async def test_a_grpc_client_that_stops_reading_is_told_why():
    async with gateway(thinker := VerboseThinker(), client_timeout_seconds=TIMEOUT) as apis:
        address = f"{HOST}:{apis.gateway.settings.grpc_port}"
        async with grpc.aio.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]) as channel:
            call = GatewayServiceStub(channel).Chat(iter([ChatRequest(start=START)]))
            assert await thinker.is_cancelled(apis)
            with pytest.raises(grpc.aio.AioRpcError, match="read nothing"):
                async for _ in call:
                    pass


async def test_a_realtime_client_that_stops_reading_is_dropped():
    async with gateway(thinker := VerboseThinker(), client_timeout_seconds=TIMEOUT) as apis:
        client = await websockets.connect(f"ws://{HOST}/v1/realtime", sock=narrow_socket(apis))
        item = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        await client.send(json.dumps({"type": "response.create", "response": {"input": [item]}}))
        assert await thinker.is_cancelled(apis)
        client.transport.abort()


async def test_clients_that_stop_sending():
    async def answer_to(data):
        async with sending(apis, data) as reader:
            with contextlib.suppress(ConnectionError):
                return await reader.read()
            return b""

    async def over_grpc(*messages):
        call = apis.grpc.Chat()
        for message in messages:
            await call.write(message)
        return await call.code(), "sent nothing" in await call.details()

    media = {"prompt": {"messages": [{"parts": [{"media": {"size": 9}}]}]}}
    health = b"GET /health HTTP/1.1\r\n"
    async with gateway(Stage("thinker"), client_timeout_seconds=TIMEOUT) as apis:
        silent, headless, second, bodiless, endless, *calls = await asyncio.gather(
            *map(answer_to, (b"", health, health + b"\r\n" + health, post(QUESTION, missing=1))),
            answer_to(health + b"Cookie: " + b"x" * 70_000),
            over_grpc(),
            over_grpc(ChatRequest(start=media)),
        )
        assert not apis.gateway.shutdown.open_calls
    assert (silent, headless, second.count(b"HTTP/1.1")) == (b"", b"", 1)
    assert bodiless.startswith(b"HTTP/1.1 408") and b"--client-timeout-seconds" in bodiless
    assert b"pass 64 KiB" in endless
    assert calls == [(grpc.StatusCode.DEADLINE_EXCEEDED, True)] * 2
