"""Stages that follow a script, on real sockets, for what the real ones cannot be made to do."""

import asyncio
import contextlib
import dataclasses
import json
import socket

import grpc
import httpx
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from tutti import rpc, tensors
from tutti.errors import UnavailableError
from tutti.settings import GatewaySettings
from tutti.shutdown import DRAINING
from tutti.v1 import code2wav_pb2_grpc, diffusion_pb2_grpc, stage_pb2_grpc, talker_pb2_grpc, thinker_pb2_grpc
from tutti.v1.code2wav_pb2 import Samples, VocodeAccepted, VocodeResponse
from tutti.v1.diffusion_pb2 import DrawResponse, Progress
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.stage_pb2 import (
    FINISH_REASON_STOP,
    MODALITY_TEXT,
    DescribeResponse,
    PrioritizeResponse,
    StageDone,
    StageInfo,
    StageLoad,
)
from tutti.v1.talker_pb2 import TalkAccepted, TalkResponse
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import Accepted, DetokenizeResponse, TextDelta, ThinkResponse, TokenizeResponse
from tutti_gateway.gateway import Gateway
from tutti_gateway.server import serve

HOST = "127.0.0.1"
DONE = StageDone(finish_reason=FINISH_REASON_STOP, tokens=2)
ACCEPTED = {
    "thinker": ThinkResponse(accepted=Accepted(prompt_tokens=3)),
    "talker": TalkResponse(accepted=TalkAccepted()),
    "code2wav": VocodeResponse(accepted=VocodeAccepted(sample_rate=16_000)),
}
QUESTION = {"messages": [{"role": "user", "content": "Hi"}]}
SPOKEN = {**QUESTION, "modalities": ["text", "audio"], "audio": {"format": "pcm16"}}


def unused_port(host=HOST):
    """Left in TIME_WAIT: a server can ask for it, but for a minute no process is offered it."""
    with rpc.listen(host, 0) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()  # The end that closes first is the one that waits.
        return listener.getsockname()[1]


async def until(condition):
    """The limit only stops a hang."""
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def read_metrics(text):
    """Each sample's value, by its name and its labels' values in the order of their names."""
    families = text_string_to_metric_families(text)
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


async def for_ever(*_):
    await asyncio.Event().wait()


async def think(requests, write):
    await write(ACCEPTED["thinker"])
    for text in ("Hello", " there."):
        await write(ThinkResponse(delta=TextDelta(text=text)))
        await write(ThinkResponse(frame=Frame(text=text)))
    await write(ThinkResponse(done=DONE))


async def talk(requests, write):
    await write(ACCEPTED["talker"])
    async for request in requests:
        await write(TalkResponse(frame=request.frame))
    await write(TalkResponse(done=DONE))


async def vocode(requests, write):
    await write(ACCEPTED["code2wav"])
    async for _ in requests:
        await write(VocodeResponse(audio=Samples(samples=tensors.encode(np.full(1000, 0.25, np.float32)))))
    await write(VocodeResponse(done=DONE))


async def draw(requests, write):
    for step in range(3):
        await write(DrawResponse(progress=Progress(step=step, steps=2)))
    pixels = tensors.encode(np.full((48, 64, 3), 200, np.uint8))
    await write(DrawResponse(frame=Frame(tensors={"pixels": pixels})))
    await write(DrawResponse(done=DONE))


