"""What every transport does with a session: opens it with the client's settings, and ends it in a drain."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from starlette.requests import HTTPConnection

from tutti.errors import UnavailableError, quoted
from tutti.shutdown import DRAINING
from tutti_gateway.api.encoding import Json
from tutti_gateway.api.realtime.event_sender import EventSender
from tutti_gateway.api.realtime.options import served_name
from tutti_gateway.api.realtime.session import Session
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.gateway import Gateway
from tutti_gateway.security.auth import CLIENT_SECRET

# While more than this is unsent, the client's events are not read.
_UNSENT_BYTES = 8 << 20


@dataclass(frozen=True)
class OpenSession:
    session: Session
    sender: EventSender
    tasks: SessionTasks

    async def handle(self, message: bytes) -> None:
        await self.session.handle(message)
        await self.sender.drain_to(_UNSENT_BYTES)

    async def until_drained(self) -> None:
        """Returns once the gateway is shutting down, and the work in progress is over."""
        await self.tasks.gateway.shutdown.begun.wait()
        await self.session.finish()
        if self.sender.track:
            await self.sender.track.wait_until_played()

    async def announce_shutdown(self) -> None:
        problem = "The gateway is shutting down. Connect again."
        self.sender.send_error(UnavailableError(problem, code=DRAINING))
        await self.sender.drain_to(0)


@contextlib.asynccontextmanager
async def open_session(
    gateway: Gateway, request_id: str, client: HTTPConnection, asked: Json, has_track: bool = False
) -> AsyncIterator[OpenSession]:
    """The settings are those of the client secret, if there is one, and then `asked`."""
    secret, query = client.scope["state"][CLIENT_SECRET], client.query_params
    if "call_id" in query:
        problem = "is not supported. Send a call's events on its data channel."
        raise invalid("call_id", problem, "unsupported_parameter")
    intent = {"type": "transcription"} if query.get("intent") == "transcription" else None
    settings = [x for x in (intent, secret and secret.session, asked) if x]
    names = [x for x in (*(x.get("model") for x in settings), query.get("model")) if x and isinstance(x, str)]
    # The first name decides, so that a client cannot leave the model that its secret is for.
    first, *others = [served_name(name, gateway.models) for name in names] or [""]
    tasks, sender = SessionTasks(gateway, request_id, first, client.headers), EventSender(has_track)
    _check_same_model(others, tasks)
    tasks.model.choose(["thinker"])
    try:
        yield OpenSession(Session(tasks, sender, settings), sender, tasks)
    finally:
        await tasks.cancel_all()


def _check_same_model(names: Sequence[str], tasks: SessionTasks) -> None:
    for name in filter(None, names):
        if tasks.gateway.models.find(name, tasks.task).name != (own := tasks.model.name):
            raise invalid("model", f"is {quoted(name)}, but the session is for {own}. Leave it out.")
