"""Generates the OpenAPI document: the routes, each with its bodies, its streams and its errors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema

from tutti import __version__
from tutti.rpc import REQUEST_ID_KEY
from tutti_gateway.api.encoding import WARNINGS_HEADER, Json
from tutti_gateway.api.rest.exchange import EVENT_STREAM, MAX_BODY_BYTES
from tutti_gateway.api.schemas.audio import SpeechRequest, TranscriptionRequest
from tutti_gateway.api.schemas.client_secrets import ClientSecretRequest
from tutti_gateway.api.schemas.images import ChatImageRequest, ImageRequest
from tutti_gateway.api.schemas.response_bodies import RESPONSE_SHAPES, json_schema
from tutti_gateway.api.schemas.text.chat import ChatRequest
from tutti_gateway.api.schemas.text.completions import CompletionRequest, DetokenizeBody, TokenizeBody
from tutti_gateway.api.schemas.text.responses import ItemListQuery, ResponsesRequest
from tutti_gateway.media.audio_encoder import FORMATS

_REQUESTS = (
    ChatRequest,
    ChatImageRequest,
    SpeechRequest,
    TranscriptionRequest,
    ImageRequest,
    CompletionRequest,
    ResponsesRequest,
    TokenizeBody,
    DetokenizeBody,
    ClientSecretRequest,
)
_INPUT: JsonSchemaMode = "validation"
_SDP = "application/sdp"
_STRING, _NULL = json_schema(str), json_schema(None)
_DESCRIPTION = (
    "OpenAI's REST API, with vLLM-Omni's extensions. A field that is null counts as absent. A demand that "
    "cannot be honoured is refused by name, and a hint that has no effect gives a warning. "
    "With `--api-key`, send `Authorization: Bearer KEY`. "
    "Input is checked before the 200. After it, a failure ends a stream of events with an `Error`, and "
    "breaks the connection of a stream of raw audio. WebSockets and Realtime's events are not described here."
)
_ERRORS = {
    400: "Bad input, or something that the served model cannot do.",
    401: "A missing or wrong API key.",
    403: "The request came from a web page that is not among `--allowed-origins`.",
    404: "The model, the stored response or the call is not here.",
    408: "The client stopped sending its body.",
    413: f"The body or its media pass {MAX_BODY_BYTES >> 20} MiB, or another limit on size.",
    429: "The server is past its capacity. `Retry-After` gives the seconds to wait.",
    500: "A stage or the gateway failed.",
    503: "A stage that is needed does not serve, or the gateway is shutting down.",
    504: "The deadline passed.",
}
_REQUEST_ID = {REQUEST_ID_KEY: {"schema": _STRING, "description": "Names the request in every log."}}
_WARNINGS = {WARNINGS_HEADER: {"schema": _STRING, "description": "A JSON list of warnings, if any."}}


class _RequestSchemas(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> Json:
        """Null counts as absent, so every optional field takes it."""
        field = self.generate_inner(schema["schema"])
        kinds = [kind for kind in field.pop("anyOf", [field]) if kind != _NULL]
        # A description goes beside the field's name, where readers look for it.
        descriptions = [x.pop("description") for x in (*kinds, field) if "description" in x]
        about = {"description": descriptions[-1]} if descriptions else {}
        if (default := schema["default"]) and isinstance(default, str | int):
            about["default"] = default
        return ({"anyOf": [*kinds, _NULL]} if kinds[0] else {}) | about

    def model_schema(self, schema: Any) -> Json:
        """Lists the required fields first. A field that is not declared may be null too."""
        model = super().model_schema(schema)
        model["properties"] = dict.fromkeys(model.get("required", ())) | model["properties"]
        return model | {"additionalProperties": _NULL} if "additionalProperties" in model else model

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def openapi_document(needs_key: bool) -> Json:
    models, references = [(model, _INPUT) for model in _REQUESTS], "#/components/schemas/{model}"
    _, requests = models_json_schema(models, ref_template=references, schema_generator=_RequestSchemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tutti", "version": __version__, "description": _DESCRIPTION},
        "security": [{"apiKey": []}] if needs_key else [],
        "paths": _post_paths() | _text_paths() | _stored_paths() | _realtime_paths() | _get_paths(),
        "components": {
            "schemas": requests["$defs"] | {name: json_schema(x) for name, x in RESPONSE_SHAPES.items()},
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _post_paths() -> Json:
    audio_files = {kind.media_type: {"schema": {**_STRING, "format": "binary"}} for kind in FORMATS.values()}
    texts = _content(str, "text/plain") | _content(str, "text/vtt")
    return {
        "/v1/chat/completions": _post(
            "chat",
            "Answers a conversation in text or in text and speech, or generates images.",
            _content(("#ChatRequest", "#ChatImageRequest")),
            "The reply. With `stream`, its chunks and then `data: [DONE]`.",
            _content("#ChatCompletion") | _events("#ChatChunk"),
        ),
        "/v1/audio/speech": _post(
            "speak",
            "Text to speech (TTS).",
            _content("#SpeechRequest"),
            "The audio. With a `stream_format` of `sse`, events that end with `speech.audio.done`.",
            audio_files | _events("#SpeechDelta", "#SpeechDone"),
            **_WARNINGS,
        ),
        "/v1/audio/transcriptions": _post(
            "transcribe",
            "Speech to text (ASR).",
            _content("#TranscriptionRequest", "multipart/form-data"),
            "The text, as `response_format` says. With `stream`, events and then `data: [DONE]`.",
            _content("#Transcription") | texts | _events("#TranscriptDelta", "#TranscriptDone"),
            **_WARNINGS,
        ),
        "/v1/audio/translations": _post(
            "translate",
            "Speech in any language to English text.",
            _content("#TranscriptionRequest", "multipart/form-data"),
            "The text, as `response_format` says. With `stream`, events and then `data: [DONE]`.",
            _content("#Transcription") | texts | _events("#TranscriptDelta", "#TranscriptDone"),
            **_WARNINGS,
        ),
        "/v1/images/generations": _post(
            "draw",
            "Generates images.",
            _content("#ImageRequest"),
            "The images. With `stream`, events named by their `type`, and then `data: [DONE]`.",
            _content("#Images") | _events("#ImageLoading", "#ImageProgress", "#ImageCompleted"),
        ),
    }


def _text_paths() -> Json:
    return {
        "/v1/responses": _post(
            "respond",
            "Answers a conversation in text, and stores it for the next turn.",
            _content("#ResponsesRequest"),
            "The response. With `stream`, events named by their `type`. The last has the whole response.",
            _content("#Response") | _events("#ResponseEvent"),
        ),
        "/v1/completions": _post(
            "complete",
            "Continues text or token ids.",
            _content("#CompletionRequest"),
            "The choices. With `stream`, their pieces and then `data: [DONE]`.",
            _content("#Completion") | _events("#Completion"),
        ),
        "/tokenize": _post(
            "tokenize",
            "Text or messages to tokens.",
            _content("#TokenizeBody"),
            "The tokens.",
            _content("#Tokens"),
        ),
        "/detokenize": _post(
            "detokenize",
            "Tokens to text.",
            _content("#DetokenizeBody"),
            "The text.",
            _content({"prompt": str}),
        ),
    }


def _stored_paths() -> Json:
    response = _get("getResponse", "Gives a stored response.", _content("#Response"), 400, 401, 404)
    deleted = _response("It is deleted.", _content({"id": str, "object": "response", "deleted": bool}))
    response["delete"] = _operation("deleteResponse", "Deletes a stored response.", deleted, 401, 404)
    items = _get(
        "listInputItems", "Lists the conversation before a response.", _content("#Items"), 400, 401, 404
    )
    response_id = {"name": "response_id", "in": "path", "required": True, "schema": _STRING}
    query = ItemListQuery.model_json_schema()["properties"]
    response["get"]["parameters"] = response["delete"]["parameters"] = [response_id]
    items["get"]["parameters"] = [
        response_id,
        *({"name": x, "in": "query", "schema": query[x]} for x in query),
    ]
    return {"/v1/responses/{response_id}": response, "/v1/responses/{response_id}/input_items": items}


def _realtime_paths() -> Json:
    secret = _post(
        "createClientSecret",
        "Makes a short-lived key that opens only Realtime sessions and calls.",
        _content("#ClientSecretRequest"),
        "The secret, and the whole session that it opens.",
        _content("#ClientSecret"),
    )
    call = _post(
        "createCall",
        "Starts a Realtime session over WebRTC. It also takes a client secret.",
        _content(str, _SDP) | _content({"sdp": str, "session?": {}}, "multipart/form-data"),
        "The SDP answer.",
        _content(str, _SDP),
        location={"schema": _STRING, "description": "Ends with the call's id."},
    )
    responses = call["post"]["responses"]
    call["post"]["responses"] = {"201": responses.pop("200"), **responses}
    call["post"]["parameters"] = [{"name": x, "in": "query", "schema": _STRING} for x in ("model", "intent")]
    summary = "Ends a call. It also takes the client secret that started the call."
    hang_up = _operation("hangUp", summary, _response("The call has ended.", {}), 401, 404)
    hang_up["parameters"] = [{"name": "call_id", "in": "path", "required": True, "schema": _STRING}]
    return {
        "/v1/realtime/client_secrets": secret,
        "/v1/realtime/calls": call,
        "/v1/realtime/calls/{call_id}/hangup": {"post": hang_up},
    }


def _get_paths() -> Json:
    model = _get("getModel", "Describes one served model.", _content("#Model"), 401, 404, 503)
    model["get"]["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": _STRING}]
    voices = _get(
        "listVoices", "Lists a model's voices, default first.", _content("#Voices"), 400, 401, 404, 503
    )
    voices["get"]["parameters"] = [{"name": "model", "in": "query", "required": False, "schema": _STRING}]
    health = _get("health", "Says whether each required stage serves. It needs no key.", _content("#Health"))
    health["get"]["responses"]["503"] = _response("One does not, or the gateway drains.", _content("#Health"))
    metrics = _get("metrics", "Gives Prometheus metrics. It needs no key.", _content(str, "text/plain"))
    health["get"]["security"] = metrics["get"]["security"] = []
    return {
        "/v1/models": _get("listModels", "Lists the served models.", _content("#Models"), 401, 503),
        "/v1/models/{name}": model,
        "/v1/audio/voices": voices,
        "/health": health,
        "/metrics": metrics,
    }


def _post(name: str, summary: str, body: Json, about: str, content: Json, **headers: Json) -> Json:
    operation = _operation(name, summary, _response(about, content, **headers), *_ERRORS)
    return {"post": {**operation, "requestBody": {"required": True, "content": body}}}


def _get(name: str, summary: str, content: Json, *errors: int) -> Json:
    return {"get": _operation(name, summary, _response("The answer.", content), *errors)}


def _operation(name: str, summary: str, success: Json, *errors: int) -> Json:
    failures = {str(status): _response(_ERRORS[status], _content("#Error")) for status in errors}
    return {"operationId": name, "summary": summary, "responses": {"200": success, **failures}}


def _response(description: str, content: Json, **headers: Json) -> Json:
    return {"description": description, "content": content, "headers": _REQUEST_ID | headers}


def _content(shape: object, media_type: str = "application/json") -> Json:
    return {media_type: {"schema": json_schema(shape)}}


def _events(*shapes: str) -> Json:
    """OpenAPI 3.1 cannot describe one event of a stream, and few tools read later versions."""
    body = {**_STRING, "description": "Server-sent events. Each `data:` line is JSON, as `x-event` says."}
    return {EVENT_STREAM: {"schema": body, "x-event": json_schema((*shapes, "#Error"))}}
