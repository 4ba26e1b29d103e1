"""One conversation: handles the client's events, and the start, pause and end of each turn."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tutti.errors import InvalidRequestError, TooLargeError, TuttiError, quoted
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti_gateway.api.encoding import Json, error_json, warnings_json
from tutti_gateway.api.realtime.audio.formats import Decoder, seconds_in, seconds_of
from tutti_gateway.api.realtime.audio.input_buffer import InputAudioBuffer, SpeechStarted, SpeechStopped
from tutti_gateway.api.realtime.audio.playback_position import PlaybackPosition
from tutti_gateway.api.realtime.audio.user_audio import AudioClip
from tutti_gateway.api.realtime.conversation import Conversation
from tutti_gateway.api.realtime.early_response import EarlyResponse
from tutti_gateway.api.realtime.event_sender import EventSender, new_id
from tutti_gateway.api.realtime.items import Item, check_modality, read_item
from tutti_gateway.api.realtime.options import Options, check_update, default_options
from tutti_gateway.api.realtime.response import Response
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.schemas import realtime
from tutti_gateway.api.schemas.base import validated
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.fields import ignored_hints
from tutti_gateway.api.schemas.parsing import parse_body
from tutti_gateway.media.fetch import decode_base64

MAX_APPEND_BYTES = 15 << 20
# A long append goes through VAD in steps, so that it holds no thread for long.
_STEP_BYTES = 24_000
# Time for the `response.create` that follows a commit to arrive.
_CREATE_SECONDS = 0.1


@dataclass(frozen=True)
class _Pause:
    """The turn as it will be if the speaker does not go on."""

    stop: SpeechStopped
    item: Item


class Session:
    def __init__(self, tasks: SessionTasks, sender: EventSender, settings: Sequence[Json] = ()) -> None:
        """`settings` are applied in order, each like the `session` of a `session.update`."""
        self.id = new_id("sess")
        self.response: Response | None = None
        self._tasks, self._sender = tasks, sender
        self._options = default_options(tasks.model)
        self._conversation = Conversation(sender)
        self._decoder = Decoder(self._input.format.type)
        self._input_buffer = InputAudioBuffer(self._input.turn_detection)
        self._turn_id = new_id("item")
        self._pause: _Pause | None = None
        self._early_response: EarlyResponse | None = None
        # A turn ended during a reply that it may not interrupt, and waits for its own reply.
        self._response_pending = False
        # By item id, the replies that the client may still be playing. A tool call gives two in sequence.
        self._playing: dict[str, PlaybackPosition] = {}
        self._event_id: str | None = None
        for session in settings:
            update = {"type": "session.update", "session": session}
            self._apply(validated(realtime.SessionUpdate.model_validate, update).session)
        sender.send("session.created", session=self.json())

    @property
    def _input(self) -> realtime.AudioInput:
        return self._options.audio.input

    async def handle(self, message: bytes) -> None:
        """An event that is refused changes nothing."""
        self._event_id = None
        try:
            body = parse_body(message)
            self._event_id = validated(realtime.EventId.model_validate, body).event_id
            await self._dispatch(validated(realtime.CLIENT_EVENT.validate_python, body))
        except Exception as error:
            self._sender.send_error(self._tasks.explained(error), self._event_id)

    async def _dispatch(self, event: realtime.ClientEvent) -> None:
        match event.type:
            case "input_audio_buffer.append":
                await self._append(decode_base64(event.audio, "audio"))
            case "input_audio_buffer.commit":
                self._commit()
            case "input_audio_buffer.clear":
                self._clear()
            case "session.update":
                self._apply(event.session)
                self._sender.send(
                    "session.updated", session=self.json(), **warnings_json(ignored_hints(self._options))
                )
            case "output_audio_buffer.clear":
                self._clear_output()
            case "conversation.item.create":
                self._create_item(event)
            case "conversation.item.retrieve":
                self._conversation.retrieve(event.item_id)
            case "conversation.item.truncate":
                self._truncate_item(self._conversation.find(event.item_id), event.audio_end_ms)
            case "conversation.item.delete":
                self._delete_item(self._conversation.find(event.item_id))
            case "response.create":
                self._create_response(event.response)
            case "response.cancel":
                self._cancel_response(event.response_id)

    def json(self) -> Json:
        about = {"id": self.id, "object": "realtime.session", "model": self._tasks.model.name}
        return self._options.session_json() | about

    def _apply(self, session: realtime.SessionConfig) -> None:
        check_update(session, "session", self._tasks)
        self._options = self._options.updated(session)
        if self._decoder.name != self._input.format.type:
            self._decoder = Decoder(self._input.format.type)
        self._input_buffer.set_turn_detection(self._input.turn_detection)
        self._drop_pause()

    async def _append(self, data: bytes) -> None:
        if len(data) > MAX_APPEND_BYTES:
            problem = f"One append holds at most {MAX_APPEND_BYTES >> 20} MiB of audio. Send it in pieces."
            raise TooLargeError(problem, param="audio", code="request_too_large")
        check_modality(MODALITY_AUDIO, self._tasks, "audio")
        self._input_buffer.check_room(seconds_in(data, self._decoder.name))
        for start in range(0, len(data), _STEP_BYTES):
            await self._add_audio(self._decoder.decode(data[start : start + _STEP_BYTES]))
        self._start_early_response()

    async def hear(self, pcm: bytes) -> None:
        """Takes a moment of audio from a media track, which is PCM whatever the session's format."""
        check_modality(MODALITY_AUDIO, self._tasks, "audio")
        self._input_buffer.check_room(seconds_of(pcm))
        await self._add_audio(pcm)
        self._start_early_response()

    async def _add_audio(self, pcm: bytes) -> None:
        for mark in await asyncio.to_thread(self._input_buffer.add, pcm, self._is_replying()):
            if isinstance(mark, SpeechStarted):
                self._start_turn(mark)
            else:
                self._end_turn(mark)

    def _is_replying(self) -> bool:
        """Whether a reply is being made, or the client should still be playing one."""
        return bool(self.response) or any(x.seconds_played() < x.seconds for x in self._playing.values())

    def _start_turn(self, mark: SpeechStarted) -> None:
        self._turn_id = new_id("item")
        self._sender.send(
            "input_audio_buffer.speech_started", audio_start_ms=mark.at_ms, item_id=self._turn_id
        )
        if self._input.turn_detection and self._input.turn_detection.interrupt_response:
            self._barge_in()

    def _clear_output(self) -> None:
        if not self._sender.track:
            problem = "is only for WebRTC calls. Stop your player, and send conversation.item.truncate."
            raise invalid("type", f"output_audio_buffer.clear {problem}")
        if self.response:
            self._response_pending = False
            self.response.cancel("client_cancelled")
        self._barge_in()

    def _barge_in(self) -> None:
        """Speech is made faster than it is played, so a reply that is done may still be cut short."""
        self._response_pending = False
        if self.response and self.response.conversation:
            self.response.cancel("turn_detected")
        if self._sender.track:
            self._sender.track.clear()
        playing, self._playing = self._playing, {}
        for item_id, playback in playing.items():
            played = playback.seconds_played()
            if self._conversation.holds(item_id) and (played < playback.seconds or not playback.is_whole):
                self._conversation.truncate(item_id, round(played * 1000))

    def _start_early_response(self) -> None:
        """Transcribes and answers during the silence that may end the turn."""
        if (stop := self._input_buffer.pause) is None:
            self._drop_pause()
            return
        items = [*self._conversation.items, self._item_at(stop)]
        rule = self._input.turn_detection
        if rule and rule.create_response and not self.response:
            self._early_response = self._response_for(self._options, items)

    def _item_at(self, stop: SpeechStopped) -> Item:
        if self._pause is None or self._pause.stop is not stop:
            self._drop_pause()
            self._pause = _Pause(stop, self._turn_item(stop.pcm))
        return self._pause.item

    def _turn_item(self, pcm: bytes) -> Item:
        clip = AudioClip(pcm, self._tasks, self._input.transcription)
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
        """Reuses the early response, if nothing has changed since it started."""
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
        if self._input.turn_detection and self._input.turn_detection.create_response:
            self._response_pending = True
            self._respond_if_pending()

    def _commit(self) -> None:
        self._conversation.check_room()
        pcm = self._input_buffer.commit()
        self._drop_pause()
        self._add_turn(self._turn_item(pcm))

    def _clear(self) -> None:
        self._input_buffer.clear()
        self._decoder = Decoder(self._input.format.type)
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
                self._tasks.start(self._send_transcript(item.id, index, clip))

    async def _send_transcript(self, item_id: str, index: int, clip: AudioClip) -> None:
        if not clip.is_sent_as_text:
            # The reply does not need the transcript, so it goes first.
            await asyncio.sleep(_CREATE_SECONDS)
            if self.response:
                await self.response.output_started.wait()
        kind = "conversation.item.input_audio_transcription"
        part = {"item_id": item_id, "content_index": index}
        failure = await asyncio.shield(clip.transcribe()) if self._conversation.holds_clip(clip) else None
        if not self._conversation.holds_clip(clip):
            return
        if failure:
            self._sender.send(f"{kind}.failed", **part, **error_json(failure))
            return
        self._sender.send(f"{kind}.delta", **part, delta=clip.transcript)
        usage = {"type": "duration", "seconds": clip.seconds}
        warnings = warnings_json(clip.notices)
        self._sender.send(f"{kind}.completed", **part, transcript=clip.transcript, usage=usage, **warnings)

    def _create_item(self, event: realtime.ItemCreate) -> None:
        item = read_item(event.item, "item", self._input, self._tasks)
        if item.id == self._turn_id:
            raise invalid("item.id", f"{quoted(item.id)} is the open turn's. Give another, or none.")
        self._conversation.check(item)
        self._add(item, event.previous_item_id)

    def _truncate_item(self, item: Item, ms: int) -> None:
        if not item.playback:
            raise invalid("item_id", "names an item with no speech. Only a spoken reply can be truncated.")
        # Allow 1 ms more, for a client that rounds up.
        if ms > (length := round(item.playback.seconds * 1000)) + 1:
            raise invalid("audio_end_ms", f"is {ms}, but the item has only {length} ms of speech.")
        with self._editing(item):
            self._playing.clear()  # The client has stopped its player, and knows best what was heard.
            if self._sender.track:
                self._sender.track.clear()
            self._conversation.truncate(item.id, ms)

    def _delete_item(self, item: Item) -> None:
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
        was_pending, self._response_pending = self._response_pending, False
        if self.response and self.response.message is item:
            self.response.cancel("client_cancelled")
        yield
        self._response_pending = was_pending
        self._respond_if_pending()

    def _create_response(self, asked: realtime.ResponseConfig) -> None:
        check_update(asked, "response", self._tasks)
        items = [self._input_item(x, f"response.input[{n}]") for n, x in enumerate(asked.input or ())]
        if self.response:
            raise InvalidRequestError(
                f"The response {self.response.id} is in progress. Wait for response.done, or cancel it.",
                code="conversation_already_has_active_response",
            )
        self._conversation.check_room()
        self._respond(asked, self._conversation.items if asked.input is None else items, self._event_id)

    def _respond(self, asked: realtime.ResponseConfig, items: list[Item], event_id: str | None) -> None:
        early = self._response_for(self._options.updated(asked), items).claimed()
        history = None if asked.conversation == "none" else self._conversation
        self._playing = {key: x for key, x in self._playing.items() if x.seconds_played() < x.seconds}
        # A client that cancels a reply stops playing it, so only complete replies delay this one.
        free_at = max((x.played_out_at for x in self._playing.values() if x.is_whole), default=0.0)
        self.response = Response(
            early,
            self._tasks,
            self._sender,
            history,
            self._on_response_end,
            asked.metadata,
            event_id,
            free_at,
        )

    def _input_item(self, given: realtime.InputItem, path: str) -> Item:
        if given.type == "item_reference":
            return self._conversation.find(given.id, f"{path}.id")
        return read_item(given, path, self._input, self._tasks)

    def _cancel_response(self, named: str) -> None:
        if not self.response or named not in ("", self.response.id):
            # LiveKit ignores this error by its first words.
            problem = "Cancellation failed: no such response is in progress."
            raise InvalidRequestError(problem, code="response_cancel_not_active")
        self.response.cancel("client_cancelled")

    def _on_response_end(self) -> None:
        message = self.response.message if self.response and self.response.conversation else None
        if message and message.playback:
            self._playing[message.id] = message.playback
        self.response = None
        self._respond_if_pending()

    def _respond_if_pending(self) -> None:
        if self._response_pending and not self.response:
            self._response_pending = False
            self._respond(realtime.ResponseConfig(), self._conversation.items, event_id=None)
