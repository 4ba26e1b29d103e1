"""Runs a stage in this process, and calls it over gRPC as the gateway does."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

import grpc
import torch

from tutti import plugins
from tutti.errors import from_rpc_error
from tutti.settings import DEFAULT_HOST, StageSettings
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti.v1.diffusion_pb2_grpc import DiffusionServiceStub
from tutti.v1.stage_pb2 import StageInfo
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub
from tutti_runtime.stage.frames import from_wire

_METHODS: dict[str, Any] = {
    "thinker": lambda channel: ThinkerServiceStub(channel).Think,
    "talker": lambda channel: TalkerServiceStub(channel).Talk,
    "code2wav": lambda channel: Code2WavServiceStub(channel).Vocode,
    "diffusion": lambda channel: DiffusionServiceStub(channel).Draw,
}


@dataclass(frozen=True)
class StageClient:
    info: StageInfo
    method: Any

    async def __call__(self, requests: Iterable[Any], field: str) -> list[Any]:
        """The value of `field` in each response that sets it."""
        try:
            call = self.method(iter(requests))
            return [getattr(response, field) async for response in call if response.HasField(field)]
        except grpc.aio.AioRpcError as error:
            raise RuntimeError(from_rpc_error(error).message) from error


@contextlib.asynccontextmanager
async def serving(role: str, settings: StageSettings) -> AsyncIterator[StageClient]:
    # All stages get the same flags, and each would warn about those that it does not use.
    logging.getLogger("tutti_runtime.stage.host").setLevel(logging.ERROR)
    stage = plugins.load("stages", role, "stage")(settings)
    await asyncio.to_thread(stage.prepare)
    server = grpc.aio.server()
    stage.attach(server)
    address = f"{DEFAULT_HOST}:{server.add_insecure_port(f'{DEFAULT_HOST}:0')}"
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            yield StageClient(stage.info, _METHODS[role](channel))
    finally:
        await server.stop(None)


def join_tensor(frames: Iterable[Frame], name: str) -> torch.Tensor:
    return torch.cat([from_wire(frame.tensors[name]) for frame in frames])
