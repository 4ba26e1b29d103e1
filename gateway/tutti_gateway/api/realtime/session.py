"""One conversation: what each of the client's events does, and what a turn's start, pause and end do."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tutti.errors import InvalidRequestError, TooLargeError, TuttiError, quoted
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti_gateway.api.realtime.audio_formats import Decoder, seconds_in
from tutti_gateway.api.realtime.conversation import Conversation
from tutti_gateway.api.realtime.early_response import EarlyResponse
from tutti_gateway.api.realtime.event_sender import EventSender, new_id
from tutti_gateway.api.realtime.input_audio_buffer import InputAudioBuffer, SpeechStarted, SpeechStopped
from tutti_gateway.api.realtime.items import Item, check_takes, read_item
from tutti_gateway.api.realtime.options import Options, default_options, for_response, for_session
from tutti_gateway.api.realtime.playback_position import PlaybackPosition
from tutti_gateway.api.realtime.response import Response
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.realtime.user_audio import AudioClip
from tutti_gateway.api.rest.exchange import Json, error_json
from tutti_gateway.api.rest.fields import Fields, invalid, typed
from tutti_gateway.media.fetch import decode_base64

MAX_APPEND_BYTES = 15 << 20
_APPEND = "input_audio_buffer.append"
# A long append is judged in steps, so that it holds no thread for long.
_STEP_BYTES = 24_000
# Time for the `response.create` that follows a commit to arrive.
_CREATE_SECONDS = 0.1


@dataclass(frozen=True)
class _Pause:
    """The turn as it will be if the speaker does not go on."""

    stop: SpeechStopped
    item: Item


class Session:
    def __init__(self, tasks: SessionTasks, sender: EventSender) -> None:
        self.id = new_id("sess")
        self.response: Response | None = None
        self._tasks, self._sender, self._stages = tasks, sender, tasks.gateway.stages
        self._options = default_options(self._stages)
        self._conversation = Conversation(sender)
        self._decoder = Decoder(self._options.input_format)
        self._input_buffer = InputAudioBuffer()
        self._input_buffer.set_turn_detection(self._options.turn_detection)
        self._turn_id = new_id("item")
        self._pause: _Pause | None = None
        self._early_response: EarlyResponse | None = None
        # A turn ended during a reply that it was not to interrupt.
        self._owes_response = False
        # By item id, the replies that the client may not have played out. A tool's call makes two in a row.
        self._playing: dict[str, PlaybackPosition] = {}
        self._event_id: str | None = None
        self._handlers: dict[str, Callable[[Fields], None]] = {
            "session.update": self._update,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
            "conversation.item.create": self._create_item,
            "conversation.item.retrieve": self._retrieve_item,
            "conversation.item.truncate": self._truncate_item,
            "conversation.item.delete": self._delete_item,
            "response.create": self._create_response,
            "response.cancel": self._cancel_response,
        }
        self._show("session.created")

    async def handle(self, message: bytes) -> None:
        """An event that is refused changes nothing."""
        self._event_id = None
        try:
            event = Fields.of_body(message)
            self._event_id = event.get("event_id", str)
            kind = event.choice("type", (_APPEND, *self._handlers)) or event.require("type", str)
            if kind == _APPEND:
                await self._append(event)
            else:
                self._handlers[kind](event)
        except Exception as error:
            self._sender.send_error(self._tasks.explained(error), self._event_id)

    def _show(self, kind: str) -> None:
        about = {"id": self.id, "object": "realtime.session", "type": "realtime"}
        model = self._stages.known("thinker").model
        self._sender.send(kind, session={**about, "model": model, **self._options.session_json()})

    def _update(self, event: Fields) -> None:
        session = Fields(event.require("session", dict), "session")
        event.finish()
        self._options = for_session(self._options, session, self._stages)
        if self._decoder.name != self._options.input_format:
            self._decoder = Decoder(self._options.input_format)
        self._input_buffer.set_turn_detection(self._options.turn_detection)
        self._drop_pause()
        self._show("session.updated")

    async def _append(self, event: Fields) -> None:
        data = decode_base64(event.require("audio", str), "audio")
        event.finish()
        if len(data) > MAX_APPEND_BYTES:
            problem = f"One append holds at most {MAX_APPEND_BYTES >> 20} MiB of audio. Send it in pieces."
            raise TooLargeError(problem, param="audio", code="request_too_large")
        check_takes(MODALITY_AUDIO, self._tasks, "audio")
        self._input_buffer.check_room(seconds_in(data, self._decoder.name))
        for start in range(0, len(data), _STEP_BYTES):
            pcm = self._decoder.decode(data[start : start + _STEP_BYTES])
            for mark in await asyncio.to_thread(self._input_buffer.add, pcm):
                if isinstance(mark, SpeechStarted):
                    self._start_turn(mark)
                else:
                    self._end_turn(mark)
        self._work_ahead()

    def _start_turn(self, mark: SpeechStarted) -> None:
        self._turn_id = new_id("item")
        self._sender.send(
            "input_audio_buffer.speech_started", audio_start_ms=mark.at_ms, item_id=self._turn_id
        )
        if self._options.turn_detection and self._options.turn_detection.interrupt_response:
            self._barge_in()

    def _barge_in(self) -> None:
        """Speech is made faster than it is played, so a reply that is done may still be cut short."""
        self._owes_response = False
        if self.response and self.response.conversation:
            self.response.cancel("turn_detected")
        playing, self._playing = self._playing, {}
        for item_id, playback in playing.items():
            played = playback.seconds_played()
            if self._conversation.holds(item_id) and (played < playback.seconds or not playback.is_whole):
                self._conversation.truncate(item_id, round(played * 1000))

    def _work_ahead(self) -> None:
        """Hears and answers during the silence that may end the turn."""
        if (stop := self._input_buffer.pause) is None:
            self._drop_pause()
            return
        items = [*self._conversation.items, self._item_at(stop)]
        rule = self._options.turn_detection
        if rule and rule.create_response and not self.response:
            self._early_response = self._response_for(self._options, items)

    def _item_at(self, stop: SpeechStopped) -> Item:
        if self._pause is None or self._pause.stop is not stop:
            self._drop_pause()
            self._pause = _Pause(stop, self._turn_item(stop.pcm))
        return self._pause.item

    def _turn_item(self, pcm: bytes) -> Item:
        clip = AudioClip(pcm, self._tasks, self._options.transcription)
        if clip.is_sent_as_text:
            clip.transcribe()
        return Item(self._turn_id, "user", (clip,))

    def _drop_pause(self) -> None:
        if self._early_response:
            self._early_response.discard()
        for _, clip in self._pause.item.clips if self._pause else ():
            clip.discard()
        self._pause = self._early_response = None

    def _response_for(self, options: Options, items: list[Item]) -> EarlyResponse:
        """The one that was begun early, if nothing has changed since."""
        early, self._early_response = self._early_response, None
        if early and early.answers(options, items):
            return early
        if early:
            early.discard()
        return EarlyResponse(self._tasks, options, items)

    def _end_turn(self, stop: SpeechStopped) -> None:
        self._sender.send("input_audio_buffer.speech_stopped", audio_end_ms=stop.at_ms, item_id=self._turn_id)
        try:
            self._conversation.check_room(len(stop.pcm))
        except TuttiError as error:
            self._sender.send_error(error, self._event_id)
            return
        item = self._item_at(stop)
        self._pause = None
        self._add_turn(item)
        if self._options.turn_detection and self._options.turn_detection.create_response:
            self._owes_response = True
            self._respond_if_owed()

    def _commit(self, event: Fields) -> None:
        event.finish()
        self._conversation.check_room()
        pcm = self._input_buffer.commit()
        self._drop_pause()
        self._add_turn(self._turn_item(pcm))

    def _clear(self, event: Fields) -> None:
        event.finish()
        self._input_buffer.clear()
        self._decoder = Decoder(self._options.input_format)
        self._drop_pause()
        self._sender.send("input_audio_buffer.cleared")

    def _add_turn(self, item: Item) -> None:
        self._turn_id = new_id("item")
        previous = self._conversation.last_id
        self._sender.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        self._add(item)

    def _add(self, item: Item, after: str | None = None) -> None:
        self._conversation.add(item, after)
        self._conversation.finish(item)
        for index, clip in item.clips:
            if clip.hints:
                self._tasks.start(self._tell_transcript(item.id, index, clip))

    async def _tell_transcript(self, item_id: str, index: int, clip: AudioClip) -> None:
        if not clip.is_sent_as_text:
            # The reply does not need the transcript, so it goes first.
            await asyncio.sleep(_CREATE_SECONDS)
            if self.response:
                await self.response.output_started.wait()
        kind, place = (
            "conversation.item.input_audio_transcription",
            {"item_id": item_id, "content_index": index},
        )
        failure = await asyncio.shield(clip.transcribe()) if self._conversation.holds_clip(clip) else None
        if not self._conversation.holds_clip(clip):
            return
        if failure:
            self._sender.send(f"{kind}.failed", **place, **error_json(failure))
            return
        self._sender.send(f"{kind}.delta", **place, delta=clip.transcript)
        usage = {"type": "duration", "seconds": clip.seconds}
        self._sender.send(f"{kind}.completed", **place, transcript=clip.transcript, usage=usage)

    def _create_item(self, event: Fields) -> None:
        item = read_item(Fields(event.require("item", dict), "item"), self._options, self._tasks)
        after = event.get("previous_item_id", str)
        event.finish()
        if item.id == self._turn_id:
            raise invalid("item.id", f"{quoted(item.id)} is the open turn's. Give another, or none.")
        self._conversation.check(item)
        self._add(item, after)

    def _named_item(self, event: Fields) -> Item:
        item = self._conversation.find(event.require("item_id", str))
        event.finish()
        return item

    def _retrieve_item(self, event: Fields) -> None:
        self._sender.send("conversation.item.retrieved", item=self._named_item(event).json())

    def _truncate_item(self, event: Fields) -> None:
        event.integer("content_index", high=0)
        ms = event.integer("audio_end_ms")
        ms = event.require("audio_end_ms", int) if ms is None else ms
        item = self._named_item(event)
        if not item.playback:
            raise invalid("item_id", "names an item with no speech. Only a spoken reply can be truncated.")
        # One more, for a client that rounds up.
        if ms > (length := round(item.playback.seconds * 1000)) + 1:
            raise invalid("audio_end_ms", f"is {ms}, but the item has only {length} ms of speech.")
        with self._editing(item):
            self._playing.clear()  # The client has stopped its player, and knows best what was heard.
            self._conversation.truncate(item.id, ms)

    def _delete_item(self, event: Fields) -> None:
        item = self._named_item(event)
        with self._editing(item):
            self._playing.pop(item.id, None)
            self._conversation.delete(item.id)
            if self._early_response:
                self._early_response.discard()
                self._early_response = None
            # A reply that has been asked for still needs the words.
            if not (self.response and self.response.answers(item)):
                for _, clip in item.clips:
                    clip.discard()

    @contextlib.contextmanager
    def _editing(self, item: Item) -> Iterator[None]:
        """Stops the reply that writes the item. A turn that waited for it is answered after the edit."""
        is_owed, self._owes_response = self._owes_response, False
        if self.response and self.response.message is item:
            self.response.cancel("client_cancelled")
        yield
        self._owes_response = is_owed
        self._respond_if_owed()

    def _create_response(self, event: Fields) -> None:
        asked = event.child("response")
        event.finish()
        options = for_response(self._options, asked, self._stages)
        is_in_band = asked.choice("conversation", ("auto", "none")) != "none"
        metadata = _metadata(asked)
        has_input = asked.holds("input")
        items = [self._input_item(Fields(*item)) for item in asked.items("input")]
        asked.finish()
        if self.response:
            raise InvalidRequestError(
                f"The response {self.response.id} is in progress. Wait for response.done, or cancel it.",
                code="conversation_already_has_active_response",
            )
        self._conversation.check_room()
        early = self._response_for(options, items if has_input else self._conversation.items)
        self._respond(early, self._conversation if is_in_band else None, metadata, self._event_id)

    def _respond(
        self,
        early: EarlyResponse,
        conversation: Conversation | None,
        metadata: Json | None = None,
        event_id: str | None = None,
    ) -> None:
        self._playing = {key: x for key, x in self._playing.items() if x.seconds_played() < x.seconds}
        # A client that cancels a reply stops playing it, so nothing waits behind one that is not whole.
        free_at = max((x.played_out_at for x in self._playing.values() if x.is_whole), default=0.0)
        self.response = Response(
            early, self._tasks, self._sender, conversation, self._on_response_end, metadata, event_id, free_at
        )

    def _input_item(self, fields: Fields) -> Item:
        if fields.holds("id") and not any(map(fields.holds, ("content", "arguments", "output"))):
            fields.choice("type", ("item_reference",))
            item = self._conversation.find(fields.text("id"), fields.param("id"))
            fields.finish()
            return item
        return read_item(fields, self._options, self._tasks)

    def _cancel_response(self, event: Fields) -> None:
        named = event.text("response_id")
        event.finish()
        if not self.response or named not in ("", self.response.id):
            raise InvalidRequestError("No such response is in progress.", code="response_cancel_not_active")
        self.response.cancel("client_cancelled")

    def _on_response_end(self) -> None:
        message = self.response.message if self.response and self.response.conversation else None
        if message and message.playback:
            self._playing[message.id] = message.playback
        self.response = None
        self._respond_if_owed()

    def _respond_if_owed(self) -> None:
        if self._owes_response and not self.response:
            self._owes_response = False
            self._respond(self._response_for(self._options, self._conversation.items), self._conversation)


def _metadata(response: Fields) -> Json | None:
    metadata = response.get("metadata", dict)
    for value in (metadata or {}).values():
        typed(value, str, "Each value of response.metadata")
    return metadata
