"""The routes, each with its bodies, its streams and its errors."""

from tutti import __version__
from tutti.rpc import REQUEST_ID_KEY
from tutti_gateway.api.rest.exchange import EVENT_STREAM, MAX_BODY_BYTES, Json
from tutti_gateway.api.rest.openapi.requests import REQUESTS
from tutti_gateway.api.rest.openapi.responses import RESPONSES
from tutti_gateway.api.rest.openapi.schema import BINARY, STRING, about, either, ref
from tutti_gateway.api.rest.speech import WARNINGS_HEADER
from tutti_gateway.media.audio_encoder import FORMATS

_DESCRIPTION = (
    "OpenAI's REST API, with vLLM-Omni's extensions. A field that is null counts as absent, and one that "
    "cannot be honoured is refused by name. With `--api-key`, send `Authorization: Bearer KEY`. "
    "Input is checked before the 200. After it, a failure ends a stream of events with an `Error`, and "
    "breaks the connection of a stream of raw audio. The WebSocket at `/v1/realtime` is not described here."
)
_ERRORS = {
    400: "Bad input, or something that the served model cannot do.",
    401: "A missing or wrong API key.",
    403: "The request came from a web page that is not among `--allowed-origins`.",
    404: "The model is not served here.",
    408: "The client stopped sending its body.",
    413: f"The body or its media pass {MAX_BODY_BYTES >> 20} MiB, or another limit on size.",
    429: "The server is past its capacity. `Retry-After` gives the seconds to wait.",
    500: "A stage or the gateway failed.",
    503: "A stage that is needed does not serve, or the gateway is shutting down.",
    504: "The deadline passed.",
}
_REQUEST_ID = {REQUEST_ID_KEY: {"schema": STRING, "description": "Names the request in every log."}}
_WARNINGS = {WARNINGS_HEADER: {"schema": STRING, "description": "A JSON list of warnings, if there are any."}}
_TEXT = {"schema": STRING}


def openapi_document(needs_key: bool) -> Json:
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tutti", "version": __version__, "description": _DESCRIPTION},
        "security": [{"apiKey": []}] if needs_key else [],
        "paths": _work_paths() | _listing_paths(),
        "components": {
            "schemas": REQUESTS | RESPONSES,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _work_paths() -> Json:
    sounds = {kind.media_type: {"schema": BINARY} for kind in FORMATS.values()}
    return {
        "/v1/chat/completions": _post(
            "chat",
            "Answers a conversation in text or in text and speech, or draws its last message.",
            _json("ChatRequest", "ChatPictureRequest"),
            _response(
                "The reply. With `stream`, its chunks and then `data: [DONE]`.",
                _json("ChatCompletion") | _events("ChatChunk"),
            ),
        ),
        "/v1/audio/speech": _post(
            "speak",
            "Reads a text aloud.",
            _json("SpeechRequest"),
            _response(
                "The sound. With a `stream_format` of `sse`, events that end with `speech.audio.done`.",
                sounds | _events("SpeechDelta", "SpeechDone"),
                _WARNINGS,
            ),
        ),
        "/v1/audio/transcriptions": _post(
            "transcribe",
            "Writes down a recording.",
            {"multipart/form-data": {"schema": ref("TranscriptionRequest")}},
            _response(
                "The words, as `response_format` says. With `stream`, events and then `data: [DONE]`.",
                _json("Transcription")
                | {"text/plain": _TEXT, "text/vtt": _TEXT}
                | _events("TranscriptDelta", "TranscriptDone"),
            ),
        ),
        "/v1/images/generations": _post(
            "draw",
            "Draws pictures.",
            _json("ImageRequest"),
            _response(
                "The pictures. With `stream`, events named by their `type`, and then `data: [DONE]`.",
                _json("Images") | _events("ImageProgress", "ImageCompleted"),
            ),
        ),
    }


def _listing_paths() -> Json:
    model = _get("getModel", "Describes one served model.", _json("Model"), 401, 404, 503)
    model["get"]["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": STRING}]
    health = _get("health", "Says whether each required stage serves. It needs no key.", _json("Health"))
    health["get"]["responses"]["503"] = _response("One does not, or the gateway drains.", _json("Health"))
    metrics = _get("metrics", "Gives Prometheus metrics. It needs no key.", {"text/plain": _TEXT})
    health["get"]["security"] = metrics["get"]["security"] = []
    return {
        "/v1/models": _get("listModels", "Lists the served models.", _json("Models"), 401, 503),
        "/v1/models/{name}": model,
        "/v1/audio/voices": _get("listVoices", "Lists the voices, default first.", _json("Voices"), 401, 503),
        "/health": health,
        "/metrics": metrics,
    }


def _post(name: str, summary: str, body: Json, success: Json) -> Json:
    operation = _operation(name, summary, success, *_ERRORS)
    return {"post": {**operation, "requestBody": {"required": True, "content": body}}}


def _get(name: str, summary: str, content: Json, *errors: int) -> Json:
    return {"get": _operation(name, summary, _response("The answer.", content), *errors)}


def _operation(name: str, summary: str, success: Json, *errors: int) -> Json:
    failures = {str(status): _response(_ERRORS[status], _json("Error")) for status in errors}
    return {"operationId": name, "summary": summary, "responses": {"200": success, **failures}}


def _response(description: str, content: Json, headers: Json | None = None) -> Json:
    return {"description": description, "content": content, "headers": _REQUEST_ID | (headers or {})}


def _json(*names: str) -> Json:
    return {"application/json": {"schema": either(*map(ref, names)) if names[1:] else ref(names[0])}}


def _events(*names: str) -> Json:
    """OpenAPI 3.1 has no word for one event of a stream, and later versions have few readers."""
    body = about(STRING, "Server-sent events. The JSON in each `data:` line is as `x-event` says.")
    return {EVENT_STREAM: {"schema": body, "x-event": either(*map(ref, (*names, "Error")))}}
