"""Client secrets: what they open, what they carry, and where they hold."""

import base64
import json
import logging
import random
import time
import zlib

import grpc
import openai
import pytest

from tests.gateway.api.realtime.client import connect
from tests.gateway.api.realtime.test_session import refusal, socket
from tests.gateway.api.realtime.transport.caller import CALLS, sdk
from tests.gateway.scripted import Stage, gateway
from tutti.errors import UnauthenticatedError
from tutti.v1.gateway_pb2 import GatewayServiceDescribeRequest
from tutti_gateway.security.client_secrets import PREFIX, ClientSecret, unseal

SECRETS = "/v1/realtime/client_secrets"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def hard_to_compress(length):
    return random.Random(0).randbytes(length // 2).hex()


@pytest.mark.parametrize("api_key", ["sesame", pytest.param(None, marks=pytest.mark.slow)])
async def test_a_secret_opens_realtime_on_another_replica_and_nothing_else(api_key, caplog):
    caplog.set_level(logging.DEBUG, "tutti")
    settings = {"type": "realtime", "instructions": hard_to_compress(50_000), "max_output_tokens": 7}
    async with gateway(Stage("thinker"), api_key=api_key) as apis:
        secrets = sdk(apis, api_key or "none").realtime.client_secrets
        secret = await secrets.create(session=settings, expires_after={"seconds": 900})
    assert secret.expires_at == pytest.approx(time.time() + 900, abs=100)
    assert (secret.session.max_output_tokens, secret.warnings[0]["code"]) == (7, "long_client_secret")
    async with gateway(Stage("thinker"), api_key=api_key) as apis:
        async with connect(apis.http.base_url, secret.value) as client:
            assert client.seen[0].session.instructions == settings["instructions"]
        async with socket(apis, subprotocols=["realtime", f"openai-insecure-api-key.{secret.value}"]) as page:
            assert json.loads(await page.recv())["session"]["max_output_tokens"] == 7
            assert page.subprotocol == "realtime"
        for path, methods in (await apis.http.get("/openapi.json")).json()["paths"].items():
            for method in () if path.startswith((CALLS, "/health", "/metrics")) else methods:
                response = await apis.http.request(method, path, headers=bearer(secret.value))
                assert (response.status_code, "only Realtime" in response.text) == (401, True), path
        key = {"additional_headers": bearer(secret.value)}
        assert await refusal(apis, "/v1/audio/speech/stream", **key) == (401, "invalid_api_key")
        short = ClientSecret(secret.expires_at, {}).seal(api_key)
        with pytest.raises(grpc.aio.AioRpcError, match="only Realtime"):
            await apis.grpc.Describe(GatewayServiceDescribeRequest(), metadata=tuple(bearer(short).items()))
    logged = [
        f"{x.getMessage()} {getattr(x, 'fields', '')}" for x in caplog.records if x.name.startswith("tutti")
    ]
    assert logged and not any(PREFIX in line for line in logged)


def test_a_secret_cannot_be_read_changed_or_used_late():
    secret = ClientSecret(int(time.time()) + 600, {"instructions": "Be brief."})
    value = secret.seal("sesame").encode()
    assert unseal(value, "sesame") == secret
    sealed = base64.urlsafe_b64decode(value[len(PREFIX) :] + b"==")
    assert zlib.compress(json.dumps([secret.expires_at, secret.session]).encode())[:8] not in sealed
    changed = [
        value[:n] + (b"A" if value[n] != 65 else b"B") + value[n + 1 :] for n in range(9, len(value) - 1)
    ]
    for bad in (*changed, value[:-5], value[:12], PREFIX.encode(), secret.seal(None).encode()):
        with pytest.raises(UnauthenticatedError, match="damaged"):
            unseal(bad, "sesame")
    with pytest.raises(UnauthenticatedError, match="expired"):
        unseal(ClientSecret(int(time.time()), {}).seal("sesame").encode(), "sesame")


async def test_bad_settings_are_refused_at_once_and_a_secret_keeps_to_its_model():
    async with gateway(Stage("thinker"), Stage("thinker", model="large"), api_key="sesame") as apis:
        assert (await apis.http.post(SECRETS)).status_code == 401
        assert (await apis.http.post(SECRETS, headers=bearer("sesame"))).json()["value"].startswith("ek_")
        secrets = sdk(apis, "sesame").realtime.client_secrets
        for body, words in (
            ({"expires_after": {"seconds": 7201}}, "expires_after.seconds"),
            ({"session": {"max_output_tokens": 0}}, "session.max_output_tokens"),
            ({"session": {"model": "other"}}, "not served here"),
            ({"session": {"instructions": hard_to_compress(80_000)}}, "does not fit"),
        ):
            with pytest.raises(openai.APIStatusError, match=words):
                await secrets.create(**body)
        key = bearer((await secrets.create(session={"model": "toy-thinker"})).value)
        assert (await refusal(apis, "/v1/realtime?model=large", additional_headers=key))[0] == 400
        async with connect(
            apis.http.base_url, (await secrets.create(session={"model": "large"})).value
        ) as client:
            assert client.seen[0].session.model == "large"
