"""The client's side of an OpenAI-style REST server, for the commands that call one."""

import base64
import contextlib
import json
import os
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from tutti.errors import (
    RETRY_AFTER,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    TooLargeError,
    TuttiError,
    UnauthenticatedError,
    UnavailableError,
    file_errors,
    quoted,
    retry_seconds,
)
from tutti.settings import is_loopback

Json = dict[str, Any]

CHAT = "/v1/chat/completions"

_CONNECT_SECONDS = 10
_RETRIES = 2
_ERRORS: dict[int, type[TuttiError]] = {
    400: InvalidRequestError,
    401: UnauthenticatedError,
    404: NotFoundError,
    413: TooLargeError,
    # These may be temporary, and may come from a proxy in front of Tutti.
    429: UnavailableError,
    502: UnavailableError,
    503: UnavailableError,
}


def base_url(url: str) -> str:
    """People give a server's address with or without its scheme, and with or without /v1."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def data_url(data: bytes) -> str:
    """It names no format, since the server reads that from the bytes."""
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def client_options(url: str, api_key: str | None, ca_certs: str | None = None) -> dict[str, Any]:
    """For httpx's Client or AsyncClient."""
    headers = {b"content-type": b"application/json"}
    if api_key:
        headers[b"authorization"] = b"Bearer " + os.fsencode(api_key.strip())
    with reaching(url):
        parsed = httpx.URL(url)
    return {
        "base_url": url,
        "headers": headers,
        "timeout": httpx.Timeout(None, connect=_CONNECT_SECONDS),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=None),
        "trust_env": not is_loopback(parsed.host),  # A proxy cannot reach this machine's loopback.
        "verify": _ssl_context(parsed.scheme, ca_certs),
    }


def _ssl_context(scheme: str, ca_certs: str | None) -> ssl.SSLContext:
    if scheme != "https":
        # Plain HTTP needs no CA certificates, and loading them takes longer than a short reply.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with file_errors(f"Cannot read certificates from {ca_certs}", "Give --ssl-ca-certs a PEM file."):
        return ssl.create_default_context(cafile=ca_certs) if ca_certs else httpx.create_ssl_context()


@contextlib.contextmanager
def reaching(url: object) -> Iterator[None]:
    """Turns the failures of a connection into errors for a user."""
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        remedy = "Start `tutti serve` there, or correct --url."
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "Use a name that its certificate has, and give a private authority as --ssl-ca-certs."
        raise UnavailableError(f"Cannot reach {quoted(str(url), 200)}: {error}. {remedy}") from None
    except httpx.TimeoutException:
        raise UnavailableError(f"{url} fell silent. See the server's log, or raise --timeout.") from None
    except httpx.HTTPError as error:
        hint = ", and use https:// if it serves TLS" if str(url).startswith("http:") else ""
        raise UnavailableError(
            f"The connection to {url} broke: {error}. See the server's log{hint}."
        ) from None


def answer_of(response: httpx.Response) -> Json:
    """The body of a response that has been read, or else the error that it reports."""
    body = _object(response.content, response)
    if response.status_code != 200:
        raise _error(body, response)
    return body


def events(
    url: str, route: str, body: Json, api_key: str | None, ca_certs: str | None = None
) -> Iterator[Json]:
    """The events of one streamed request. After a 429 it waits for Retry-After, and tries again."""
    with reaching(url), httpx.Client(**client_options(url, api_key, ca_certs)) as client:
        request = client.build_request("POST", route, content=json.dumps(body))
        response = client.send(request, stream=True)
        for _ in range(_RETRIES):
            if response.status_code == 429:
                response.close()
                time.sleep(retry_after(response))
                response = client.send(request, stream=True)
        if response.status_code != 200:
            raise _error(_object(response.read(), response), response)
        reader = _EventReader(response)
        for data in response.iter_bytes():
            yield from reader.feed(data)
        reader.finish()


async def async_events(client: httpx.AsyncClient, route: str, body: bytes) -> AsyncIterator[Json]:
    with reaching(client.base_url):
        async with client.stream("POST", route, content=body) as response:
            if response.status_code != 200:
                raise _error(_object(await response.aread(), response), response)
            reader = _EventReader(response)
            async for data in response.aiter_bytes():
                for event in reader.feed(data):
                    yield event
            reader.finish()


class _EventReader:
    """Reads server-sent events. httpx's own line splitting also splits at U+2028, which JSON may contain."""

    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self._rest = bytearray()
        self._is_done = False

    def feed(self, data: bytes) -> Iterator[Json]:
        self._rest += data
        if b"\n" not in data:
            return
        *lines, self._rest = self._rest.split(b"\n")
        for text in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if text == b"[DONE]":
                self._is_done = True
            elif (event := _object(text, self._response)).get("error"):
                raise _error(event, self._response)
            else:
                yield event

    def finish(self) -> None:
        if not self._is_done and self._rest.strip() != b"data: [DONE]":
            raise UnavailableError(
                f"The reply from {self._response.url} ended before it was complete. See the server's log."
            )


def _object(text: bytes | bytearray, response: httpx.Response) -> Json:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise _unexpected_response(response)


def _error(body: Json, response: httpx.Response) -> TuttiError:
    error = body.get("error", body)
    fields = error if isinstance(error, dict) else {"message": error}
    if not isinstance(message := fields.get("message"), str):
        return _unexpected_response(response)
    code, param = (x if isinstance(x := fields.get(name), str) else None for name in ("code", "param"))
    if response.status_code == 429:
        return OverloadedError(message, retry_after=retry_after(response), code=code)
    return _ERRORS.get(response.status_code, TuttiError)(message, param=param, code=code)


def retry_after(response: httpx.Response) -> int:
    return retry_seconds(response.headers.get(RETRY_AFTER, ""))


def _unexpected_response(response: httpx.Response) -> TuttiError:
    return _ERRORS.get(response.status_code, TuttiError)(
        f"{response.url} answered {response.status_code}, and not as Tutti does. Check --url."
    )
