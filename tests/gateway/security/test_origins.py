"""Web pages, as the headers that a browser would send for them. Every request goes to our own gateway."""

import pytest
from starlette.datastructures import Headers

from tests.gateway.api.realtime.test_session import refusal, socket
from tests.gateway.scripted import QUESTION, Stage, gateway
from tutti.settings import DoorSettings, GatewaySettings, origins
from tutti_gateway import server
from tutti_gateway.security.origins import ForbiddenError, check_origin

APP = "https://app.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
WIDE = {"host": "0.0.0.0"}


async def test_by_default_another_sites_page_gets_nothing_done():
    async with gateway(thinker := Stage("thinker")) as apis:
        form = await apis.chat(QUESTION, headers={"origin": APP, "content-type": "text/plain"})
        asked = await apis.http.options("/v1/chat/completions", headers={"origin": APP, **PREFLIGHT})
        rebound = await apis.http.get("/metrics", headers={"host": "app.example:8000"})
        assert not thinker.starts
        assert (await apis.chat(QUESTION, headers={"origin": apis.gateway.settings.url})).is_success
    for answer in (form, asked, rebound):
        assert (answer.status_code, "access-control-allow-origin" in answer.headers) == (403, False)
        assert "--allowed-origins" in answer.text


async def test_an_allowed_page_can_read_answers_and_errors_but_still_needs_the_key():
    page, key = {"origin": APP}, {"authorization": "Bearer sesame"}
    async with gateway(Stage("thinker"), allowed_origins=(APP,), api_key="sesame") as apis:
        answers = [
            await apis.http.options("/v1/chat/completions", headers=page | PREFLIGHT),
            await apis.chat(QUESTION, headers=page | key),
            await apis.chat(QUESTION, headers=page),
            await apis.chat(QUESTION, headers={"origin": f"{APP}.net"} | key),
        ]
        async with socket(apis, origin=APP, additional_headers=key) as browser:
            assert "session.created" in await browser.recv()
        assert await refusal(apis, origin=f"{APP}.net", additional_headers=key) == (403, "cross_origin")
    found = [(x.status_code, x.headers.get("access-control-allow-origin")) for x in answers]
    assert found == [(200, APP), (200, APP), (401, APP), (403, None)]


@pytest.mark.parametrize(
    ("settings", "headers", "code"),
    [
        ({}, {"host": "localhost:8000", "origin": "http://localhost:8000"}, None),
        ({}, {"host": "[::1]:8000", "origin": "http://[::1]:8000"}, None),
        ({}, {"host": "host.docker.internal:8000"}, None),
        ({}, {"host": "localhost:8000", "origin": "http://localhost:3000"}, "cross_origin"),
        ({}, {"host": "localhost:8000", "origin": "null"}, "cross_origin"),
        ({}, {"host": "127.0.0.1:8000", "origin": APP, "sec-fetch-site": "same-origin"}, None),
        ({}, {"host": "127.0.0.1:8000", "origin": APP, "sec-fetch-site": "same-site"}, "cross_origin"),
        ({}, {"host": "app.example", "origin": APP, "sec-fetch-site": "same-origin"}, "unknown_host"),
        ({}, {"host": "127.0.0.1.app.example"}, "unknown_host"),
        ({"api_key": "sesame"}, {"host": "app.example", "origin": APP}, None),
        ({"allowed_origins": (APP,)}, {"host": "app.example"}, None),
        ({"allowed_origins": ("*",)}, {"host": "localhost", "origin": "null"}, None),
        (WIDE, {"host": "app.example"}, None),
        (WIDE, {"host": "gpu1:8000", "origin": "http://gpu1:8000"}, None),
        (WIDE, {"host": "app.example", "origin": APP}, "unknown_host"),
        # As the package websocket-client connects inside a cluster.
        (WIDE, {"host": "api.tutti.svc:8000", "origin": "http://api.tutti.svc:8000"}, None),
        (
            WIDE,
            {"host": "api.tutti.svc.cluster.local.", "origin": "http://api.tutti.svc.cluster.local."},
            None,
        ),
        (WIDE, {"host": "gpu1.lan:8000", "origin": "http://gpu1.lan:8000"}, None),
        ({}, {"host": "localhost.localdomain:8000"}, None),
        ({}, {"host": "app.example."}, "unknown_host"),
    ],
)
def test_which_origins_and_hosts_are_allowed(settings, headers, code):
    try:
        found = check_origin(DoorSettings(**settings), Headers(headers))
    except ForbiddenError as error:
        found = error.code
    assert found == code


def test_origins_are_read_as_a_browser_spells_them():
    expected = (APP, "http://[::1]:3000")
    assert origins("HTTPS://App.example:443/, http://[::1]:3000") == expected
    assert origins(f'["{APP}", "http://[::1]:3000"]') == expected
    for text in ("app.example", f"{APP}/page", "https://*.example"):
        with pytest.raises(ValueError, match="such as"):
            origins(text)


def test_only_a_public_address_without_a_key_gets_a_warning(caplog):
    """Nothing is bound here."""
    for settings, warns in (({}, False), (WIDE, True), (WIDE | {"api_key": "x"}, False)):
        caplog.clear()
        server._announce(GatewaySettings(**settings), "")
        assert ("Set --api-key" in caplog.text) == warns
