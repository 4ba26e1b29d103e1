"""Fetches media URLs. It prevents SSRF: a client must not reach the gateway's private network or files."""

import asyncio
import binascii
import contextlib
import functools
import io
import ipaddress
import os
import re
import socket
import urllib.parse
from collections.abc import Callable, Iterable
from pathlib import Path

import httpx

from tutti import __version__
from tutti.errors import InvalidRequestError, SetupError, TooLargeError, quoted
from tutti.settings import DoorSettings
from tutti.v1.prompt_pb2 import Media

_MAX_REDIRECTS = 5
_TIMEOUT = httpx.Timeout(None, connect=10)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_BASE64_HEADER = re.compile(r"data:.{0,256}?;base64(?=,)", re.IGNORECASE)
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_ssl_context = functools.cache(httpx.create_ssl_context)


def decode_base64(text: str, param: str) -> bytes:
    """Accepts line breaks, missing padding, the URL-safe alphabet and a `data:` prefix."""
    if text[:5].lower() == "data:":
        text = _split_data_url(text)[1]
    try:
        digits = text.encode("ascii").translate(_URL_SAFE_TO_STANDARD, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise InvalidRequestError(
            f"{param} has data that is not valid base64. Encode the file's bytes again.",
            param=param,
            code="invalid_base64",
        ) from None


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        inner = (
            ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        )
        if inner:
            return is_public(str(inner))
        if ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


class Fetcher:
    # Both are for all the URLs of one request together.
    max_bytes = 256 << 20
    max_seconds = 60.0

    def __init__(self, settings: DoorSettings) -> None:
        self._allows_private = settings.allow_private_media_urls
        folder = settings.allowed_media_dir
        self._folder = Path(folder).expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise SetupError(f"--allowed-media-dir {folder} is not a folder. Name one that exists.")

    async def fill(self, items: Iterable[Media], keep: Callable[[bytes], bytes] = bytes) -> None:
        """Replaces each item's `url` with its `data`, or with what `keep` gives for that."""
        bytes_left = self.max_bytes
        deadline = asyncio.get_running_loop().time() + self.max_seconds
        for media in items:
            if not media.url:
                continue
            try:
                async with asyncio.timeout_at(deadline):
                    data = await self._read(media.url, bytes_left)
            except TimeoutError:
                raise _refusal(media.url, f"it took more than {self.max_seconds:g} s") from None
            self._check_size(len(data), bytes_left)
            bytes_left -= len(data)
            media.data, media.url = keep(data), ""

    async def resolve(self, host: str) -> list[str]:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    def permits(self, address: str) -> bool:
        return self._allows_private or is_public(address)

    async def send(self, client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        return await client.send(request, stream=True)

    async def _read(self, url: str, bytes_left: int) -> bytes:
        scheme = url[:6].partition(":")[0].lower()
        try:
            if scheme == "data":
                return await asyncio.to_thread(_read_data_url, url)
            if scheme == "file":
                return await asyncio.to_thread(self._read_file, url, bytes_left)
            return await self._download(httpx.URL(url), bytes_left)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or quoted(str(error) or type(error).__name__, 120)
            raise _refusal(url, reason) from None

    def _read_file(self, url: str, bytes_left: int) -> bytes:
        if self._folder is None:
            raise _refusal(url, "file: URLs work only with --allowed-media-dir")
        parts = urllib.parse.urlsplit(url)
        path = Path(os.path.realpath(urllib.parse.unquote(parts.path)))
        # One error for all of these, so that it does not reveal which files exist elsewhere.
        if (
            parts.netloc not in ("", "localhost")
            or not path.is_relative_to(self._folder)
            or not path.is_file()
        ):
            raise _refusal(url, "it is not a file under --allowed-media-dir")
        self._check_size(path.stat().st_size, bytes_left)
        return path.read_bytes()

    async def _download(self, url: httpx.URL, bytes_left: int) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            # A proxy would look the name up again, and a reused connection could serve another name.
            async with httpx.AsyncClient(trust_env=False, verify=_ssl_context()) as client:
                response = await self._get(client, url)
                if not response.has_redirect_location:
                    return await self._body(url, response, bytes_left)
                url = url.join(response.headers["location"])
        raise _refusal(str(url), f"it redirects more than {_MAX_REDIRECTS} times")

    async def _get(self, client: httpx.AsyncClient, url: httpx.URL) -> httpx.Response:
        """Connects to an address that was checked, so that a second look-up cannot give another."""
        *others, last = await self._checked_addresses(url)
        for address in others:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await self.send(client, _request(url, address))
        return await self.send(client, _request(url, last))

    async def _checked_addresses(self, url: httpx.URL) -> list[str]:
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65536:
            raise _refusal(str(url), "it is not a valid http:, https:, data: or file: URL")
        addresses = await self.resolve(url.raw_host.decode())
        if not all(map(self.permits, addresses)):
            raise _refusal(str(url), "it has a private address, which needs --allow-private-media-urls")
        return addresses

    async def _body(self, url: httpx.URL, response: httpx.Response, bytes_left: int) -> bytes:
        if response.status_code != 200:
            raise _refusal(str(url), f"its server answered {response.status_code}")
        self._check_size(int(response.headers.get("content-length", 0)), bytes_left)
        body = io.BytesIO()  # Unlike a bytearray, it gives its bytes without a copy.
        # Raw, since a few compressed bytes can expand to gigabytes.
        async for chunk in response.aiter_raw():
            body.write(chunk)
            self._check_size(body.tell(), bytes_left)
        return body.getvalue()

    def _check_size(self, size: int, bytes_left: int) -> None:
        if size > bytes_left:
            raise TooLargeError(
                f"The request's media URLs hold more than {self.max_bytes >> 20} MiB. Use smaller files.",
                param="messages",
            )


def _split_data_url(url: str) -> tuple[str, str]:
    """Its header and its data. The header may have a comma, as in a browser's video/webm;codecs=vp8,opus."""
    header = _BASE64_HEADER.match(url)
    comma = header.end() if header else url.find(",")
    return url[:comma], url[comma + 1 :]


def _read_data_url(url: str) -> bytes:
    header, payload = _split_data_url(url)
    if not header.lower().endswith(";base64"):
        raise _refusal(url, "it does not have the form data:TYPE;base64,DATA")
    return decode_base64(urllib.parse.unquote(payload), "messages")


def _request(url: httpx.URL, address: str) -> httpx.Request:
    headers = {
        "Host": url.netloc.decode(),
        "User-Agent": f"tutti/{__version__}",
        "Accept-Encoding": "identity",
    }
    return httpx.Request(
        "GET",
        url.copy_with(host=address),
        headers=headers,
        extensions={"sni_hostname": url.raw_host.decode(), "timeout": _TIMEOUT.as_dict()},
    )


def _refusal(url: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"Cannot read the media URL {quoted(url)}: {reason}. Mend the URL, or send the file as base64.",
        param="messages",
        code="invalid_media_url",
    )
