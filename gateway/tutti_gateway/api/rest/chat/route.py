"""POST /v1/chat/completions: the replies' events as one completion, or as a stream of chunks."""

import asyncio
import base64
import functools
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from tutti.sound import SAMPLE_BYTES, SAMPLE_RATE, whole_file
from tutti.v1.gateway_pb2 import ReplyDone
from tutti.v1.stage_pb2 import Loading, Notice
from tutti.v1.thinker_pb2 import Accepted, TextDelta
from tutti_gateway.api.encoding import (
    Base64Stream,
    Json,
    json_response,
    loading_json,
    message_json,
    warnings_json,
)
from tutti_gateway.api.rest.chat.end_token import without_end_token
from tutti_gateway.api.rest.chat.reply_json import (
    finish_reason,
    head_json,
    logprob_json,
    usage_json,
)
from tutti_gateway.api.rest.chat.request import ParsedChat, read_chat_request
from tutti_gateway.api.rest.exchange import DONE_LINE, EVENT_STREAM, Exchange
from tutti_gateway.api.rest.inline_files import read_with_files
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.gateway import Gateway


@dataclass
class _Choice:
    index: int
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    done: ReplyDone = field(default_factory=ReplyDone)


async def answer_chat(gateway: Gateway, transcripts: Transcripts, exchange: Exchange) -> None:
    request = await read_with_files(
        exchange, lambda body: read_chat_request(body, transcripts, gateway.audio_by_default)
    )
    kind: type[_ChunkStream | _Completion] = _ChunkStream if request.stream else _Completion
    answer = kind(exchange, request, transcripts)
    exchange.call.is_streamed = request.stream
    async with gateway.chat(request.start, exchange.call) as events:
        with exchange.call.reporting_loads(answer.loading if request.start.include_progress else None):
            answer.accepted = (await anext(events)).accepted
        await answer.begin()
        for notice in request.notices:
            await answer.notice(notice)
        async for event in without_end_token(events):
            match event.WhichOneof("kind"):
                case "delta":
                    await answer.delta(answer.choices[event.choice], event.delta)
                case "audio":
                    await answer.audio(event.audio)
                # Each choice repeats the warnings about the prompt.
                case "notice" if not (event.choice and event.notice in answer.notices):
                    await answer.notice(event.notice)
                case "done":
                    await answer.done(answer.choices[event.choice], event.done)
        await answer.end()


class _Answer(ABC):
    """A reply that has speech is the only choice."""

    def __init__(self, exchange: Exchange, request: ParsedChat, store: Transcripts) -> None:
        self.accepted = Accepted()
        self.choices = [_Choice(index) for index in range(request.start.n)]
        self.notices: list[Notice] = []
        self._exchange = exchange
        self._request = request
        self._store = store
        self._audio_id = f"audio_{uuid.uuid4().hex}"

    @functools.cached_property
    def _head(self) -> Json:
        """Made at the first output, by when the gateway has filled in the request's model."""
        return head_json("chatcmpl", self._request.start.model)

    @abstractmethod
    async def loading(self, loading: Loading) -> None: ...

    async def notice(self, notice: Notice) -> None:
        self.notices.append(notice)

    async def done(self, choice: _Choice, done: ReplyDone) -> None:
        choice.done = done

    def _keep_transcript(self) -> int:
        return self._store.keep(self._audio_id, "".join(self.choices[0].text))

    def _usage(self) -> Json:
        return usage_json([choice.done for choice in self.choices], len(self.choices))

    def _extensions(self, done: ReplyDone) -> Json:
        if not self._request.include_timings:
            return {}
        return {"timings": _timings(done), "transcripts": list(self.accepted.transcripts)}


class _Completion(_Answer):
    async def loading(self, loading: Loading) -> None:
        """Only a stream can show progress."""

    async def begin(self) -> None:
        self._pcm: list[bytes] = []

    async def delta(self, choice: _Choice, delta: TextDelta) -> None:
        choice.text.append(delta.text)
        choice.reasoning.append(delta.reasoning)
        choice.calls += _calls_json(delta)
        if delta.HasField("logprob"):
            choice.logprobs.append(logprob_json(delta))

    async def audio(self, data: bytes) -> None:
        self._pcm.append(data)

    async def end(self) -> None:
        choices = [self._choice_json(choice) for choice in self.choices]
        if self._request.audio_format:
            audio = await self._audio_json(self._request.audio_format)
            if self._request.splits_choices:
                choices.append(
                    {**choices[0], "message": {"role": "assistant", "content": None}, "logprobs": None}
                )
            choices[-1]["message"]["audio"] = audio
        completion = {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage()}
        completion |= warnings_json(self.notices) | self._extensions(self.choices[0].done)
        await self._exchange.respond(json_response(completion))

    def _choice_json(self, choice: _Choice) -> Json:
        text = "".join(choice.text)
        message: Json = {"role": "assistant", "content": text}
        if reasoning := "".join(choice.reasoning):
            message["reasoning_content"] = reasoning
        if choice.calls:
            message |= {"content": text or None, "tool_calls": choice.calls}
        logprobs = {"content": choice.logprobs} if self._request.start.sampling.HasField("logprobs") else None
        reason = finish_reason(choice.done)
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": reason}

    async def _audio_json(self, audio_format: str) -> Json:
        file = await asyncio.to_thread(whole_file, b"".join(self._pcm), audio_format)
        return {
            "id": self._audio_id,
            "data": base64.b64encode(file).decode(),
            "expires_at": self._keep_transcript(),
            "transcript": "".join(self.choices[0].text),
        }


