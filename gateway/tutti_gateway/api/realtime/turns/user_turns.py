"""The user's side of a session: takes the audio, and makes each turn an item of the conversation."""

import asyncio
import functools
from dataclasses import dataclass

from tutti.errors import TooLargeError, TuttiError
from tutti.sound import BYTES_PER_MS
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti_gateway.api.encoding import warnings_json
from tutti_gateway.api.realtime.audio.formats import Decoder, seconds_of
from tutti_gateway.api.realtime.audio.user_audio import AudioClip
from tutti_gateway.api.realtime.conversation import Conversation
from tutti_gateway.api.realtime.event_sender import EventSender, new_id
from tutti_gateway.api.realtime.items import Item, check_modality
from tutti_gateway.api.realtime.options import Options
from tutti_gateway.api.realtime.responder import Responder
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.realtime.turns.input_buffer import (
    IdleTimeout,
    InputAudioBuffer,
    SpeechStarted,
    SpeechStopped,
)
from tutti_gateway.api.realtime.turns.open_turn import OpenTurn
from tutti_gateway.api.realtime.turns.transcripts import Transcripts
from tutti_gateway.api.realtime.turns.turn_model import UNAVAILABLE, turn_model

MAX_APPEND_BYTES = 15 << 20
# What the thinker reads in place of a turn that has no words, but needs an answer.
AFTER_FALSE_INTERRUPTION = "Please continue."
AFTER_IDLE_TIMEOUT = 'I have gone quiet. Ask me: "Are you still there?"'


@dataclass(frozen=True)
class _Pause:
    """The turn as it will be if the speaker does not go on."""

    stop: SpeechStopped
    item: Item


