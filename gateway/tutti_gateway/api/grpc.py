"""The gateway's gRPC API.

On the wire every method is a bidirectional stream, and each is served as one here. So gRPC parses nothing
before the API key is checked, and a client that stalls or sends invalid bytes gets our own error message.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from tutti import pieces, rpc
from tutti.errors import InvalidRequestError, StalledError
from tutti.priority import BACKGROUND, PRIORITY_KEY
from tutti.v1.gateway_pb2 import (
    ChatRequest,
    ChatResponse,
    ChatStart,
    GatewayServiceDescribeRequest,
    GatewayServiceDrawRequest,
    GatewayServiceDrawResponse,
    SpeakRequest,
    SpeakStreamRequest,
    SpeakStreamResponse,
    TranscribeRequest,
)
from tutti.v1.prompt_pb2 import Media, Recording
from tutti.v1.thinker_pb2 import DetokenizeRequest, TokenizeRequest
from tutti_gateway.gateway import Gateway, Operation
from tutti_gateway.pipeline.call import MAX_SECONDS, Call
from tutti_gateway.pipeline.streamed_text import first_words, limited
from tutti_gateway.security.auth import check_key

M = TypeVar("M", bound=Message)

SERVICE_NAME = "tutti.v1.GatewayService"


class GatewayService:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def attach(self, server: grpc.aio.Server) -> None:
        replies = (self.Chat, self.Speak, self.SpeakStream, self.Transcribe, self.Draw)
        methods = (self.Describe, *replies, self.Tokenize, self.Detokenize)
        handlers: dict[str, Any] = {x.__name__: grpc.stream_stream_rpc_method_handler(x) for x in methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    async def Describe(self, _: object, context: rpc.Context) -> None:
        async with self._open(context, "describe") as stream:
            await stream.read_one(GatewayServiceDescribeRequest)
            await stream.write(await self._gateway.describe())

    async def Chat(self, _: object, context: rpc.Context) -> None:
        async with self._open(context, "chat") as stream:
            requests = stream.read(ChatRequest)
            start = await rpc.read_start(requests, ChatStart)
            await stream.read_media(pieces.media_of(start.prompt), requests)
            with stream.reporting_loads(ChatResponse, start.include_progress):
                await stream.answer(self._gateway.chat(start, stream.call))

    async def Speak(self, _: object, context: rpc.Context) -> None:
        async with self._open(context, "speech") as stream:
            request = await stream.read_one(SpeakRequest)
            await stream.answer(self._gateway.speak(request, stream.call))

    async def SpeakStream(self, _: object, context: rpc.Context) -> None:
        async with self._open(context, "speech") as stream:
            requests = stream.read(SpeakStreamRequest)
            request = await rpc.read_start(requests, SpeakRequest)
            more = limited(request.text, rpc.read_each(requests, "text"))
            request.text = await first_words(request.text, more)
            async with self._gateway.speak(request, stream.call, more) as events:
                async for event in events:
                    await stream.write(SpeakStreamResponse(**{f.name: x for f, x in event.ListFields()}))

    async def Transcribe(self, _: object, context: rpc.Context) -> None:
        async with self._open(context, "transcription") as stream:
            requests = stream.read(TranscribeRequest)
            recording = await rpc.read_start(requests, Recording)
            await stream.read_media([recording.media], requests)
            await stream.answer(self._gateway.transcribe(recording, stream.call))

    async def Draw(self, _: object, context: rpc.Context) -> None:
        async with self._open(context, "images") as stream:
            request = await stream.read_one(GatewayServiceDrawRequest)
            with stream.reporting_loads(GatewayServiceDrawResponse, request.include_progress):
                async with self._gateway.draw(request, stream.call) as events:
                    async for event in events:
                        for piece in in_pieces(event):
                            await stream.write(piece)

    async def Tokenize(self, _: object, context: rpc.Context) -> None:
        async with self._open(context, "tokenize") as stream:
            request = await stream.read_one(TokenizeRequest)
            await stream.write(await self._gateway.tokenize(request, stream.call))

    async def Detokenize(self, _: object, context: rpc.Context) -> None:
        async with self._open(context, "detokenize") as stream:
            request = await stream.read_one(DetokenizeRequest)
            await stream.write(await self._gateway.detokenize(request, stream.call))

    @contextlib.asynccontextmanager
    async def _open(self, context: rpc.Context, route: str) -> AsyncIterator["_Stream"]:
        gateway = self._gateway
        headers = rpc.headers_of(context)
        call = Call(headers.get(rpc.REQUEST_ID_KEY, ""), context.time_remaining(), headers)
        call.is_streamed = rpc.metadata_value(context, PRIORITY_KEY) != BACKGROUND
        async with rpc.reporting_errors(context, call.id):
            await context.send_initial_metadata(((rpc.REQUEST_ID_KEY, call.id),))
            with gateway.open_request(call, "grpc", route):
                check_key(gateway.settings.api_key, rpc.metadata_value(context, "authorization").encode())
                with gateway.admission.receiving() as count:
                    yield _Stream(context, call, count, gateway.settings.client_timeout_seconds)


def in_pieces(event: GatewayServiceDrawResponse) -> Iterator[GatewayServiceDrawResponse]:
    """Splits a large picture, so that no message exceeds gRPC's default limit."""
    data = event.picture.data
    if len(data) <= pieces.PIECE_BYTES:
        yield event
        return
    for start in range(0, len(data), pieces.PIECE_BYTES):
        event.picture.data = data[start : start + pieces.PIECE_BYTES]
        event.picture.continues = start + pieces.PIECE_BYTES < len(data)
        yield GatewayServiceDrawResponse(picture=event.picture)


