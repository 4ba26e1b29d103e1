"""Realtime's HTTP routes: client secrets, and the start and end of a WebRTC call."""

import asyncio
import contextlib
import functools
import importlib
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from python_multipart.exceptions import FormParserError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message

from tutti import logs
from tutti.errors import (
    InvalidRequestError,
    NotFoundError,
    StalledError,
    quoted,
)
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.body import BodyLimit, read_body
from tutti_gateway.api.encoding import Json, json_response, warnings_json
from tutti_gateway.api.realtime.event_sender import new_id
from tutti_gateway.api.realtime.session_tasks import API_NAME
from tutti_gateway.api.realtime.transport.sessions import open_session
from tutti_gateway.api.schemas.client_secrets import ClientSecretRequest
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.parsing import parse_json
from tutti_gateway.gateway import Gateway
from tutti_gateway.pipeline.call import Call
from tutti_gateway.security.auth import CALLS_PATH, CLIENT_SECRET, REALTIME_PATH
from tutti_gateway.security.client_secrets import ClientSecret
from tutti_gateway.security.connections import SessionLimit

if TYPE_CHECKING:
    from tutti_gateway.api.realtime.transport.ice import MediaPort
    from tutti_gateway.api.realtime.transport.peer import Peer

MAX_BODY_BYTES = 1 << 20
# By default, nginx and Apache refuse a header line of more than 8 KiB.
_PROXY_SAFE_LENGTH = 8000
_LONG_SECRET = Notice(
    code="long_client_secret",
    message="The secret is longer than many proxies allow a header to be. Raise their limit, or send long "
    "instructions and tools with session.update.",
)
_FORM_REMEDY = "Send the offer as application/sdp, or multipart/form-data with `sdp` and `session`."


class RealtimeRoutes:
    def __init__(self, gateway: Gateway, limit: SessionLimit) -> None:
        self._gateway, self._limit = gateway, limit
        self._calls: dict[str, tuple[Peer, ClientSecret | None, asyncio.Task[None]]] = {}
        self._port: MediaPort | None = None
        self._opening = asyncio.Lock()

    def routes(self) -> list[Route]:
        handlers = {
            f"{REALTIME_PATH}/client_secrets": self._create_secret,
            CALLS_PATH: self._create_call,
            f"{CALLS_PATH}/{{call_id}}/hangup": self._hang_up,
        }
        return [Route(path, functools.partial(_answer, x), methods=["POST"]) for path, x in handlers.items()]

    async def aclose(self) -> None:
        for peer, _, _ in self._calls.values():
            peer.hang_up()
        await asyncio.gather(*(task for _, _, task in self._calls.values()))
        if self._port:
            await self._port.close()

    async def _create_secret(self, request: Request) -> Response:
        asked = ClientSecretRequest.from_json(await self._read_body(request) or b"{}")
        # The app's server learns of a bad setting now, and not its user's browser later.
        async with open_session(self._gateway, request.state.call.id, request, asked.session) as opened:
            shown = opened.session.json()
        secret = ClientSecret(int(time.time()) + asked.expires_after.seconds, asked.session)
        value = secret.seal(self._gateway.settings.api_key)
        warnings = warnings_json([_LONG_SECRET] if len(value) > _PROXY_SAFE_LENGTH else [])
        answer = {"value": value, "expires_at": secret.expires_at, "session": shown, **warnings}
        return json_response(answer, headers={"cache-control": "no-store"})

    async def _create_call(self, request: Request) -> Response:
        offer, asked = await _read_offer(request, await self._read_body(request))
        port = await self._media_port()
        from tutti_gateway.api.realtime.transport.peer import Peer

        call, call_id = Call(request.state.call.id, headers=request.headers), new_id("rtc")
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._limit.counting())
            opening = open_session(self._gateway, call.id, request, asked, has_track=True)
            peer = Peer(await stack.enter_async_context(opening), port)
            stack.push_async_callback(peer.close)
            answer = await peer.answer(offer)
            stack.enter_context(self._gateway.open_request(call, API_NAME, "session"))
            task = asyncio.create_task(_run_call(peer, call, stack.pop_all()))
            task.add_done_callback(lambda _: self._calls.pop(call_id))
            self._calls[call_id] = peer, request.scope["state"][CLIENT_SECRET], task
        return Response(answer, 201, {"location": f"{CALLS_PATH}/{call_id}"}, "application/sdp")

    async def _hang_up(self, request: Request) -> Response:
        call_id = request.path_params["call_id"]
        peer, opened_with, task = self._calls.get(call_id, (None, None, None))
        if not (peer and task) or request.scope["state"][CLIENT_SECRET] not in (None, opened_with):
            raise NotFoundError(
                f"There is no call {quoted(call_id)}. It has ended, or is on another gateway.",
                code="call_not_found",
            )
        peer.hang_up()
        await asyncio.shield(task)
        return Response()

    async def _media_port(self) -> "MediaPort":
        """A gateway that takes no calls neither imports aiortc, which is slow, nor opens a UDP port."""
        async with self._opening:
            if not self._port:
                await asyncio.to_thread(importlib.import_module, "aiortc")
                from tutti_gateway.api.realtime.transport.ice import MediaPort

                self._port = await MediaPort.open(self._gateway.settings)
            return self._port

    async def _read_body(self, request: Request) -> bytes:
        seconds = self._gateway.settings.client_timeout_seconds
        try:
            return await read_body(request, BodyLimit(MAX_BODY_BYTES, "Shorten it."), seconds)
        except ClientDisconnect:
            raise StalledError("sent nothing more of its request", seconds) from None


async def _answer(handler: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
    try:
        return await handler(request)
    except Exception as error:
        raise logs.for_caller(request.state.call.id, error) from None


async def _run_call(peer: "Peer", call: Call, resources: contextlib.AsyncExitStack) -> None:
    async with resources:
        call.error = await peer.run()
        await peer.close()  # While a drain still waits for the call.


async def _read_offer(request: Request, body: bytes) -> tuple[str, Json]:
    """The SDP, and the session's settings."""
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    fields = await _read_form(request, body) if is_form else {"sdp": body}
    if unknown := fields.keys() - {"sdp", "session"}:
        raise InvalidRequestError(f"The form has an unknown field {quoted(min(unknown))}. {_FORM_REMEDY}")
    offer = fields.get("sdp", b"").decode("utf-8-sig", errors="replace").lstrip()
    if not offer.startswith("v="):
        raise invalid("sdp", f"is missing, or is not SDP. {_FORM_REMEDY}", "invalid_offer")
    if not isinstance(session := parse_json(fields.get("session") or b"{}"), dict):
        raise invalid("session", "must be a JSON object.")
    return offer, session


async def _read_form(request: Request, body: bytes) -> dict[str, bytes]:
    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    try:
        # Some clients send each part as a file.
        async with Request(request.scope, receive).form(max_files=8, max_fields=8) as form:
            return {name: x.encode() if isinstance(x, str) else await x.read() for name, x in form.items()}
    except (HTTPException, FormParserError, UnicodeError):
        raise InvalidRequestError(f"The form cannot be read. {_FORM_REMEDY}") from None
