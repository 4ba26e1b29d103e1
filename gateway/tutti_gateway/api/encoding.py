"""How REST and Realtime write their output: JSON, OpenAI's error object and streamed base64."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from starlette.responses import Response

from tutti.errors import RETRY_AFTER, OverloadedError, TuttiError
from tutti.v1.stage_pb2 import Loading, Notice

Json = dict[str, Any]

WARNINGS_HEADER = "x-tutti-warnings"
# Proxies refuse a response whose headers pass 4 kB.
_MAX_HEADER_LENGTH = 3000
# A multiple of 3 needs no "=", at which a decoder would stop. A multiple of 2 splits no sample.
_BASE64_GROUP_BYTES = 6

# ASCII only: some clients also split a stream into lines at characters such as U+2028.
to_json = json.JSONEncoder(separators=(",", ":")).encode


def message_json(message: Message) -> Json:
    """A protobuf message with its own field names, zeros included."""
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def warnings_json(notices: list[Notice]) -> Json:
    return {"warnings": [message_json(notice) for notice in notices]} if notices else {}


def loading_json(loading: Loading) -> Json:
    return {field.name: getattr(loading, field.name) for field in Loading.DESCRIPTOR.fields}


def warnings_header(notices: list[Notice]) -> dict[str, str]:
    """For a response that is not JSON."""
    shown = [message_json(notice) for notice in notices]
    while len(to_json(shown)) > _MAX_HEADER_LENGTH:
        shown.pop()
    return {WARNINGS_HEADER: to_json(shown)} if shown else {}


def json_response(payload: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(payload), status, headers, "application/json")


def error_json(error: TuttiError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    if isinstance(error, OverloadedError):
        kind = "rate_limit_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: TuttiError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}}.get(error.http_status)
    if isinstance(error, OverloadedError):
        headers = {RETRY_AFTER: f"{error.retry_after:g}"}
    return json_response(error_json(error), error.http_status, headers)


class Base64Stream:
    """Base64 in pieces that may be decoded one by one, or joined as text first, as OpenAI's SDK does."""

    def __init__(self) -> None:
        self._rest = b""

    def encode(self, data: bytes) -> str:
        data = self._rest + data
        end = len(data) - len(data) % _BASE64_GROUP_BYTES
        self._rest = data[end:]
        return base64.b64encode(data[:end]).decode()

    def finish(self) -> str:
        return base64.b64encode(self._rest).decode()