class _Stream:
    def __init__(self, context: rpc.Context, call: Call, count: Callable[[int], None], timeout: int) -> None:
        self.call = call
        self._context, self._count, self._timeout = context, count, timeout

    async def read(self, kind: type[M]) -> AsyncIterator[M]:
        while (message := await self._next(kind)) is not None:
            yield message

    async def read_one(self, kind: type[M]) -> M:
        if (message := await self._next(kind)) is None:
            raise InvalidRequestError(f"The call has no message. Send one {kind.DESCRIPTOR.name}.")
        return message

    async def read_media(self, items: list[Media], requests: AsyncIterator[Any]) -> None:
        await pieces.attach_media(items, rpc.read_each(requests, "media_piece"), self.call.uploads.add)

    async def _next(self, kind: type[M]) -> M | None:
        try:
            # A slow upload must also end within the longest deadline.
            async with asyncio.timeout(min(self._timeout, MAX_SECONDS - self.call.elapsed())):
                data = await self._context.read()
            if not isinstance(data, bytes):
                return None
            self._count(len(data))
            return kind.FromString(data)
        except TimeoutError:
            raise StalledError("sent nothing more of its request", self._timeout) from None
        except DecodeError:
            raise InvalidRequestError(
                f"A message is not a valid {kind.DESCRIPTOR.full_name}. Make the stubs from Tutti's protos."
            ) from None

    def reporting_loads(
        self, kind: Callable[..., Message], is_asked: bool
    ) -> contextlib.AbstractContextManager[None]:
        return self.call.reporting_loads((lambda x: self.write(kind(loading=x))) if is_asked else None)

    async def answer(self, operation: Operation[M]) -> None:
        async with operation as events:
            async for event in events:
                await self.write(event)

    async def write(self, event: Message) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._context.write(event.SerializeToString())
        except TimeoutError:
            raise StalledError("read nothing of its reply", self._timeout) from None
        except grpc.aio.InternalError:
            # The client has left, and gRPC has not cancelled this task yet.
            raise asyncio.CancelledError from None