class Stage:
    """`script(requests, write)` runs for each call, once its start message has been read.

    In the state "refusing" it has begun to drain, but Describe does not say so yet.
    """

    def __init__(self, role, script=None, host=HOST, port=None, tls=None, **info):
        self.role, self._tls = role, tls
        self.script = (
            script or {"thinker": think, "talker": talk, "code2wav": vocode, "diffusion": draw}[role]
        )
        info = {"inputs": [MODALITY_TEXT], "constrains_output": role == "thinker", **info}
        self.info = StageInfo(**{"role": role, "model": f"toy-{role}", **info})
        self.port = port or unused_port(host)
        self.address = f"{host}:{self.port}"
        self.load = StageLoad()
        self.state = "serving"
        self.starts, self.metadata, self.deadlines = [], [], []
        self.reports = []
        self.open_calls = 0

    async def start(self):
        self._server = grpc.aio.server()
        if self._tls:
            self._server.add_secure_port(self.address, self._tls)
        else:
            self._server.add_insecure_port(self.address)
        stage_pb2_grpc.add_StageServiceServicer_to_server(self, self._server)
        stage_pb2_grpc.add_PriorityServiceServicer_to_server(self, self._server)
        thinker_pb2_grpc.add_ThinkerServiceServicer_to_server(self, self._server)
        talker_pb2_grpc.add_TalkerServiceServicer_to_server(self, self._server)
        code2wav_pb2_grpc.add_Code2WavServiceServicer_to_server(self, self._server)
        diffusion_pb2_grpc.add_DiffusionServiceServicer_to_server(self, self._server)
        await self._server.start()

    async def stop(self):
        await self._server.stop(0)

    async def Describe(self, request, context):
        async with rpc.reporting_errors(context):
            if self.state == "loading":
                raise UnavailableError(f"The {self.role} is still loading its model.")
            if self.state == "frozen":
                await for_ever()
            return DescribeResponse(info=self.info, load=self.load, draining=self.state == "draining")

    async def Prioritize(self, request, context):
        self.reports.append(request)
        return PrioritizeResponse(speech=self.load.speech)

    async def _call(self, requests, context):
        async with rpc.reporting_errors(context):
            requests = aiter(requests)
            if self.state in ("draining", "refusing"):
                raise UnavailableError("Shutting down.", code=DRAINING)
            if not (first := await anext(requests, None)):
                return
            self.starts.append(first.start)
            self.metadata.append(dict(context.invocation_metadata()))
            self.deadlines.append(context.time_remaining())
            self.open_calls += 1
            try:
                await self.script(requests, context.write)
            finally:
                self.open_calls -= 1

    async def Tokenize(self, request, context):
        """Each byte of the text is a token."""
        text = request.prompt.text + "".join(part.text for x in request.prompt.messages for part in x.parts)
        names = list(text) if request.return_token_strs else ()
        return TokenizeResponse(token_ids=list(text.encode()), token_strs=names, max_model_len=99)

    async def Detokenize(self, request, context):
        return DetokenizeResponse(text=bytes(token % 128 for token in request.token_ids).decode())

    Think = Hear = Talk = Vocode = Draw = _call


def chain(thinker=None, talker=None, code2wav=None):
    return Stage("thinker", thinker), Stage("talker", talker), Stage("code2wav", code2wav)


@dataclasses.dataclass
class RunningGateway:
    http: httpx.AsyncClient
    grpc: GatewayServiceStub
    channel: grpc.aio.Channel
    gateway: Gateway
    serving: asyncio.Task

    async def chat(self, body, **options):
        return await self.http.post("/v1/chat/completions", json=body, **options)

    def stream(self, body):
        return self.http.stream("POST", "/v1/chat/completions", json={**body, "stream": True})

    def openai(self):
        return openai.AsyncOpenAI(
            base_url=f"{self.gateway.settings.url}/v1", api_key="none", http_client=self.http
        )

    async def metrics(self):
        return read_metrics((await self.http.get("/metrics")).text)

    async def health_is(self, status):
        async with asyncio.timeout(60):
            while (response := await self.http.get("/health")).status_code != status:
                await asyncio.sleep(0.05)
        return response.json()


async def events(response):
    async for line in response.aiter_lines():
        if data := line.removeprefix("data: "):
            yield data if data == "[DONE]" else json.loads(data)


@contextlib.asynccontextmanager
async def gateway(*stages, resolve=None, **options):
    """Runs the stages, and a gateway in front of them, in this event loop."""
    roles = {stage.role: tuple(s.address for s in stages if s.role == stage.role) for stage in stages}
    ports = {"port": unused_port(), "grpc_port": unused_port()}
    for stage in stages:
        await stage.start()
    settings = GatewaySettings(**ports, **roles | options)
    served = Gateway(settings, resolve)
    serving = asyncio.create_task(serve(served))
    await asyncio.sleep(0)  # Its first step opens the ports.
    try:
        async with (
            httpx.AsyncClient(base_url=settings.url, timeout=60, trust_env=False, verify=False) as http,
            grpc.aio.insecure_channel(f"{HOST}:{settings.grpc_port}") as channel,
        ):
            await http.get("/health")
            yield RunningGateway(http, GatewayServiceStub(channel), channel, served, serving)
    finally:
        served.shutdown.hurry()
        await serving
        for stage in stages:
            await stage.stop()
