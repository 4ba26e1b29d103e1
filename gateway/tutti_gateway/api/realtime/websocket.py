"""The Realtime WebSocket: the checks at its handshake, its read and write tasks, and its shutdown."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from tutti.errors import InvalidRequestError, NotFoundError, TuttiError, UnavailableError, quoted
from tutti.rpc import REQUEST_ID_KEY
from tutti.shutdown import DRAINING
from tutti_gateway.api.encoding import error_response
from tutti_gateway.api.realtime.event_sender import EventSender
from tutti_gateway.api.realtime.options import served_name
from tutti_gateway.api.realtime.session import Session
from tutti_gateway.api.realtime.session_tasks import API_NAME, SessionTasks
from tutti_gateway.gateway import Gateway
from tutti_gateway.pipeline.call import Call
from tutti_gateway.security.auth import check_key
from tutti_gateway.security.connections import refuse_if_excess
from tutti_gateway.security.origins import check_origin

PATH = "/v1/realtime"
# Well above the largest append in base64, so that one just over its limit still gets an `error` event.
MAX_EVENT_BYTES = 32 << 20
MAX_SESSIONS = 1000
# While more than this is unsent, the client's events are not read.
_UNSENT_BYTES = 8 << 20
# A browser cannot set a header on a WebSocket, so OpenAI's clients put the key among the subprotocols.
_KEY_PROTOCOL = "openai-insecure-api-key."
_PROTOCOL = "realtime"
_SERVICE_RESTART = 1012


class RealtimeMiddleware:
    """Handles every WebSocket, and passes other requests to `app`."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway
        self._sessions = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await self._serve(WebSocket(scope, receive, send))
        elif scope["path"] == PATH:
            problem = f"{PATH} is a WebSocket. Connect with ws://, and let any proxy pass `Upgrade` on."
            await error_response(InvalidRequestError(problem, code="bad_method"))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _serve(self, socket: WebSocket) -> None:
        call = Call(socket.headers.get(REQUEST_ID_KEY, ""))
        try:
            with self._gateway.open_request(call, API_NAME, "session"):
                await refuse_if_excess(socket.scope, socket.receive)
                self._check(socket)
                name = served_name(socket.query_params.get("model", ""), self._gateway.models)
                tasks = SessionTasks(self._gateway, call.id, name)
                tasks.model.choose(["thinker"])
                self._sessions += 1
                try:
                    await _run_session(socket, tasks, call.id)
                except* (WebSocketDisconnect, OSError):
                    pass  # The client has left.
                finally:
                    self._sessions -= 1
        except TuttiError as error:
            refusal = error_response(error)
            refusal.headers[REQUEST_ID_KEY] = call.id
            await socket.send_denial_response(refusal)

    def _check(self, socket: WebSocket) -> None:
        check_origin(self._gateway.settings, socket.headers)
        check_key(self._gateway.settings.api_key, _authorization(socket).encode("latin-1"))
        if (path := socket.scope["path"]) != PATH:
            raise NotFoundError(f"There is no WebSocket at {quoted(path)}. Use {PATH}.", code="unknown_url")
        if self._sessions >= MAX_SESSIONS:
            raise UnavailableError(
                f"This gateway has its limit of {MAX_SESSIONS} sessions. Try later, or add a gateway.",
                code="too_many_sessions",
            )


def _authorization(socket: WebSocket) -> str:
    for protocol in socket.scope["subprotocols"]:
        if protocol.startswith(_KEY_PROTOCOL):
            return f"Bearer {protocol.removeprefix(_KEY_PROTOCOL)}"
    return socket.headers.get("authorization", "")


async def _run_session(socket: WebSocket, tasks: SessionTasks, request_id: str) -> None:
    protocol = _PROTOCOL if _PROTOCOL in socket.scope["subprotocols"] else None
    await socket.accept(protocol, [(REQUEST_ID_KEY.encode(), request_id.encode())])
    sender = EventSender()
    session = Session(tasks, sender)
    try:
        async with asyncio.TaskGroup() as group:
            writer = group.create_task(sender.deliver(socket.send_text))
            reader = group.create_task(_read(socket, session, sender))
            await tasks.gateway.shutdown.begun.wait()
            if session.response:
                await session.response.ended.wait()
            reader.cancel()
            sender.send_error(UnavailableError("The gateway is shutting down. Connect again.", code=DRAINING))
            await sender.drain_to(0)
            writer.cancel()
        await socket.close(_SERVICE_RESTART)
    finally:
        await tasks.cancel_all()


async def _read(socket: WebSocket, session: Session, sender: EventSender) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        await session.handle(message.get("bytes") or (message.get("text") or "").encode())
        await sender.drain_to(_UNSENT_BYTES)
    raise WebSocketDisconnect(message["code"])
