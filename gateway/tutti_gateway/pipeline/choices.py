"""Several replies to one request, as one stream of events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import TypeVar

from tutti.errors import InvalidRequestError
from tutti.v1.gateway_pb2 import ChatResponse, ChatStart

T = TypeVar("T")

MAX_CHOICES = 128
# One request's replies share its admission, so only this many run at once.
MAX_AT_ONCE = 16


def count_choices(start: ChatStart, is_text_only: bool) -> int:
    count = start.n if start.HasField("n") else 1
    if not 1 <= count <= MAX_CHOICES:
        raise InvalidRequestError(f"n must be from 1 to {MAX_CHOICES}, but is {count}.", param="n")
    if count > 1 and (start.resume_token_ids or not is_text_only):
        remedy = "Resume each reply alone." if is_text_only else 'Set modalities to ["text"], or n to 1.'
        message = f"n above 1 works only for new replies in text. {remedy}"
        raise InvalidRequestError(message, param="n", code="unsupported_parameter")
    return count


async def all_choices(
    reply: Callable[[int], AsyncGenerator[ChatResponse, None]], count: int
) -> AsyncGenerator[ChatResponse, None]:
    """The others start after the first's first token. By then the prompt is in the prefix cache."""
    async with contextlib.aclosing(reply(0)) as first:
        async for event in first:
            yield event
            if event.HasField("delta"):
                break
        async with contextlib.aclosing(merged([first, *map(reply, range(1, count))])) as events:
            async for event in events:
                yield event


async def merged(
    sources: Iterable[AsyncGenerator[T, None]], at_once: int = MAX_AT_ONCE
) -> AsyncGenerator[T, None]:
    """The items of all sources as they come. The first failure is raised, and cancels the rest."""
    waiting = iter(sources)
    queue: asyncio.Queue[T | Exception | None] = asyncio.Queue(MAX_AT_ONCE)

    async def forward() -> None:
        try:
            for source in waiting:
                async with contextlib.aclosing(source):
                    async for item in source:
                        await queue.put(item)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(forward()) for _ in range(at_once)]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
