"""The events that transcribe the user's audio.

They are sent in the order of the turns, since clients join deltas without looking at their `item_id`.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from tutti_gateway.api.encoding import error_json, warnings_json
from tutti_gateway.api.realtime.audio.user_audio import AudioClip
from tutti_gateway.api.realtime.conversation import Conversation
from tutti_gateway.api.realtime.event_sender import EventSender
from tutti_gateway.api.realtime.items import Item
from tutti_gateway.api.realtime.responder import Responder
from tutti_gateway.api.realtime.session_tasks import SessionTasks

_KIND = "conversation.item.input_audio_transcription"
# Time for the `response.create` that follows a commit to arrive.
_CREATE_SECONDS = 0.1
# A transcription session needs no history, and must not fill it however long it runs.
_KEPT_ITEMS = 1000


class Transcripts:
    def __init__(
        self, tasks: SessionTasks, sender: EventSender, conversation: Conversation, responder: Responder
    ) -> None:
        self._tasks, self._sender = tasks, sender
        self._conversation, self._responder = conversation, responder
        self._last: asyncio.Task[None] | None = None

    def add_delta(self, item_id: str, text: str) -> None:
        """Words of a turn that is still open."""

        async def send() -> None:
            self._sender.send(f"{_KIND}.delta", item_id=item_id, content_index=0, delta=text)

        self._queue(send)

    def add_item(self, item: Item, last_delta: Callable[[str], str] = str.strip) -> None:
        """`last_delta` gives the part of a transcript that no delta has held."""
        for index, clip in item.clips:
            if clip.hints:
                if clip.is_sent_as_text:
                    clip.transcribe()
                self._queue(functools.partial(self._send, item, index, clip, last_delta))

    async def wait_until_sent(self) -> None:
        if self._last:
            await asyncio.wait([self._last])

    def _queue(self, job: Callable[[], Awaitable[None]]) -> None:
        async def run(before: asyncio.Task[None] | None) -> None:
            if before:
                await asyncio.wait([before])
            await job()

        self._last = self._tasks.start(run(self._last))

    async def _send(self, item: Item, index: int, clip: AudioClip, last_delta: Callable[[str], str]) -> None:
        if not clip.is_sent_as_text:
            # The reply does not need the transcript, so it goes first.
            await asyncio.sleep(_CREATE_SECONDS)
            if (response := self._responder.response) and response.answers(item):
                await response.output_started.wait()
        failure = await asyncio.shield(clip.transcribe()) if self._conversation.holds_clip(clip) else None
        if not self._conversation.holds_clip(clip):
            return
        part = {"item_id": item.id, "content_index": index}
        if failure:
            self._sender.send(f"{_KIND}.failed", **part, **error_json(failure))
        else:
            if delta := last_delta(clip.text or ""):
                self._sender.send(f"{_KIND}.delta", **part, delta=delta)
            usage = {"type": "duration", "seconds": clip.seconds}
            warnings = warnings_json(clip.notices)
            self._sender.send(
                f"{_KIND}.completed", **part, transcript=clip.transcript, usage=usage, **warnings
            )
        if self._tasks.task == "transcription":
            self._conversation.keep_before(item.id, _KEPT_ITEMS)
