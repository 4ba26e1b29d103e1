"""POST /v1/completions: continues raw text or token ids, with no chat template."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from tutti.v1.gateway_pb2 import ChatResponse, ChatStart, ReplyDone
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.stage_pb2 import MODALITY_TEXT, Sampling
from tutti.v1.thinker_pb2 import DetokenizeRequest, TextDelta
from tutti_gateway.api.encoding import Json, json_response, warnings_json
from tutti_gateway.api.rest.chat.end_token import without_end_token
from tutti_gateway.api.rest.chat.paths import PromptPaths
from tutti_gateway.api.rest.chat.reply_json import (
    finish_reason,
    head_json,
    logprob_json,
    usage_json,
)
from tutti_gateway.api.rest.exchange import DONE_LINE, EVENT_STREAM, Exchange
from tutti_gateway.api.rest.inline_files import read_with_files
from tutti_gateway.api.schemas.text.completions import CompletionRequest
from tutti_gateway.gateway import Gateway
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.choices import MAX_AT_ONCE, merged


@dataclass
class _Choice:
    index: int
    has_logprobs: bool
    done: ReplyDone | None = None
    # These two hold what has not been sent yet.
    _text: list[str] = field(default_factory=list)
    _logprobs: list[Json] = field(default_factory=list)
    # Where the next token begins in the text.
    _offset: int = 0

    def add(self, delta: TextDelta) -> None:
        self._text.append(delta.text)
        if delta.HasField("logprob"):
            entry = logprob_json(delta)
            self._logprobs.append(entry | {"offset": self._offset})
            self._offset += len(entry["token"])

    def take_json(self) -> Json:
        text, entries, self._text, self._logprobs = "".join(self._text), self._logprobs, [], []
        return {
            "index": self.index,
            "text": text,
            "logprobs": _logprobs_json(entries) if self.has_logprobs else None,
            "finish_reason": finish_reason(self.done) if self.done else None,
        }


async def answer_completions(gateway: Gateway, exchange: Exchange) -> None:
    body = await read_with_files(exchange, CompletionRequest.from_json)
    shared = _shared_start(body, gateway.models.find(body.model, "chat").name)
    answer = _Answer(body, exchange, shared.model)
    replies = (_replies(gateway, exchange.call, shared, body, n) for n in range(len(body.prompts)))
    # Each prompt takes a slot. With more prompts than slots, the request would be queued behind itself.
    at_once = min(max(MAX_AT_ONCE // body.n, 1), gateway.settings.max_concurrent_requests or MAX_AT_ONCE)
    async with contextlib.aclosing(merged(replies, at_once)) as events:
        async for event in without_end_token(events):
            await answer.add(event)
    await answer.end()


def _shared_start(body: CompletionRequest, model: str) -> ChatStart:
    """All that is the same for every prompt."""
    sampling = body.sampling()
    sampling.MergeFrom(Sampling(logprobs=body.logprobs))
    prompt = Prompt(add_special_tokens=body.add_special_tokens, verbatim=True)
    body.constrain(prompt, body.response_format, "response_format")
    return ChatStart(model=model, prompt=prompt, modalities=[MODALITY_TEXT], sampling=sampling, n=body.n)


async def _replies(
    gateway: Gateway, call: Call, shared: ChatStart, body: CompletionRequest, number: int
) -> AsyncGenerator[ChatResponse, None]:
    """The events of one prompt, with each `choice` counted over all prompts."""
    start, prompt = ChatStart(), body.prompts[number]
    start.CopyFrom(shared)
    start.prompt.MergeFrom(Prompt(text=prompt) if isinstance(prompt, str) else Prompt(token_ids=prompt))
    with PromptPaths(f"prompt[{number}]" if len(body.prompts) > 1 else "prompt").in_errors():
        echo = await _text_of(prompt, gateway, call, shared.model) if body.echo else ""
        async with gateway.chat(start, call) as events:
            async for event in events:
                event.choice += number * body.n
                yield event
                if echo and event.HasField("accepted"):
                    yield ChatResponse(delta=TextDelta(text=echo), choice=event.choice)


async def _text_of(prompt: str | list[int], gateway: Gateway, call: Call, model: str) -> str:
    if isinstance(prompt, str):
        return prompt
    return (await gateway.detokenize(DetokenizeRequest(model=model, token_ids=prompt), call)).text


class _Answer:
    def __init__(self, body: CompletionRequest, exchange: Exchange, model: str) -> None:
        self._body, self._exchange = body, exchange
        self._head = {**head_json("cmpl", model), "object": "text_completion"}
        self._choices = [_Choice(n, body.logprobs is not None) for n in range(len(body.prompts) * body.n)]
        self._notices = body.ignored_hints()
        self._notices_sent = 0

    async def add(self, event: ChatResponse) -> None:
        choice = self._choices[event.choice]
        if event.HasField("delta"):
            choice.add(event.delta)
        elif event.HasField("done"):
            choice.done = event.done
        else:
            if event.HasField("notice") and event.notice not in self._notices:
                self._notices.append(event.notice)
            return
        if self._body.stream:
            await self._send(choices=[choice.take_json()])

    async def end(self) -> None:
        usage = usage_json([choice.done for choice in self._choices if choice.done], self._body.n)
        if not self._body.stream:
            whole = {
                **self._head,
                "choices": [choice.take_json() for choice in self._choices],
                "usage": usage,
            }
            await self._exchange.respond(json_response(whole | warnings_json(self._notices)))
            return
        if self._body.stream_options.include_usage:
            await self._send(choices=[], usage=usage)
        await self._exchange.end(DONE_LINE)

    async def _send(self, **fields: object) -> None:
        if not self._exchange.streaming:
            await self._exchange.begin(EVENT_STREAM)
        notices, self._notices_sent = self._notices[self._notices_sent :], len(self._notices)
        await self._exchange.event(self._head | fields | warnings_json(notices))


def _logprobs_json(entries: list[Json]) -> Json:
    """In this older form, the chosen token is always among the likeliest."""
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {x["token"]: x["logprob"] for x in (*entry["top_logprobs"], entry)} for entry in entries
        ],
        "text_offset": [entry["offset"] for entry in entries],
    }
