"""A turn that the user is still speaking. Its sound goes to the thinker as it arrives."""

import contextlib
from collections.abc import Callable, Sequence

from tutti.errors import TuttiError
from tutti.v1.gateway_pb2 import ChatStart
from tutti_gateway.api.realtime.audio.user_audio import AudioClip, recording_options
from tutti_gateway.api.realtime.items import Item, history_of
from tutti_gateway.api.realtime.options import Options
from tutti_gateway.api.realtime.session_tasks import SessionTasks


class OpenTurn:
    def __init__(
        self, tasks: SessionTasks, options: Options, history: Sequence[Item], on_delta: Callable[[str], None]
    ) -> None:
        self.pushed_bytes = 0
        self._tasks, self._on_delta = tasks, on_delta
        self._hints = options.transcription
        self._has_deltas = False
        # Sound waits here until the stream runs, since a `LiveTurn` that never ran would keep it for ever.
        self._waiting: bytes | None = b""
        self._live = tasks.gateway.listen(recording_options(self._hints, tasks))
        self._task = tasks.start(self._run(options, tuple(history)))

    def push(self, pcm: bytes) -> None:
        self.pushed_bytes += len(pcm)
        if self._waiting is None:
            self._live.push(pcm)
        elif not self._task.done():
            self._waiting += pcm

    def follow(self, options: Options) -> None:
        """What was heard with another language or prompt is of no use to the final transcript."""
        if options.transcription != self._hints:
            self.close()

    def close(self) -> None:
        self._task.cancel()

    def clip(self, pcm: bytes, options: Options) -> AudioClip:
        """`pcm` is the turn from its start."""
        live = self._live if options.transcription == self._hints else None
        return AudioClip(pcm, self._tasks, options.transcription, live_turn=live)

    def last_delta(self, text: str) -> str:
        """What the final transcript adds to the deltas so far."""
        return self._live.last_delta(text).rstrip() if self._has_deltas else text.strip()

    async def _run(self, options: Options, history: Sequence[Item]) -> None:
        context: ChatStart | None = None
        if options.type == "realtime":
            with contextlib.suppress(TuttiError):  # The reply reports it.
                context = options.chat_start(await history_of(history))
                context.model = self._tasks.model_name
        self._live.push(self._waiting or b"")
        self._waiting = None
        await self._live.run(self._tasks.uncounted_call, self._send if self._hints else None, context)

    def _send(self, delta: str) -> None:
        self._on_delta(delta if self._has_deltas else delta.lstrip())
        self._has_deltas = True