class _ChunkStream(_Answer):
    """The SDK joins every string and adds every number that it is sent, so each value is sent once."""

    async def loading(self, loading: Loading) -> None:
        await self._open()
        await self._send({"content": ""}, loading=loading_json(loading))

    async def begin(self) -> None:
        await self._open()
        if self._request.start.include_progress:
            await self._send({"content": ""}, accepted=message_json(self.accepted))

    async def _open(self) -> None:
        if self._exchange.streaming:
            return
        self._base64 = Base64Stream()
        self._has_audio_deltas = bool(self._request.audio_format) and not self._request.streams_files
        self._has_sent_data = False
        self._chunk = {**self._head, "object": "chat.completion.chunk", "modality": "text"}
        if self._request.include_usage:
            self._chunk["usage"] = None
        audio = {"audio": {"id": self._audio_id, "transcript": ""}} if self._has_audio_deltas else {}
        await self._exchange.begin(EVENT_STREAM)
        for choice in self.choices:  # The SDK needs them to appear in order.
            await self._send({"role": "assistant", "content": "", **audio}, {"index": choice.index})

    async def delta(self, choice: _Choice, delta: TextDelta) -> None:
        change: Json = {"content": delta.text}
        if self._has_audio_deltas:
            choice.text.append(delta.text)
            change["audio"] = {"transcript": delta.text}
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        if calls := _calls_json(delta):
            change["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls, len(choice.calls))]
            choice.calls += calls
        if delta.HasField("logprob"):
            await self._send(change, {"index": choice.index, "logprobs": {"content": [logprob_json(delta)]}})
        elif delta.text or delta.reasoning or calls:
            await self._send(change, {"index": choice.index})

    async def audio(self, data: bytes) -> None:
        if self._request.streams_files:
            await self._send_file(data)
        elif text := self._base64.encode(data):
            await self._send_data(text)

    async def notice(self, notice: Notice) -> None:
        await super().notice(notice)
        await self._send({"content": ""}, warnings=[message_json(notice)])

    async def done(self, choice: _Choice, done: ReplyDone) -> None:
        await super().done(choice, done)
        if self._has_audio_deltas:
            # Even silence needs one `data`, or the joined message would lack the field.
            if (rest := self._base64.finish()) or not self._has_sent_data:
                await self._send_data(rest)
            await self._send({"audio": {"expires_at": self._keep_transcript()}}, modality="audio")
        # vLLM-Omni's clients print the content of every text chunk, even a missing one.
        last = {"content": ""} if self._request.streams_files else {}
        ending = {"index": choice.index, "finish_reason": finish_reason(done)}
        await self._send(last, ending, **self._extensions(done))

    async def end(self) -> None:
        if self._request.include_usage:
            await self._exchange.event({**self._chunk, "choices": [], "usage": self._usage()})
        await self._exchange.end(DONE_LINE)

    async def _send_data(self, text: str) -> None:
        self._has_sent_data = True
        await self._send({"audio": {"data": text}}, modality="audio")

    async def _send_file(self, pcm: bytes) -> None:
        file = await asyncio.to_thread(whole_file, pcm, "wav")
        frames = len(pcm) // SAMPLE_BYTES
        about = {"format": "wav", "sample_rate_hz": SAMPLE_RATE, "frame_count": frames, "channels": 1}
        delta = {"content": base64.b64encode(file).decode()}
        await self._send(delta, {"audio_metadata": about}, modality="audio")

    async def _send(self, delta: Json, of_choice: Json | None = None, **of_chunk: object) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": None, **(of_choice or {})}
        await self._exchange.event({**self._chunk, "choices": [choice], **of_chunk})


def _calls_json(delta: TextDelta) -> list[Json]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in delta.tool_calls
    ]


def _timings(done: ReplyDone) -> Json:
    timings = message_json(done)
    timings["stages"] = [{"role": stage["role"], **stage["done"]} for stage in timings["stages"]]
    return timings
