"""Generates a reply into a buffer, so that it can start in the pause before the user's turn ends.

The client sees nothing of it until a `Response` reads it.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from tutti.errors import InvalidRequestError, TuttiError
from tutti.v1.gateway_pb2 import ChatResponse
from tutti_gateway.api.realtime import read_aloud
from tutti_gateway.api.realtime.items import Item, messages_of
from tutti_gateway.api.realtime.options import Options
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.pipeline.byte_queue import ByteQueue
from tutti_gateway.pipeline.call import Call
from tutti_gateway.routing.cache_affinity import CacheKeys

# About five seconds of speech. When this much is unread, the stages wait.
_UNREAD_BYTES = 256 << 10
# A turn ends by its audio, not by the clock. If the client mutes in the pause, nothing reads the reply.
_UNCLAIMED_SECONDS = 2.0
_DOES_NOT_FIT = ("context_length_exceeded", "too_many_items")
# A prompt should leave a quarter of the context for the reply, but need not leave more than this.
_REPLY_TOKENS = 1024


class EarlyResponse:
    def __init__(self, tasks: SessionTasks, options: Options, items: Sequence[Item]) -> None:
        self.options = options
        self.items = tuple(items)
        # The items that fit the model's context. Final once `accepted` has come.
        self.kept = self.items
        self._tasks = tasks
        self._events: ByteQueue[ChatResponse] = ByteQueue(_UNREAD_BYTES)
        self._task = tasks.start(self._run())
        self._has_expired = False
        self._expiry = asyncio.get_running_loop().call_later(_UNCLAIMED_SECONDS, self._expire)

    def claimed(self) -> "EarlyResponse":
        """The reply for a `Response` to read: this one, or a new one if this has expired."""
        early = EarlyResponse(self._tasks, self.options, self.items) if self._has_expired else self
        early._expiry.cancel()
        return early

    def answers(self, options: Options, items: Sequence[Item]) -> bool:
        return (self.options, self.items) == (options, tuple(items))

    async def events(self) -> AsyncGenerator[ChatResponse, None]:
        async for event in self._events:
            yield event
        if failure := await self._task:
            raise failure

    def discard(self) -> None:
        """Cancels it in every stage."""
        self._task.cancel()
        self._expiry.cancel()

    def _expire(self) -> None:
        """Frees its slot. A reply that is already whole holds none, and is kept."""
        self._has_expired = self._task.cancel()

    async def _run(self) -> TuttiError | None:
        try:
            if text := read_aloud.text_to_read(self.options, self.items):
                await read_aloud.speak(text, self.options, self._tasks, self._events)
            else:
                with self._tasks.request("chat") as call:
                    while not await self._reply(call):
                        self.kept = _without_oldest(self.kept)
        except Exception as error:
            return self._tasks.explained(error)
        finally:
            self._events.close()
        return None

    async def _reply(self, call: Call) -> bool:
        """False if it should be tried with less history."""
        may_shorten = self.options.truncation != "disabled" and len(_without_oldest(self.kept)) < len(
            self.kept
        )
        start = self.options.chat_start(await messages_of(self.kept))
        start.model = self._tasks.model_name
        context = self._tasks.model.for_prompt(start.prompt).info.max_model_len
        turns = [clip.live_turn for item in self.kept[-1:] for _, clip in item.clips if clip.live_turn]
        call.cache_keys = CacheKeys(wanted=[turn.cache_key for turn in turns])
        async with self._tasks.gateway.chat(start, call) as events:
            try:
                first = await anext(events)
            except InvalidRequestError as error:
                if may_shorten and error.code in _DOES_NOT_FIT:
                    return False
                raise
            if may_shorten and self._leaves_too_little_context(first.accepted.prompt_tokens, context):
                return False
            await self._events.put(first, first.ByteSize())
            async for event in events:
                await self._events.put(event, event.ByteSize())
        return True

    def _leaves_too_little_context(self, prompt_tokens: int, context: int) -> bool:
        wanted = min(context // 4, self.options.max_tokens or _REPLY_TOKENS)
        return 0 < context < prompt_tokens + wanted


def _without_oldest(items: tuple[Item, ...]) -> tuple[Item, ...]:
    """Drops a third of the turns at once, since each drop invalidates the prefix cache. System items stay."""
    turns = [index for index, item in enumerate(items) if item.role == "user"]
    if len(turns) < 2:
        return items
    first = turns[max(len(turns) // 3, 1)]
    return (*(item for item in items[:first] if item.role == "system"), *items[first:])
