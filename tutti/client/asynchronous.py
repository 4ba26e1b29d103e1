"""The client for asyncio. Its methods are those of `Client`."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar, Unpack, overload

import grpc

from tutti.call_status import ServerStatus
from tutti.client import requests
from tutti.client.connection import CONCURRENCY, Connection, naming_prompt
from tutti.client.requests import (
    ChatOptions,
    Content,
    DrawOptions,
    File,
    GenerateOptions,
    Prompts,
    RawPrompts,
    SpeakOptions,
    TranscribeOptions,
    Turn,
)
from tutti.client.results import Picture, Reply, Transcript, choices_of, pictures_of, reply_of, transcript_of
from tutti.errors import OverloadedError
from tutti.v1.gateway_pb2 import (
    ChatRequest,
    ChatResponse,
    GatewayServiceDescribeRequest,
    GatewayServiceDescribeResponse,
    SpeakStreamRequest,
    SpeakStreamResponse,
)
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.prompt_pb2 import Message
from tutti.v1.thinker_pb2 import DetokenizeRequest

T = TypeVar("T")


class AsyncClient(Connection):
    """Make it inside the event loop that will use it."""

    def _open(self, credentials: grpc.ChannelCredentials | None, options: list[tuple[str, int]]) -> None:
        if credentials:
            self._channel = grpc.aio.secure_channel(self.address, credentials, options)
        else:
            self._channel = grpc.aio.insecure_channel(self.address, options)
        self._stub = GatewayServiceStub(self._channel)

    async def describe(self) -> GatewayServiceDescribeResponse:
        with self._errors():
            return await self._stub.Describe(GatewayServiceDescribeRequest(), **self._call_options)

    @overload
    async def chat(self, *content: Content, **options: Unpack[ChatOptions]) -> Reply: ...  # type: ignore[overload-overlap]

    @overload
    async def chat(self, prompts: Prompts, /, **options: Unpack[ChatOptions]) -> list[Reply]: ...

    async def chat(self, *content: Any, **options: Unpack[ChatOptions]) -> Reply | list[Reply]:
        if (prompts := requests.prompts_in(content)) is None:
            return await self._chat(content, options)
        return await _each(lambda prompt: self._chat(prompt, options), prompts)

    async def generate(self, prompts: RawPrompts, **options: Unpack[GenerateOptions]) -> list[Reply]:
        return await _each(self._reply, requests.generate_requests(prompts, options))

    async def tokenize(self, text: str | Sequence[Turn], *, model: str = "") -> list[int]:
        with self._errors():
            request = requests.tokenize_request(text, model)
            return list((await self._stub.Tokenize(request, **self._call_options)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        with self._errors():
            request = DetokenizeRequest(model=model, token_ids=token_ids)
            return (await self._stub.Detokenize(request, **self._call_options)).text

    async def stream(
        self, *content: Content, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[ChatResponse, None]:
        turns = await asyncio.to_thread(requests.conversation, content, options)
        messages = requests.chat_requests(turns, options)
        async with contextlib.aclosing(self._events(self._stub.Chat, messages, is_live=True)) as events:
            async for event in events:
                yield event

    async def speak(self, text: str, **options: Unpack[SpeakOptions]) -> Reply:
        request = requests.speak_request(text, options)
        return reply_of([event async for event in self._events(self._stub.Speak, request)])

    async def speak_stream(
        self, pieces: AsyncIterable[str], **options: Unpack[SpeakOptions]
    ) -> AsyncGenerator[SpeakStreamResponse, None]:
        start, failures = requests.speak_stream_start(options), []

        async def messages() -> AsyncIterator[SpeakStreamRequest]:
            yield start
            try:
                async for piece in pieces:
                    yield SpeakStreamRequest(text=piece)
            except Exception as error:  # gRPC would hide it.
                failures.append(error)

        call = self._stub.SpeakStream(messages(), **self._call_options)
        try:
            with self._errors():
                async for event in _responses(call):
                    if not failures:
                        yield event
        finally:
            call.cancel()
            if failures:
                raise failures[0]

    async def transcribe(self, file: File, **options: Unpack[TranscribeOptions]) -> Transcript:
        messages = await asyncio.to_thread(requests.transcribe_requests, file, options)
        return transcript_of([event async for event in self._events(self._stub.Transcribe, messages)])

    async def draw(self, prompt: str, **options: Unpack[DrawOptions]) -> list[Picture]:
        request = requests.draw_request(prompt, options)
        return pictures_of([event async for event in self._events(self._stub.Draw, request)])

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _chat(self, content: Sequence[Content | Turn], options: ChatOptions) -> Reply:
        turns = await asyncio.to_thread(requests.conversation, content, options)
        return await self._reply(requests.chat_requests(turns, options), turns)

    async def _reply(self, sent: list[ChatRequest], turns: Sequence[Message] = ()) -> Reply:
        return choices_of([event async for event in self._events(self._stub.Chat, sent)], turns)

    async def _events(
        self, method: Callable[..., Any], sent: object, is_live: bool = False
    ) -> AsyncGenerator[Any, None]:
        """`sent` is one message, or a list of them."""
        options = self._call_options if is_live else self._whole_options
        for retries in itertools.count():
            call = method(iter(sent) if isinstance(sent, list) else sent, **options)
            try:
                with self._errors():
                    async for event in _responses(call):
                        yield event
                return
            except OverloadedError as error:
                await asyncio.sleep(self._pause_after(error, retries))
            finally:
                call.cancel()


async def _responses(call: Any) -> AsyncIterator[Any]:
    """A refusal may come while the request is still being sent, and must keep its cause."""
    status = ServerStatus(call)
    try:
        async for response in call:
            yield response
    except grpc.aio.AioRpcError:
        if (failure := await status.get()).code() != grpc.StatusCode.OK:
            raise failure from None
        raise


async def _each(answer: Callable[[T], Awaitable[Reply]], prompts: Sequence[T]) -> list[Reply]:
    """A failure cancels the other prompts."""
    slots = asyncio.Semaphore(CONCURRENCY)

    async def numbered(number: int) -> Reply:
        async with slots:
            with naming_prompt(number):
                return await answer(prompts[number])

    tasks = [asyncio.create_task(numbered(number)) for number in range(len(prompts))]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
