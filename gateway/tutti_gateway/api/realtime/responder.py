"""The assistant's side of a session: starts each response, and stops it when the user interrupts."""

import contextlib
from collections.abc import Iterator

from tutti.errors import InvalidRequestError
from tutti_gateway.api.realtime.audio.playback_position import PlaybackPosition
from tutti_gateway.api.realtime.conversation import Conversation
from tutti_gateway.api.realtime.early_response import EarlyResponse
from tutti_gateway.api.realtime.event_sender import EventSender
from tutti_gateway.api.realtime.items import Item, read_item
from tutti_gateway.api.realtime.options import Options, check_update
from tutti_gateway.api.realtime.response import Response
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.schemas import realtime
from tutti_gateway.api.schemas.errors import invalid


class Responder:
    def __init__(
        self, tasks: SessionTasks, sender: EventSender, conversation: Conversation, options: Options
    ) -> None:
        self.options = options
        self.response: Response | None = None
        # The user's turn has cut the last reply short.
        self.was_interrupted = False
        self._tasks, self._sender, self._conversation = tasks, sender, conversation
        self._early_response: EarlyResponse | None = None
        # A turn ended during a reply that it may not interrupt, and waits for its own reply.
        self._is_pending = False
        # By item id, the replies that the client may still be playing. A tool call gives two in sequence.
        self._playing: dict[str, PlaybackPosition] = {}

    def is_replying(self) -> bool:
        """Whether a reply is being made, or the client should still be playing one."""
        return bool(self.response) or any(x.seconds_played() < x.seconds for x in self._playing.values())

    def prepare(self, turn: Item) -> None:
        """Starts the early response to a turn that may have ended."""
        if self.options.answers_turns and not self.response:
            self._early_response = self._response_for(self.options, [*self._conversation.items, turn])

    def discard_prepared(self) -> None:
        if self._early_response:
            self._early_response.discard()
        self._early_response = None

    def answer_turn(self) -> None:
        if self.options.answers_turns:
            self._is_pending = True
            self._respond_if_pending()

    def create(self, asked: realtime.ResponseConfig, event_id: str | None) -> None:
        if self.options.type == "transcription":
            problem = 'needs a session of type "realtime". This one only transcribes.'
            raise invalid("type", f"response.create {problem}")
        check_update(asked, "response", self._tasks)
        items = [self._input_item(x, f"response.input[{n}]") for n, x in enumerate(asked.input or ())]
        self.check_idle()
        self._conversation.check_room()
        self._respond(asked, self._conversation.items if asked.input is None else items, event_id)

    def check_idle(self) -> None:
        if self.response:
            raise InvalidRequestError(
                f"The response {self.response.id} is in progress. Wait for response.done, or cancel it.",
                code="conversation_already_has_active_response",
            )

    def cancel(self, named: str) -> None:
        if not self.response or named not in ("", self.response.id):
            # LiveKit ignores this error by its first words.
            problem = "Cancellation failed: no such response is in progress."
            raise InvalidRequestError(problem, code="response_cancel_not_active")
        self.response.cancel("client_cancelled")

    def barge_in(self) -> None:
        self.was_interrupted |= self._stop("turn_detected")

    def clear_output(self, is_for_turn: bool) -> None:
        """`is_for_turn` says that the client stops the reply because the user speaks."""
        if not self._sender.track:
            problem = "is only for WebRTC calls. Stop your player, and send conversation.item.truncate."
            raise invalid("type", f"output_audio_buffer.clear {problem}")
        self.was_interrupted |= self._stop("client_cancelled") and is_for_turn
        if self.response:  # An out-of-band response plays on the same track.
            self.response.cancel("client_cancelled")

    def truncate(self, item: Item, ms: int, is_for_turn: bool) -> None:
        if not item.playback:
            raise invalid("item_id", "names an item with no speech. Only a spoken reply can be truncated.")
        # Allow 1 ms more, for a client that rounds up.
        if ms > (length := round(item.playback.seconds * 1000)) + 1:
            raise invalid("audio_end_ms", f"is {ms}, but the item has only {length} ms of speech.")
        with self._editing(item):
            self._playing.clear()  # The client has stopped its player, and knows best what was heard.
            if self._sender.track:
                self._sender.track.clear()
            self.was_interrupted |= self._conversation.truncate(item.id, ms) and is_for_turn

    def delete(self, item: Item) -> None:
        with self._editing(item):
            self._playing.pop(item.id, None)
            self._conversation.delete(item.id)
            self.discard_prepared()
            # A reply that has been asked for still needs the words.
            if not (self.response and self.response.answers(item)):
                for _, clip in item.clips:
                    clip.discard()

    def _stop(self, reason: str) -> bool:
        """Whether words were lost. A reply that is done may still be playing, so it is cut short too."""
        self._is_pending = is_cut = False
        if self.response and self.response.conversation:
            self.response.cancel(reason)
            is_cut = True
        if self._sender.track:
            self._sender.track.clear()
        playing, self._playing = self._playing, {}
        for item_id, playback in playing.items():
            played = playback.seconds_played()
            if self._conversation.holds(item_id) and (played < playback.seconds or not playback.is_whole):
                is_cut |= self._conversation.truncate(item_id, round(played * 1000))
        return is_cut

    @contextlib.contextmanager
    def _editing(self, item: Item) -> Iterator[None]:
        """Stops the reply that writes the item. A turn that waited for it is answered after the edit."""
        was_pending, self._is_pending = self._is_pending, False
        if self.response and self.response.message is item:
            self.response.cancel("client_cancelled")
        yield
        self._is_pending = was_pending
        self._respond_if_pending()

    def _input_item(self, given: realtime.InputItem, path: str) -> Item:
        if given.type == "item_reference":
            return self._conversation.find(given.id, f"{path}.id")
        return read_item(given, path, self.options.audio.input, self._tasks)

    def _response_for(self, options: Options, items: list[Item]) -> EarlyResponse:
        """Reuses the early response, if nothing has changed since it started."""
        early, self._early_response = self._early_response, None
        if early and early.answers(options, items):
            return early
        if early:
            early.discard()
        return EarlyResponse(self._tasks, options, items)

    def _respond(self, asked: realtime.ResponseConfig, items: list[Item], event_id: str | None) -> None:
        early = self._response_for(self.options.for_response(asked, bool(items)), items).claimed()
        history = None if asked.conversation == "none" else self._conversation
        self.was_interrupted &= history is None
        self._playing = {key: x for key, x in self._playing.items() if x.seconds_played() < x.seconds}
        # A client that cancels a reply stops playing it, so only complete replies delay this one.
        free_at = max((x.played_out_at for x in self._playing.values() if x.is_whole), default=0.0)
        self.response = Response(
            early, self._tasks, self._sender, history, self._on_end, asked.metadata, event_id, free_at
        )

    def _on_end(self) -> None:
        message = self.response.message if self.response and self.response.conversation else None
        if message and message.playback:
            self._playing[message.id] = message.playback
        self.response = None
        self._respond_if_pending()

    def _respond_if_pending(self) -> None:
        if self._is_pending and not self.response:
            self._is_pending = False
            self._respond(realtime.ResponseConfig(), self._conversation.items, event_id=None)
