"""The REST routes, and the middleware that every request passes through."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tutti import __version__
from tutti.errors import InvalidRequestError, NotFoundError, TuttiError, quoted
from tutti.rpc import REQUEST_ID_KEY
from tutti_gateway.api.encoding import error_json, error_response, json_response, to_json
from tutti_gateway.api.rest.chat.completions import answer_completions
from tutti_gateway.api.rest.chat.images import answer_chat_with_images, wants_images
from tutti_gateway.api.rest.chat.route import answer_chat
from tutti_gateway.api.rest.chat.tokens import answer_detokenize, answer_tokenize
from tutti_gateway.api.rest.exchange import Endpoint, Exchange
from tutti_gateway.api.rest.images import answer_images
from tutti_gateway.api.rest.openapi import openapi_document
from tutti_gateway.api.rest.responses.route import answer_response
from tutti_gateway.api.rest.responses.store import ResponseStore
from tutti_gateway.api.rest.responses.stored import add_stored_routes
from tutti_gateway.api.rest.speech import answer_speech
from tutti_gateway.api.rest.status import add_listing_routes, add_status_routes
from tutti_gateway.api.rest.transcription import answer_transcription
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.gateway import Gateway
from tutti_gateway.pipeline.call import Call
from tutti_gateway.playground.routes import PAGE_PATHS, fixed_route, page_routes
from tutti_gateway.security.auth import CLIENT_SECRET, REALTIME_PATH, check_key
from tutti_gateway.security.connections import IS_EXCESS, refuse_if_excess
from tutti_gateway.security.origins import check_origin, with_cors

# For probes, scrapers and browsers. These need no API key, are served during a drain, and are not logged.
_OPEN_PATHS = {"/health", "/metrics", "/openapi.json", *PAGE_PATHS}
_ROUTES = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
    "/v1/images/generations": "images",
    "/v1/audio/speech": "speech",
    "/v1/audio/transcriptions": "transcription",
    "/v1/audio/translations": "translation",
    "/v1/audio/voices": "voices",
}
# These run no model, so they are answered however busy it is.
_NOT_ADMITTED = ("tokenize", "detokenize")

_Handler = Callable[[Exchange], Awaitable[None]]


def build_app(gateway: Gateway, realtime: Sequence[Route] = ()) -> ASGIApp:
    app = FastAPI(title="Tutti", version=__version__, openapi_url=None)
    store = ResponseStore()
    handlers = _handlers(gateway, Transcripts(), store)
    for path, route in _ROUTES.items():
        if route in handlers:
            endpoint = Endpoint(gateway, functools.partial(_answer, gateway, route, handlers[route]))
            app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    document = to_json(openapi_document(needs_key=bool(gateway.settings.api_key))).encode()
    app.router.routes += [fixed_route("/openapi.json", document, "application/json"), *page_routes()]
    app.router.routes += realtime
    add_stored_routes(app, store)
    add_status_routes(app, gateway)
    add_listing_routes(app, gateway)
    app.add_exception_handler(TuttiError, _on_error)
    app.add_exception_handler(HTTPException, _on_no_route)
    return with_cors(_Middleware(app, gateway), gateway.settings)


def _handlers(gateway: Gateway, transcripts: Transcripts, store: ResponseStore) -> dict[str, _Handler]:
    return {
        "chat": functools.partial(answer_chat, gateway, transcripts),
        "completions": functools.partial(answer_completions, gateway),
        "responses": functools.partial(answer_response, gateway, store),
        "tokenize": functools.partial(answer_tokenize, gateway, transcripts),
        "detokenize": functools.partial(answer_detokenize, gateway),
        "images": functools.partial(answer_images, gateway),
        "speech": functools.partial(answer_speech, gateway),
        "transcription": functools.partial(answer_transcription, gateway),
        "translation": functools.partial(answer_transcription, gateway, translates=True),
    }


async def _answer(gateway: Gateway, route: str, handler: _Handler, exchange: Exchange) -> None:
    if route == "chat" and wants_images(gateway, exchange.body):
        route, handler = "images", functools.partial(answer_chat_with_images, gateway)
    if route not in _NOT_ADMITTED:
        gateway.admission.check_room(route == "images")
    await handler(exchange)


class _Middleware:
    """Gives each request its id and its log line, and checks its origin and key before it is read."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, headers = self._gateway, Headers(scope=scope)
        call = scope.setdefault("state", {})["call"] = Call(headers.get(REQUEST_ID_KEY, ""), headers=headers)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.log_fields["status"] = message["status"]
                MutableHeaders(scope=message).append(REQUEST_ID_KEY, call.id)
                if gateway.shutdown.begun.is_set() or scope["state"].get(IS_EXCESS):
                    # The client's next connection may then reach another gateway.
                    MutableHeaders(scope=message).append("connection", "close")
            await send(message)

        is_open = scope["path"] in _OPEN_PATHS
        try:
            with nullcontext() if is_open else gateway.open_request(call, "rest", _route_of(scope["path"])):
                check_origin(gateway.settings, headers)
                if not is_open:
                    await refuse_if_excess(scope, receive)
                    key = headers.get("authorization", "").encode("latin-1")
                    scope["state"][CLIENT_SECRET] = check_key(gateway.settings.api_key, key, scope["path"])
                await self._app(scope, receive, send_with_id)
        except TuttiError as error:
            await error_response(error)(scope, receive, send_with_id)


def _route_of(path: str) -> str:
    """The route's label in metrics and logs. The path cannot be used, since the client chooses it."""
    if path.startswith(REALTIME_PATH):
        return "realtime"
    if path.startswith("/v1/responses/"):
        return "stored_responses"
    route = "models" if path.startswith("/v1/models") else _ROUTES.get(path, "unknown")
    return "transcription" if route == "translation" else route


async def _on_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, TuttiError)
    request.state.call.error = error
    return error_response(error)


async def _on_no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = quoted(request.scope["path"])
    problem = f"There is no route {path}. The API is under /v1, as in /v1/chat/completions."
    cause: TuttiError = NotFoundError(problem, code="unknown_url")
    if allowed := (error.headers or {}).get("Allow"):
        problem = f"{path} does not take {request.method}. Use {allowed}."
        cause = InvalidRequestError(problem, code="bad_method")
    request.state.call.error = cause
    return json_response(error_json(cause), error.status_code, error.headers)
