"""The checks at every WebSocket's handshake, and the choice of its handler."""

from collections.abc import Awaitable, Callable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from tutti.errors import InvalidRequestError, NotFoundError, TuttiError, quoted
from tutti.rpc import REQUEST_ID_KEY
from tutti_gateway.api.encoding import error_response
from tutti_gateway.gateway import Gateway
from tutti_gateway.pipeline.call import Call
from tutti_gateway.security.auth import CLIENT_SECRET, REALTIME_PATH, check_key
from tutti_gateway.security.connections import AUTHORIZATION, SessionLimit, refuse_if_excess
from tutti_gateway.security.origins import check_origin

# Well above Realtime's largest append in base64, so that one just over its limit still gets an `error` event.
MAX_EVENT_BYTES = 32 << 20
SERVICE_RESTART = 1012
_PROTOCOL = "realtime"

# It calls `accept`. Until then, it may raise a TuttiError to refuse the handshake.
Handler = Callable[[Gateway, WebSocket, Call], Awaitable[None]]


class WebSocketRouter:
    """Handles every WebSocket, and passes other requests to `app`."""

    def __init__(
        self, app: ASGIApp, gateway: Gateway, limit: SessionLimit, handlers: Mapping[str, Handler]
    ) -> None:
        self._app, self._gateway, self._limit, self._handlers = app, gateway, limit, handlers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await self._serve(WebSocket(scope, receive, send), scope["path"])
        elif (path := scope["path"]) in self._handlers:
            problem = f"{path} is a WebSocket. Connect with ws://, and let any proxy pass `Upgrade` on."
            await error_response(InvalidRequestError(problem, code="bad_method"))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _serve(self, socket: WebSocket, path: str) -> None:
        call = Call(socket.headers.get(REQUEST_ID_KEY, ""), headers=socket.headers)
        try:
            with self._gateway.open_request(call, "realtime" if path == REALTIME_PATH else "rest", "session"):
                await refuse_if_excess(socket.scope, socket.receive)
                self._check(socket, path)
                try:
                    with self._limit.counting():
                        await self._handlers[path](self._gateway, socket, call)
                except* (WebSocketDisconnect, OSError):
                    pass  # The client has left.
        except TuttiError as error:
            refusal = error_response(error)
            refusal.headers[REQUEST_ID_KEY] = call.id
            await socket.send_denial_response(refusal)

    def _check(self, socket: WebSocket, path: str) -> None:
        settings, state = self._gateway.settings, socket.scope["state"]
        check_origin(settings, socket.headers)
        state[CLIENT_SECRET] = check_key(settings.api_key, state.pop(AUTHORIZATION), path)
        if path not in self._handlers:
            problem = f"There is no WebSocket at {quoted(path)}. Use {' or '.join(self._handlers)}."
            raise NotFoundError(problem, code="unknown_url")


async def accept(socket: WebSocket, call: Call) -> None:
    protocol = _PROTOCOL if _PROTOCOL in socket.scope["subprotocols"] else None
    await socket.accept(protocol, [(REQUEST_ID_KEY.encode(), call.id.encode())])


async def receive_message(socket: WebSocket) -> bytes:
    message = await socket.receive()
    if message["type"] != "websocket.receive":
        raise WebSocketDisconnect(message["code"])
    return message.get("bytes") or (message.get("text") or "").encode()
