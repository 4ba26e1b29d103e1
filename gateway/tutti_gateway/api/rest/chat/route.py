"""POST /v1/chat/completions: a reply's events as one completion, or as a stream of chunks."""

import asyncio
import base64
import functools
import time
import uuid
from abc import ABC, abstractmethod

from tutti.errors import quoted
from tutti.sound import SAMPLE_BYTES, SAMPLE_RATE, whole_file
from tutti.v1.gateway_pb2 import ReplyDone
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS, Loading, Notice
from tutti.v1.thinker_pb2 import Accepted, TextDelta, TokenLogprob
from tutti_gateway.api.encoding import (
    Base64Stream,
    Json,
    json_response,
    loading_json,
    message_json,
    warnings_json,
)
from tutti_gateway.api.rest.chat.end_token import without_end_token
from tutti_gateway.api.rest.chat.request import ParsedChat, read_chat_request
from tutti_gateway.api.rest.exchange import EVENT_STREAM, Exchange
from tutti_gateway.api.rest.inline_files import read_chat
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.gateway import Gateway

# A smaller body is parsed in less time than it takes to hand it to a thread.
_LARGE_BODY_BYTES = 256 << 10
# JSON has no infinity, and OpenAI writes this for an impossible token.
_MIN_LOGPROB = -9999.0
_FINISH_REASONS = {FINISH_REASON_LENGTH: "length", FINISH_REASON_TOOL_CALLS: "tool_calls"}


async def answer_chat(gateway: Gateway, transcripts: Transcripts, exchange: Exchange) -> None:
    def read(body: bytes) -> ParsedChat:
        return read_chat_request(body, transcripts, gateway.audio_by_default)

    if len(exchange.body) > _LARGE_BODY_BYTES:
        request = await asyncio.to_thread(read_chat, exchange.take_body(), exchange.call.uploads, read)
    else:
        request = read_chat(exchange.take_body(), exchange.call.uploads, read)
    kind: type[_ChunkStream | _Completion] = _ChunkStream if request.stream else _Completion
    answer = kind(exchange, request, transcripts)
    async with gateway.chat(request.start, exchange.call) as events:
        with exchange.call.reporting_loads(answer.loading if request.start.include_progress else None):
            answer.accepted = (await anext(events)).accepted
        await answer.begin()
        for notice in request.notices:
            await answer.notice(notice)
        async for event in without_end_token(events):
            match event.WhichOneof("kind"):
                case "delta":
                    await answer.delta(event.delta)
                case "audio":
                    await answer.audio(event.audio)
                case "notice":
                    await answer.notice(event.notice)
                case "done":
                    await answer.done(event.done)


