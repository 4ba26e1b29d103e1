"""TLS and the API key, on every API and with every client."""

import argparse
import asyncio
import contextlib
import dataclasses
import importlib
import json
import ssl
import types

import httpx
import pytest
import trustme
import websockets

from tests.gateway.scripted import HOST, QUESTION, Stage, chain
from tutti import rpc
from tutti.client import AsyncClient, Client
from tutti.errors import SetupError, TooLargeError, UnauthenticatedError, UnavailableError
from tutti.settings import DoorSettings, GatewaySettings
from tutti_gateway import probe
from tutti_gateway.gateway import Gateway
from tutti_gateway.security.tls import load_tls
from tutti_gateway.server import serve


def certified(folder):
    authority = trustme.CA()
    own = authority.issue_cert(HOST)
    blobs = {"authority": authority.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    blobs |= {"both": own.private_key_and_cert_chain_pem, "other_key": authority.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return types.SimpleNamespace(**{name: str(folder / name) for name in blobs})


@contextlib.asynccontextmanager
async def serving(files, *stages, **options):
    for stage in stages:
        await stage.start()
    with rpc.listen(HOST, 0) as first, rpc.listen(HOST, 0) as second:
        ports = {"port": first.getsockname()[1], "grpc_port": second.getsockname()[1]}
    settings = GatewaySettings(ssl_certfile=files.cert, ssl_keyfile=files.key, **ports)
    gateway = Gateway(dataclasses.replace(settings, **{x.role: (x.address,) for x in stages}, **options))
    task = asyncio.create_task(serve(gateway))
    await asyncio.sleep(0)  # Its first step opens the ports.
    trust = ssl.create_default_context(cafile=files.authority)
    try:
        async with httpx.AsyncClient(
            base_url=settings.url, verify=trust, trust_env=False, timeout=60
        ) as http:
            await http.get("/health")
            address = f"{HOST}:{settings.grpc_port}"
            yield types.SimpleNamespace(gateway=gateway, http=http, trust=trust, address=address)
    finally:
        gateway.shutdown.hurry()
        await task
        for stage in stages:
            await stage.stop()


async def run_here(command, *words):
    module = importlib.import_module(f"tutti.cli.{command}")
    module.add_arguments(parser := argparse.ArgumentParser())
    return await asyncio.to_thread(module.run, parser.parse_args(list(map(str, words))))


@pytest.mark.parametrize("one_file", [False, True])
async def test_every_api_has_tls_and_needs_the_key(tmp_path, one_file):
    files, key = certified(tmp_path), {"authorization": "Bearer sesame"}
    settings = {"ssl_certfile": files.both, "ssl_keyfile": None} if one_file else {}
    async with serving(files, *chain(), api_key="sesame", **settings) as apis:
        for headers, status in (({}, 401), ({"authorization": "Bearer sesam"}, 401), (key, 200)):
            answer = await apis.http.post("/v1/chat/completions", json=QUESTION, headers=headers)
            assert answer.status_code == status
        for has_tls in (True, False):
            problem = await asyncio.to_thread(probe.problem, apis.http.base_url.netloc.decode(), has_tls)
            assert bool(problem) != has_tls
        with pytest.raises(httpx.TransportError):
            await apis.http.get(apis.http.base_url.copy_with(scheme="http"))

        url, options = f"wss://{apis.http.base_url.netloc.decode()}/v1/realtime", {"ssl": apis.trust}
        with pytest.raises(websockets.InvalidStatus, match="401"):
            await websockets.connect(url, proxy=None, **options)
        async with websockets.connect(url, proxy=None, additional_headers=key, **options) as socket:
            assert json.loads(await socket.recv())["type"] == "session.created"

        with Client(apis.address, api_key="sesame", ca_certs=files.authority) as client:
            assert (await asyncio.to_thread(client.chat, "Hi", speak=True)).audio
            with pytest.raises(TooLargeError, match="4 MiB"):
                await asyncio.to_thread(client.speak, "x" * (5 << 20))
        async with AsyncClient(apis.address, api_key="sesam", ca_certs=files.authority) as client:
            calls = client.describe(), client.chat("Hi"), client.speak("Hi"), client.draw("Hi")
            for call in (*calls, client.transcribe(b"sound")):
                with pytest.raises(UnauthenticatedError):
                    await call
        for tls in (False, True):
            async with AsyncClient(apis.address, api_key="sesame", tls=tls) as client:
                with pytest.raises(UnavailableError, match="ca_certs"):
                    await client.describe()


async def test_the_commands_trust_a_private_authority_only_when_told(tmp_path, capsys):
    files = certified(tmp_path)
    (tmp_path / "input").write_text("Hi\n")
    async with serving(files, *chain(), Stage("diffusion"), api_key="sesame") as apis:
        server = "--url", apis.http.base_url, "--api-key", "sesame"
        for words in (
            ("ask", "Hi"),
            ("batch", tmp_path / "input", "-o", tmp_path / "out"),
            ("bench", "--requests", 1),
            ("image", "A cat", "--output", tmp_path / "cat.png"),
        ):
            assert await run_here(*words, *server, "--ssl-ca-certs", files.authority) == 0
        with pytest.raises(UnavailableError, match="--ssl-ca-certs"):
            await run_here("ask", "Hi", *server)
        with pytest.raises(SetupError, match="PEM"):
            await run_here("ask", "Hi", *server, "--ssl-ca-certs", tmp_path / "input")
    assert "Hello there." in capsys.readouterr().out


def test_files_that_cannot_serve_are_named_at_the_start(tmp_path):
    files = certified(tmp_path)
    for certfile, keyfile, cause in (
        (None, files.key, "Give --ssl-certfile too"),
        (files.cert, None, "its own key"),
        (files.cert, files.other_key, "MISMATCH"),
        (f"{files.cert}.lost", files.key, "cert.lost: No such file"),
    ):
        with pytest.raises(SetupError, match=cause):
            load_tls(DoorSettings(ssl_certfile=certfile, ssl_keyfile=keyfile))


async def test_a_refusal_that_races_an_upload_keeps_its_cause(tmp_path):
    files = certified(tmp_path)
    async with (
        serving(files, *chain(), api_key="sesame") as apis,
        AsyncClient(apis.address, api_key="sesam", ca_certs=files.authority) as client,
    ):
        for _ in range(10):
            calls = [client.transcribe(bytes(2 ** (20 + i % 3))) for i in range(10)]
            errors = await asyncio.gather(*calls, return_exceptions=True)
            assert {type(error) for error in errors} == {UnauthenticatedError}
