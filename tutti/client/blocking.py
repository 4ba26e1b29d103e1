"""The synchronous client. Threads may share one."""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar, Unpack, overload

import grpc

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
    ChatResponse,
    GatewayServiceDescribeRequest,
    GatewayServiceDescribeResponse,
    SpeakStreamRequest,
    SpeakStreamResponse,
)
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.thinker_pb2 import DetokenizeRequest

T = TypeVar("T")


class Client(Connection):
    """Each method raises a `tutti.errors.TuttiError` that names the cause."""

    def _open(self, credentials: grpc.ChannelCredentials | None, options: list[tuple[str, int]]) -> None:
        if credentials:
            self._channel = grpc.secure_channel(self.address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(self.address, options)
        self._stub = GatewayServiceStub(self._channel)

    def describe(self) -> GatewayServiceDescribeResponse:
        """The models, and each stage's state, voices and limits."""
        with self._errors():
            return self._stub.Describe(GatewayServiceDescribeRequest(), **self._call_options)

    @overload
    def chat(self, *content: Content, **options: Unpack[ChatOptions]) -> Reply: ...  # type: ignore[overload-overlap]

    @overload
    def chat(self, prompts: Prompts, /, **options: Unpack[ChatOptions]) -> list[Reply]: ...

    def chat(self, *content: Any, **options: Unpack[ChatOptions]) -> Reply | list[Reply]:
        """Answers one turn. A list of prompts is answered concurrently, and gives a list in its order."""
        if (prompts := requests.prompts_in(content)) is None:
            return self._chat(content, options)
        return _each(lambda prompt: self._chat(prompt, options), prompts)

    def generate(self, prompts: RawPrompts, **options: Unpack[GenerateOptions]) -> list[Reply]:
        """Continues each text or list of token ids, with no chat template."""
        messages = requests.generate_requests(prompts, options)
        return _each(lambda sent: choices_of(self._events(self._stub.Chat, sent)), messages)

    def tokenize(self, text: str | Sequence[Turn], *, model: str = "") -> list[int]:
        with self._errors():
            request = requests.tokenize_request(text, model)
            return list(self._stub.Tokenize(request, **self._call_options).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        with self._errors():
            request = DetokenizeRequest(model=model, token_ids=token_ids)
            return self._stub.Detokenize(request, **self._call_options).text

    def stream(
        self, *content: Content, **options: Unpack[ChatOptions]
    ) -> Generator[ChatResponse, None, None]:
        """Streams the reply: `delta.text`, `audio`, and `done` last. Closing it cancels the reply."""
        messages = requests.chat_requests(requests.conversation(content, options), options)
        yield from self._events(self._stub.Chat, messages, is_live=True)

    def speak(self, text: str, **options: Unpack[SpeakOptions]) -> Reply:
        return reply_of(list(self._events(self._stub.Speak, requests.speak_request(text, options))))

    def speak_stream(
        self, pieces: Iterable[str], **options: Unpack[SpeakOptions]
    ) -> Generator[SpeakStreamResponse, None, None]:
        """Speaks while `pieces` is read on another thread. It can be read only once, so there is no retry."""
        start, failures = requests.speak_stream_start(options), []

        def messages() -> Iterator[SpeakStreamRequest]:
            yield start
            try:
                yield from (SpeakStreamRequest(text=piece) for piece in pieces)
            except Exception as error:  # gRPC would hide it.
                failures.append(error)

        call = self._stub.SpeakStream(messages(), **self._call_options)
        try:
            with self._errors():
                yield from (event for event in call if not failures)
        finally:
            call.cancel()
            if failures:
                raise failures[0]

    def transcribe(self, file: File, **options: Unpack[TranscribeOptions]) -> Transcript:
        messages = requests.transcribe_requests(file, options)
        return transcript_of(list(self._events(self._stub.Transcribe, messages)))

    def draw(self, prompt: str, **options: Unpack[DrawOptions]) -> list[Picture]:
        return pictures_of(self._events(self._stub.Draw, requests.draw_request(prompt, options)))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chat(self, content: Sequence[Content | Turn], options: ChatOptions) -> Reply:
        turns = requests.conversation(content, options)
        return choices_of(self._events(self._stub.Chat, requests.chat_requests(turns, options)), turns)

    def _events(self, method: Callable[..., Any], sent: object, is_live: bool = False) -> Iterator[Any]:
        """`sent` is one message, or a list of them."""
        options = self._call_options if is_live else self._whole_options
        for retries in itertools.count():
            call = method(iter(sent) if isinstance(sent, list) else sent, **options)
            try:
                with self._errors():
                    yield from call
                return
            except OverloadedError as error:
                time.sleep(self._pause_after(error, retries))
            finally:
                call.cancel()


def _each(answer: Callable[[T], Reply], prompts: Sequence[T]) -> list[Reply]:
    """After a failure, the prompts that have not begun are dropped."""

    def numbered(number: int) -> Reply:
        with naming_prompt(number):
            return answer(prompts[number])

    pool = ThreadPoolExecutor(CONCURRENCY)
    try:
        return list(pool.map(numbered, range(len(prompts))))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