class UserTurns:
    def __init__(
        self,
        tasks: SessionTasks,
        sender: EventSender,
        conversation: Conversation,
        responder: Responder,
        options: Options,
    ) -> None:
        # The id that the open turn, or else the next one, will have.
        self.turn_id = new_id("item")
        self.transcripts = Transcripts(tasks, sender, conversation, responder)
        self._tasks, self._sender, self._options = tasks, sender, options
        self._conversation, self._responder = conversation, responder
        self._turn_model = turn_model(tasks.gateway.settings.turn_model)
        self._buffer = InputAudioBuffer(options.turn_detection, self._turn_model.probability)
        self._decoder = self._new_decoder()
        self._turn: OpenTurn | None = None
        self._pause: _Pause | None = None
        self._count = tasks.resources.enter_context(tasks.gateway.admission.open_turns.holding())
        self._counted_bytes = 0

    @property
    def may_be_speaking(self) -> bool:
        """Without turn detection, only the client knows."""
        return bool(self._turn) or not self._options.turn_detection

    def configure(self, options: Options) -> None:
        old, new, self._options = self._options.audio.input, options.audio.input, options
        if new.format.model_dump() != old.format.model_dump():
            self._decoder = self._new_decoder()
        if new.turn_detection and new.turn_detection.is_semantic:
            self._turn_model.prepare()
        self._buffer.set_turn_detection(options.turn_detection)
        self._drop_pause()
        if self._turn and not self._buffer.has_turn:
            self._close_turn()
        elif self._turn:
            self._turn.follow(options)

    async def append(self, data: bytes, event_id: str | None) -> None:
        if len(data) > MAX_APPEND_BYTES:
            problem = f"One append holds at most {MAX_APPEND_BYTES >> 20} MiB of audio. Send it in pieces."
            raise TooLargeError(problem, param="audio", code="request_too_large")
        second = self._options.audio.input.format.bytes_per_second
        self._check(len(data) / second)
        # A long append goes through VAD in steps, so that it holds no thread for long.
        for start in range(0, len(data), step := second // 2):
            await self._add_audio(self._decoder.decode(data[start : start + step]), event_id)
        self._work_ahead()

    async def hear(self, pcm: bytes) -> None:
        self._check(seconds_of(pcm))
        await self._add_audio(pcm, event_id=None)
        self._work_ahead()

    def commit(self) -> None:
        self._conversation.check_room()
        pcm = self._buffer.commit(self._decoder.flush())
        self._drop_pause()
        self._add_turn(self._turn_item(pcm))

    def clear(self) -> None:
        self._buffer.clear()
        self._decoder = self._new_decoder()
        self._close_turn()
        self._sender.send("input_audio_buffer.cleared")

    def _new_decoder(self) -> Decoder:
        given = self._options.audio.input.format
        return Decoder(given.type, given.sample_rate)

    def _check(self, seconds: float) -> None:
        check_modality(MODALITY_AUDIO, self._tasks, "audio")
        self._buffer.check_room(seconds)
        self._reserve(self._buffer.turn_bytes + round(seconds * 1000 * BYTES_PER_MS))

    def _reserve(self, size: int) -> None:
        self._count(size - self._counted_bytes)
        self._counted_bytes = size

    async def _add_audio(self, pcm: bytes, event_id: str | None) -> None:
        for mark in await asyncio.to_thread(self._buffer.add, pcm, self._responder.is_replying()):
            if isinstance(mark, SpeechStarted):
                self._start_turn(mark)
                continue
            try:
                if isinstance(mark, SpeechStopped):
                    self._end_turn(mark)
                else:
                    self._time_out(mark)
            except TuttiError as error:  # The audio after it is still heard.
                self._close_turn()
                self._sender.send_error(error, event_id)

    def _start_turn(self, mark: SpeechStarted) -> None:
        self._sender.send(
            "input_audio_buffer.speech_started", audio_start_ms=mark.at_ms, item_id=self.turn_id
        )
        if (rule := self._options.turn_detection) and rule.interrupt_response:
            self._responder.barge_in()

    def _work_ahead(self) -> None:
        """Sends on the open turn's sound. In a silence that may end the turn, transcribes and answers it."""
        if not self._buffer.has_turn:
            return
        if not self._turn:
            on_delta = functools.partial(self.transcripts.add_delta, self.turn_id)
            self._turn = OpenTurn(self._tasks, self._options, self._conversation.items, on_delta)
        self._turn.push(self._buffer.turn_audio(self._turn.pushed_bytes))
        if self._buffer.pause:
            self._responder.prepare(self._item_at(self._buffer.pause))
        else:
            self._drop_pause()

    def _item_at(self, stop: SpeechStopped) -> Item:
        if self._pause is None or self._pause.stop is not stop:
            self._drop_pause()
            self._pause = _Pause(stop, self._turn_item(stop.pcm))
        return self._pause.item

    def _turn_item(self, pcm: bytes, if_wordless: str = "") -> Item:
        if self._turn:
            clip = self._turn.clip(pcm, self._options)
        else:
            clip = AudioClip(pcm, self._tasks, self._options.transcription)
        if clip.is_sent_as_text:
            clip.transcribe()
        if self._responder.was_interrupted and not if_wordless:
            if_wordless = AFTER_FALSE_INTERRUPTION
        return Item(self.turn_id, "user", (clip,), if_wordless=if_wordless)

    def _drop_pause(self) -> None:
        self._responder.discard_prepared()
        for _, clip in self._pause.item.clips if self._pause else ():
            clip.discard()
        self._pause = None

    def _end_turn(self, stop: SpeechStopped) -> None:
        self._sender.send(
            "input_audio_buffer.speech_stopped",
            audio_end_ms=stop.at_ms,
            item_id=self.turn_id,
            **warnings_json([UNAVAILABLE] if stop.lacks_model else []),
        )
        self._conversation.check_room(len(stop.pcm))
        self._add_turn(self._item_at(stop))
        self._responder.answer_turn()

    def _time_out(self, idle: IdleTimeout) -> None:
        self._conversation.check_room(len(idle.pcm))
        times = {"audio_start_ms": idle.start_ms, "audio_end_ms": idle.end_ms}
        self._sender.send("input_audio_buffer.timeout_triggered", **times, item_id=self.turn_id)
        self._add_turn(self._turn_item(idle.pcm, AFTER_IDLE_TIMEOUT))
        self._responder.answer_turn()

    def _add_turn(self, item: Item) -> None:
        previous = self._conversation.last_id
        self._sender.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        self._conversation.add(item)
        self._conversation.finish(item)
        self.transcripts.add_item(item, self._turn.last_delta if self._turn else str.strip)
        self._pause = None  # Its transcription and its early response go on.
        self._close_turn()

    def _close_turn(self) -> None:
        if self._pause:
            self._drop_pause()
        if self._turn:
            self._turn.close()
        self._turn, self.turn_id = None, new_id("item")
        self._reserve(0)
