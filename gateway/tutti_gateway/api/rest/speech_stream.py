"""vLLM-Omni's WebSocket /v1/audio/speech/stream: text goes in as it is written, and speech comes out.

An utterance is the text up to an `input.done`. It is spoken whole, or in sentences that are each a request.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator

from starlette.websockets import WebSocket, WebSocketDisconnect

from tutti import logs, sampling
from tutti.errors import StalledError, TuttiError, UnavailableError
from tutti.shutdown import DRAINING
from tutti.sound import SAMPLE_RATE, whole_file
from tutti.v1.gateway_pb2 import SpeakResponse
from tutti_gateway.api.encoding import Json, to_json, warnings_json
from tutti_gateway.api.rest.speech import speak_request, without_notices
from tutti_gateway.api.rest.timed_speech import TimedSpeech
from tutti_gateway.api.schemas.base import validated
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.parsing import parse_body
from tutti_gateway.api.schemas.speech_stream import MESSAGE, InputText, Message, StreamConfig
from tutti_gateway.api.websockets import SERVICE_RESTART, accept, receive_message
from tutti_gateway.gateway import Gateway
from tutti_gateway.media.audio_encoder import format_name
from tutti_gateway.pipeline.byte_queue import ByteQueue
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.streamed_text import first_words, limited, sentences

PATH = "/v1/audio/speech/stream"
# While more than this waits to be spoken, the client's messages are not read.
_UNREAD_BYTES = 4 << 20
# Many WebSocket clients refuse a message of more than 1 MiB.
_FRAME_BYTES = 256 << 10
_NORMAL, _REFUSED = 1000, 1008


async def serve_speech_stream(gateway: Gateway, socket: WebSocket, call: Call) -> None:
    await accept(socket, call)
    stream = _SpeechStream(gateway, socket, call.id)
    async with asyncio.TaskGroup() as group:
        # It reads ahead, so that a client that leaves frees the stages at once.
        reader = group.create_task(stream.read())
        call.error = await stream.serve()
        reader.cancel()
    is_draining = gateway.shutdown.begun.is_set()
    await socket.close(SERVICE_RESTART if is_draining else _REFUSED if call.error else _NORMAL)


class _Utterance:
    """Its pieces of text. Unlike a generator, it can be read on after a reader was cancelled."""

    def __init__(self, stream: "_SpeechStream", first: Message) -> None:
        self._stream, self._first = stream, [first]
        self._is_over = False

    def __aiter__(self) -> "_Utterance":
        return self

    async def __anext__(self) -> str:
        while not self._is_over:
            message = self._first.pop() if self._first else await self._stream.next_message()
            if isinstance(message, InputText):
                return message.text
            if isinstance(message, StreamConfig):
                problem = "cannot be session.config in the middle of a text. Send input.done first."
                await self._stream.send_error(invalid("type", problem))
            else:
                self._is_over = True
        raise StopAsyncIteration


class _SpeechStream:
    def __init__(self, gateway: Gateway, socket: WebSocket, request_id: str) -> None:
        self._gateway, self._socket, self._request_id = gateway, socket, request_id
        self._inbox: ByteQueue[bytes] = ByteQueue(_UNREAD_BYTES)
        self._config: StreamConfig | None = None
        self._numbers = itertools.count(1)
        self._is_closing = False
        self._failure: TuttiError | None = None

    async def read(self) -> None:
        while True:
            await self._inbox.put(data := await receive_message(self._socket), len(data))

    async def serve(self) -> TuttiError | None:
        """Returns when the connection should close, with the cause if that is an error."""
        utterances = itertools.count()
        while not self._is_closing and (message := await self._next_unless_draining()):
            if isinstance(message, StreamConfig):
                self._config = message
            elif self._config and message.type != "session.close":
                await self._speak_utterance(self._config, _Utterance(self, message), next(utterances))
        return self._failure

    async def next_message(self) -> Message | None:
        """Reports and skips bad messages. Before the first good config, one ends the connection."""
        seconds = self._gateway.settings.client_timeout_seconds
        while not self._is_closing:
            try:
                async with asyncio.timeout(seconds):
                    data = await anext(self._inbox)
                return self._parse(data)
            except TimeoutError:
                await self._fail(StalledError("sent no message", seconds))
            except TuttiError as error:
                await (self.send_error if self._config else self._fail)(error)
        return None

    async def send_error(self, error: TuttiError) -> None:
        await self._send("error", {"message": error.message, "code": error.code, "param": error.param})

    def _parse(self, data: bytes) -> Message:
        message = validated(MESSAGE.validate_python, parse_body(data))
        if isinstance(message, StreamConfig):
            self._gateway.models.find(message.model, "speech")
            name = format_name(message.response_format, "response_format")
            if message.word_timestamps and not (message.stream_audio and name == "pcm"):
                raise invalid("word_timestamps", 'needs `stream_audio: true` and `response_format: "pcm"`.')
            if message.speed is not None:
                sampling.check_speed(message.speed)
        elif not self._config:
            raise invalid("type", f"is {message.type}, but the first message must be session.config.")
        self._is_closing = message.type == "session.close"
        return message

    async def _next_unless_draining(self) -> Message | None:
        reading = asyncio.create_task(self.next_message())
        draining = asyncio.create_task(self._gateway.shutdown.begun.wait())
        try:
            await asyncio.wait([reading, draining], return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            draining.cancel()
        if not self._gateway.shutdown.begun.is_set():
            return reading.result()
        await self.send_error(UnavailableError("The gateway is shutting down. Connect again.", code=DRAINING))
        return None

    async def _speak_utterance(self, config: StreamConfig, utterance: _Utterance, index: int) -> None:
        # A whole file cannot be sent before its text ends, so without `stream_audio` the text is cut.
        granularity = config.split_granularity or ("none" if config.stream_audio else "sentence")
        pieces, count = limited("", utterance), 0
        try:
            if granularity != "none":
                async for sentence in sentences("", pieces, by_clause=granularity == "clause"):
                    await self._speak(config, {"utterance_index": index, "sentence_index": count}, sentence)
                    count += 1
            elif (first := await first_words("", pieces)).strip():
                await self._speak(config, {"utterance_index": index, "sentence_index": 0}, first, pieces)
                count = 1
        except TuttiError as error:
            await self.send_error(error)
        async for _ in utterance:
            pass  # What an error has left unspoken.
        await self._send("session.done", {"utterance_index": index, "total_sentences": count})

    async def _speak(
        self, config: StreamConfig, place: Json, text: str, more: AsyncIterator[str] | None = None
    ) -> None:
        """One sentence, from `audio.start` to `audio.done`. With `more`, `text` is only its beginning."""
        name, notices = format_name(config.response_format, "response_format"), config.ignored_hints()
        request = speak_request(config, text, name if config.stream_audio else "pcm")
        request.speech.voice, request.include_words = config.voice or config.speaker, config.word_timestamps
        timed = TimedSpeech(text) if config.word_timestamps else None
        more = timed.noting_text(more) if timed and more else more
        start = {"sentence_text": text, "format": config.response_format, "sample_rate": SAMPLE_RATE}
        await self._send("audio.start", place | start | ({"word_timestamps": True} if timed else {}))
        call, size = Call(f"{self._request_id}-{next(self._numbers)}", headers=self._socket.headers), 0
        call.is_streamed = config.stream_audio
        try:
            # Not `open_request`, which would refuse the rest of an utterance during a drain.
            with self._gateway.metrics.request(call, "rest", "speech"):
                async with self._gateway.speak(request, call, more) as events:
                    audio = without_notices(await anext(events), events, notices, not config.max_new_tokens)
                    audio = timed.noting_words(audio) if timed else audio
                    async for frame in _frames(audio) if config.stream_audio else _file(audio, name):
                        await self._send_audio(frame, place, timed)
                        size += len(frame)
            if timed:
                await self._send("audio.chunk", place | timed.last_chunk(notices))
        except (WebSocketDisconnect, OSError):
            raise
        except Exception as error:
            await self.send_error(logs.for_caller(call.id, error))
        done = {"total_bytes": size, "error": call.error is not None, **warnings_json(notices)}
        await self._send("audio.done", place | done)

    async def _send_audio(self, frame: bytes, place: Json, timed: TimedSpeech | None) -> None:
        if timed:
            await self._send("audio.chunk", place | timed.chunk(frame))
        else:
            await self._socket.send_bytes(frame)

    async def _fail(self, error: TuttiError) -> None:
        self._failure, self._is_closing = error, True
        await self.send_error(error)

    async def _send(self, kind: str, fields: Json) -> None:
        await self._socket.send_text(to_json({"type": kind, **fields}))


async def _frames(events: AsyncIterator[SpeakResponse]) -> AsyncIterator[bytes]:
    async for event in events:
        for start in range(0, len(event.audio), _FRAME_BYTES):
            yield event.audio[start : start + _FRAME_BYTES]


async def _file(events: AsyncIterator[SpeakResponse], audio_format: str) -> AsyncIterator[bytes]:
    """One message, since clients may play each message as a file."""
    yield await asyncio.to_thread(whole_file, b"".join([event.audio async for event in events]), audio_format)