class _Answer(ABC):
    def __init__(self, exchange: Exchange, request: ParsedChat, store: Transcripts) -> None:
        self.accepted = Accepted()
        self._exchange = exchange
        self._request = request
        self._store = store
        self._audio_id = f"audio_{uuid.uuid4().hex}"
        self._text: list[str] = []
        self._calls: list[Json] = []

    @functools.cached_property
    def _head(self) -> Json:
        """Made at the first output, by when the gateway has filled in the request's model."""
        model = self._request.start.model
        return {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    @abstractmethod
    async def loading(self, loading: Loading) -> None: ...

    @abstractmethod
    async def notice(self, notice: Notice) -> None: ...

    async def _add_tool_calls(self, delta: TextDelta) -> None:
        for call in delta.tool_calls:
            if self._request.parallel_tool_calls or not self._calls:
                function = {"name": call.name, "arguments": call.arguments}
                self._calls.append({"id": call.id, "type": "function", "function": function})
            else:
                text = f"A further call, of {quoted(call.name)}, is left out: parallel_tool_calls is false."
                await self.notice(Notice(code="tool_call_dropped", message=text))

    def _keep_transcript(self) -> int:
        return self._store.keep(self._audio_id, "".join(self._text))

    def _extensions(self, done: ReplyDone) -> Json:
        if not self._request.include_timings:
            return {}
        return {"timings": _timings(done), "transcripts": list(self.accepted.transcripts)}


class _Completion(_Answer):
    async def loading(self, loading: Loading) -> None:
        """Only a stream can show progress."""

    async def begin(self) -> None:
        self._pcm: list[bytes] = []
        self._reasoning: list[str] = []
        self._logprobs: list[Json] = []
        self._notices: list[Notice] = []

    async def delta(self, delta: TextDelta) -> None:
        self._text.append(delta.text)
        self._reasoning.append(delta.reasoning)
        await self._add_tool_calls(delta)
        if delta.HasField("logprob"):
            self._logprobs.append(_logprob_entry(delta))

    async def audio(self, data: bytes) -> None:
        self._pcm.append(data)

    async def notice(self, notice: Notice) -> None:
        self._notices.append(notice)

    async def done(self, done: ReplyDone) -> None:
        text = "".join(self._text)
        message: Json = {"role": "assistant", "content": text}
        if reasoning := "".join(self._reasoning):
            message["reasoning_content"] = reasoning
        if self._calls:
            message |= {"content": text or None, "tool_calls": self._calls}
        if self._request.audio_format:
            file = await asyncio.to_thread(whole_file, b"".join(self._pcm), self._request.audio_format)
            message["audio"] = {
                "id": self._audio_id,
                "data": base64.b64encode(file).decode(),
                "expires_at": self._keep_transcript(),
                "transcript": text,
            }
        logprobs = {"content": self._logprobs} if self._request.start.sampling.HasField("logprobs") else None
        choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": _finish_reason(done)}
        choices = [choice]
        if self._request.splits_choices:
            speech = {"role": "assistant", "content": None, "audio": message.pop("audio")}
            choices.append({**choice, "message": speech, "logprobs": None})
        completion = {**self._head, "object": "chat.completion", "choices": choices, "usage": _usage(done)}
        completion |= warnings_json(self._notices) | self._extensions(done)
        await self._exchange.respond(json_response(completion))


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
        await self._send({"role": "assistant", "content": "", **audio})

    async def delta(self, delta: TextDelta) -> None:
        change: Json = {"content": delta.text}
        if self._has_audio_deltas:
            self._text.append(delta.text)
            change["audio"] = {"transcript": delta.text}
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        sent = len(self._calls)
        await self._add_tool_calls(delta)
        if calls := [{"index": index, **call} for index, call in enumerate(self._calls[sent:], sent)]:
            change["tool_calls"] = calls
        if delta.HasField("logprob"):
            await self._send(change, {"logprobs": {"content": [_logprob_entry(delta)]}})
        elif delta.text or delta.reasoning or calls:
            await self._send(change)

    async def audio(self, data: bytes) -> None:
        if self._request.streams_files:
            await self._send_file(data)
        elif text := self._base64.encode(data):
            await self._send_data(text)

    async def notice(self, notice: Notice) -> None:
        await self._send({"content": ""}, warnings=[message_json(notice)])

    async def done(self, done: ReplyDone) -> None:
        if self._has_audio_deltas:
            # Even silence needs one `data`, or the joined message would lack the field.
            if (rest := self._base64.finish()) or not self._has_sent_data:
                await self._send_data(rest)
            await self._send({"audio": {"expires_at": self._keep_transcript()}}, modality="audio")
        # vLLM-Omni's clients print the content of every text chunk, even a missing one.
        last = {"content": ""} if self._request.streams_files else {}
        await self._send(last, {"finish_reason": _finish_reason(done)}, **self._extensions(done))
        if self._request.include_usage:
            await self._exchange.event({**self._chunk, "choices": [], "usage": _usage(done)})
        await self._exchange.end(b"data: [DONE]\n\n")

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


def _finish_reason(done: ReplyDone) -> str:
    return _FINISH_REASONS.get(done.finish_reason, "stop")


def _usage(done: ReplyDone) -> Json:
    prompt, completion = done.prompt_tokens, done.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _timings(done: ReplyDone) -> Json:
    timings = message_json(done)
    timings["stages"] = [{"role": stage["role"], **stage["done"]} for stage in timings["stages"]]
    return timings


def _logprob_entry(delta: TextDelta) -> Json:
    return {**_token(delta.logprob), "top_logprobs": [_token(choice) for choice in delta.top_logprobs]}


def _token(token: TokenLogprob) -> Json:
    text, logprob = token.token.decode(errors="replace"), max(_MIN_LOGPROB, token.logprob)
    return {"token": text, "logprob": logprob, "bytes": list(token.token)}
