"""One Realtime session: its settings, and the handling of each event that the client sends."""

from collections.abc import Sequence

from tutti.errors import TuttiError, quoted
from tutti_gateway.api.encoding import Json, warnings_json
from tutti_gateway.api.realtime.conversation import Conversation
from tutti_gateway.api.realtime.event_sender import EventSender, new_id
from tutti_gateway.api.realtime.items import read_item
from tutti_gateway.api.realtime.options import check_update, default_options
from tutti_gateway.api.realtime.responder import Responder
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.realtime.turns.user_turns import UserTurns
from tutti_gateway.api.schemas import realtime
from tutti_gateway.api.schemas.base import validated
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.parsing import parse_body
from tutti_gateway.media.fetch import decode_base64


class Session:
    def __init__(self, tasks: SessionTasks, sender: EventSender, settings: Sequence[Json] = ()) -> None:
        """`settings` are applied in order, each like the `session` of a `session.update`."""
        self.id = new_id("sess")
        self._tasks, self._sender = tasks, sender
        self._options = default_options(tasks)
        self._conversation = Conversation(sender)
        self._responder = Responder(tasks, sender, self._conversation, self._options)
        self._turns = UserTurns(tasks, sender, self._conversation, self._responder, self._options)
        for session in settings:
            update = {"type": "session.update", "session": session}
            self._apply(validated(realtime.SessionUpdate.model_validate, update).session)
        sender.send("session.created", session=self.json())

    def json(self) -> Json:
        return self._options.session_json(self._tasks.model.name) | {"id": self.id}

    async def handle(self, message: bytes) -> None:
        """An event that is refused changes nothing."""
        event_id = None
        try:
            body = parse_body(message)
            event_id = validated(realtime.EventId.model_validate, body).event_id
            await self._dispatch(validated(realtime.CLIENT_EVENT.validate_python, body), event_id)
        except Exception as error:
            self._sender.send_error(self._tasks.explained(error), event_id)

    async def hear(self, pcm: bytes) -> None:
        """Takes a moment of audio from a media track, which is PCM whatever the session's format."""
        await self._turns.hear(pcm)

    async def finish(self) -> None:
        """Waits for the reply and the transcripts that are in progress."""
        if response := self._responder.response:
            await response.ended.wait()
        await self._turns.transcripts.wait_until_sent()

    async def _dispatch(self, event: realtime.ClientEvent, event_id: str | None) -> None:
        turns, responder = self._turns, self._responder
        match event.type:
            case "input_audio_buffer.append":
                await turns.append(decode_base64(event.audio, "audio"), event_id)
            case "input_audio_buffer.commit":
                turns.commit()
            case "input_audio_buffer.clear":
                turns.clear()
            case "session.update":
                self._apply(event.session)
                warnings = warnings_json(self._options.warnings())
                self._sender.send("session.updated", session=self.json(), **warnings)
            case "output_audio_buffer.clear":
                responder.clear_output(turns.may_be_speaking)
            case "conversation.item.create":
                self._create_item(event)
            case "conversation.item.retrieve":
                self._conversation.retrieve(event.item_id, event_id)
            case "conversation.item.truncate":
                item = self._conversation.find(event.item_id)
                responder.truncate(item, event.audio_end_ms, turns.may_be_speaking)
            case "conversation.item.delete":
                responder.delete(self._conversation.find(event.item_id))
            case "response.create":
                responder.create(event.response, event_id)
            case "response.cancel":
                responder.cancel(event.response_id)

    def _apply(self, update: realtime.SessionConfig) -> None:
        options = self._options.after(update)
        if options.type != self._options.type:
            self._responder.check_idle()
        self._tasks.task = options.task
        try:
            check_update(update, "session", self._tasks)
        except TuttiError:
            self._tasks.task = self._options.task
            raise
        self._options = self._responder.options = options
        self._turns.configure(options)

    def _create_item(self, event: realtime.ItemCreate) -> None:
        item = read_item(event.item, "item", self._options.audio.input, self._tasks)
        if item.id == self._turns.turn_id:
            raise invalid("item.id", f"{quoted(item.id)} is the open turn's. Give another, or none.")
        self._conversation.check(item)
        self._conversation.add(item, event.previous_item_id)
        self._conversation.finish(item)
        self._turns.transcripts.add_item(item)
