"""Leaves the token that ends a reply out of its logprobs, as OpenAI does, so that they match its text."""

from collections.abc import AsyncIterator

from tutti.v1.gateway_pb2 import ChatResponse, ReplyDone
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH
from tutti.v1.thinker_pb2 import TextDelta


async def without_end_token(events: AsyncIterator[ChatResponse]) -> AsyncIterator[ChatResponse]:
    """A token without text may be the last, so its logprob is held until the next. Text is never held."""
    held: dict[int, TextDelta] = {}
    async for event in events:
        if event.choice in held and (event.HasField("delta") or _thinker_was_cut(event.done)):
            yield ChatResponse(delta=held.pop(event.choice), choice=event.choice)
        delta = event.delta
        if delta.HasField("logprob") and not _is_in_text(delta):
            held[event.choice] = TextDelta(logprob=delta.logprob, top_logprobs=delta.top_logprobs)
            event.delta.ClearField("logprob")
        yield event


def _is_in_text(delta: TextDelta) -> bool:
    """A stop string may have removed the end of the token."""
    token, text = delta.logprob.token, (delta.reasoning + delta.text).encode()
    return any(text.endswith(token[: length + 1]) for length in range(len(token)))


def _thinker_was_cut(done: ReplyDone) -> bool:
    return any(s.role == "thinker" and s.done.finish_reason == FINISH_REASON_LENGTH for s in done.stages)
