"""Media URLs. Every address that could be connected to is a mock of this file, on loopback."""

import asyncio
import base64
import contextlib
import ssl

import httpx
import pytest
import trustme

from tests.support.loopback import only_loopback  # noqa: F401
from tutti.errors import InvalidRequestError, TooLargeError
from tutti.settings import DoorSettings
from tutti.v1.prompt_pb2 import Media
from tutti_gateway.media import fetch as fetching
from tutti_gateway.media.fetch import Fetcher, decode_base64, is_public

pytestmark = pytest.mark.usefixtures("only_loopback")

DATA = bytes(range(250, 256)) * 20 + b"!"
ENCODED = base64.b64encode(DATA).decode()
SOUND = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nsound"


class StubbedFetcher(Fetcher):
    def __init__(self, **settings):
        super().__init__(DoorSettings(**settings))
        self.looked_up = []

    async def resolve(self, host):
        self.looked_up.append(host)
        return ["127.0.0.1"]


class TrustsOneAddress(StubbedFetcher):
    """Treats the first address that it is asked about as public."""

    def permits(self, address):
        return len(self.looked_up) == 1 or super().permits(address)


@contextlib.asynccontextmanager
async def website(*answers, tls=None):
    """Gives each answer in turn, and then the last again. None never answers."""
    requests = []

    async def answer(reader, writer):
        with contextlib.closing(writer):
            requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
            if reply := answers[min(len(requests), len(answers)) - 1]:
                writer.write(reply)
            else:
                await reader.read()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
        yield (
            f"{'https' if tls else 'http'}://media.test:{server.sockets[0].getsockname()[1]}/a.wav",
            requests,
        )


def redirect(location):
    return f"HTTP/1.1 302 Found\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n".encode()


async def fetch(fetcher, *urls):
    items = [Media(url=url) for url in urls]
    await fetcher.fill(items)
    assert not any(media.url for media in items)
    return items[0].data


@pytest.mark.parametrize(
    "text",
    [
        base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        ENCODED.rstrip("="),
        base64.urlsafe_b64encode(DATA).decode(),
        f"data:audio/wav;base64,{ENCODED}",
    ],
)
def test_untidy_base64(text):
    assert decode_base64(text, "data") == DATA


@pytest.mark.parametrize("text", ["not base64!", "AAAAA", "AA==AAAA", "AAé="])
def test_broken_base64(text):
    with pytest.raises(InvalidRequestError, match="base64"):
        decode_base64(text, "data")


def test_which_addresses_are_public():
    # Only classified: nothing connects to these.
    private = "127.0.0.1 0.0.0.0 10.1.2.3 192.168.0.1 169.254.1.1 100.64.0.1 224.0.0.1 ::1 :: fe80::1 fd00::1"
    wrapped = "fec0::1 ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::"
    assert [address for address in f"{private} {wrapped}".split() if is_public(address)] == []
    assert all(map(is_public, ["11.2.3.4", "2a00::1", "64:ff9b::b02:304"]))


async def test_a_name_with_a_private_address_is_never_connected_to():
    async with website(SOUND) as (url, requests):
        with pytest.raises(InvalidRequestError, match="--allow-private-media-urls"):
            await fetch(StubbedFetcher(), url)
    assert not requests


@pytest.mark.parametrize("addresses", [["10.1.2.3"], ["fe80::1"], ["11.2.3.4", "127.0.0.1"]])
async def test_one_private_address_of_a_name_is_enough(addresses):
    class Unplugged(StubbedFetcher):
        async def resolve(self, host):
            return addresses

        async def send(self, client, request):
            raise httpx.ConnectError("It tried to connect.")

    with pytest.raises(InvalidRequestError, match="private address"):
        await fetch(Unplugged(), "http://media.test/a.wav")


async def test_https_checks_the_certificate_against_the_name_and_not_the_address(monkeypatch):
    authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trust)
    monkeypatch.setattr(fetching, "_ssl_context", lambda: trust)

    async def download(signer, name):
        signer.issue_cert(name).configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        async with website(redirect("/b.wav"), SOUND, tls=tls) as (url, _):
            return await fetch(StubbedFetcher(allow_private_media_urls=True), url)

    assert await download(authority, "media.test") == b"sound"
    for signer, name in ((authority, "127.0.0.1"), (authority, "other.test"), (trustme.CA(), "media.test")):
        with pytest.raises(InvalidRequestError, match="CERTIFICATE_VERIFY_FAILED"):
            await download(signer, name)


async def test_a_redirect_is_checked_again():
    async with website(redirect("/inner"), SOUND) as (url, requests):
        with pytest.raises(InvalidRequestError, match="private address"):
            await fetch(TrustsOneAddress(), url)
    assert len(requests) == 1


async def test_the_checked_address_is_used_with_the_name_as_host():
    async with website(redirect("/b.wav"), SOUND) as (url, requests):
        assert await fetch(StubbedFetcher(allow_private_media_urls=True), url) == b"sound"
    assert requests[1].startswith("GET /b.wav")
    assert "Host: media.test:" in requests[1]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", "answered 404"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", "peer closed"),
        (redirect("/again"), "redirects more than"),
        (redirect("file:///no/such/file.wav"), "not a valid"),
    ],
)
async def test_downloads_that_fail(answer, words):
    async with website(answer) as (url, _):
        with pytest.raises(InvalidRequestError, match=words):
            await fetch(StubbedFetcher(allow_private_media_urls=True), url)


async def test_a_stated_size_is_refused_before_the_body_is_read():
    async with website(b"HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n") as (url, _):
        with pytest.raises(TooLargeError, match="256 MiB"):
            await fetch(StubbedFetcher(allow_private_media_urls=True), url)


async def test_size_and_time_are_capped_for_the_whole_request():
    fetcher = StubbedFetcher(allow_private_media_urls=True)
    fetcher.max_bytes = 8
    async with website(SOUND, SOUND, None) as (url, _):
        with pytest.raises(TooLargeError):
            await fetch(fetcher, url, url)
        fetcher.max_seconds = 0.2
        with pytest.raises(InvalidRequestError, match="took more than"):
            await fetch(fetcher, url)


@pytest.mark.parametrize(
    "url", ["a.wav", "ftp://media.test/a", "http://", "http://media.test:port/", "data:text/plain,hi"]
)
async def test_what_is_no_media_url(url):
    fetcher = StubbedFetcher()
    with pytest.raises(InvalidRequestError, match="Cannot read the media URL"):
        await fetch(fetcher, url)
    assert not fetcher.looked_up


async def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    folder, outside = tmp_path / "media", tmp_path / "media-private"
    folder.mkdir()
    outside.write_bytes(b"private")
    (folder / "a b.wav").write_bytes(b"sound")
    (folder / "link").symlink_to(outside)
    fetcher, inside = StubbedFetcher(allowed_media_dir=str(folder)), (folder / "a b.wav").as_uri()
    assert await fetch(fetcher, inside) == b"sound"
    for tail in ("-private", "/link", "/../media-private", "/%2e%2e/media-private", "/missing", ""):
        with pytest.raises(InvalidRequestError, match="not a file under"):
            await fetch(fetcher, folder.as_uri() + tail)
    with pytest.raises(InvalidRequestError, match="only with --allowed-media-dir"):
        await fetch(StubbedFetcher(), inside)
