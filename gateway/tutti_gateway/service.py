"""The gateway's gRPC door."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

import grpc
from google.protobuf.message import Message

from tutti import pieces, rpc
from tutti.v1 import gateway_pb2_grpc
from tutti.v1.gateway_pb2 import (
    ChatRequest,
    ChatStart,
    GatewayServiceDescribeRequest,
    GatewayServiceDescribeResponse,
    GatewayServiceDrawRequest,
    SpeakRequest,
    TranscribeRequest,
)
from tutti.v1.prompt_pb2 import Recording
from tutti_gateway.auth import check_key
from tutti_gateway.call import Call
from tutti_gateway.drawing import draw, in_pieces
from tutti_gateway.gateway import Gateway

SERVICE_NAME = "tutti.v1.GatewayService"


class GatewayService(gateway_pb2_grpc.GatewayServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Describe(
        self, request: GatewayServiceDescribeRequest, context: rpc.Context
    ) -> GatewayServiceDescribeResponse:
        async with self._admitted(context, "describe"):
            return await self._gateway.describe()

    async def Chat(self, requests: AsyncIterator[ChatRequest], context: rpc.Context) -> None:  # type: ignore[override]
        async with self._admitted(context, "chat") as call:
            start = await rpc.read_start(requests, ChatStart)
            await pieces.attach_media(pieces.media_of(start.prompt), rpc.read_each(requests, "media_piece"))
            await _write_all(self._gateway.chat(start, call), context)

    async def Speak(self, request: SpeakRequest, context: rpc.Context) -> None:  # type: ignore[override]
        async with self._admitted(context, "speech") as call:
            await _write_all(self._gateway.speak(request, call), context)

    async def Transcribe(self, requests: AsyncIterator[TranscribeRequest], context: rpc.Context) -> None:  # type: ignore[override]
        async with self._admitted(context, "transcription") as call:
            recording = await rpc.read_start(requests, Recording)
            await pieces.attach_media([recording.media], rpc.read_each(requests, "media_piece"))
            await _write_all(self._gateway.transcribe(recording, call), context)

    async def Draw(self, request: GatewayServiceDrawRequest, context: rpc.Context) -> None:  # type: ignore[override]
        async with self._admitted(context, "images") as call:
            await _write_all(in_pieces(draw(self._gateway, request, call)), context)

    @contextlib.asynccontextmanager
    async def _admitted(self, context: rpc.Context, route: str) -> AsyncIterator[Call]:
        gateway = self._gateway
        call = Call(rpc.metadata_value(context, rpc.REQUEST_ID_KEY), context.time_remaining())
        async with rpc.reporting_errors(context, call.id):
            await context.send_initial_metadata(((rpc.REQUEST_ID_KEY, call.id),))
            with gateway.metrics.request(call, "grpc", route), gateway.admission.admitting():
                check_key(gateway.settings.api_key, rpc.metadata_value(context, "authorization").encode())
                yield call


async def _write_all(events: AsyncGenerator[Message, None], context: rpc.Context) -> None:
    async with contextlib.aclosing(events):
        async for event in events:
            try:
                await context.write(event)
            except grpc.aio.InternalError:
                # The client has left, and gRPC has not cancelled this task yet.
                raise asyncio.CancelledError from None
