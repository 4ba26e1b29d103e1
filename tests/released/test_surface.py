"""A program written against a release keeps working. `make lint-protos` holds the protos to the same."""

import subprocess
import sys

import pytest
import websockets

from tests.gateway import scripted
from tests.released import commands, python_names, servers
from tests.released.record import recorded


def missing(released, now):
    """Additions are fine."""
    gone = {name: sorted(set(facts) - set(now.get(name, ()))) for name, facts in released.items()}
    return {name: facts for name, facts in gone.items() if facts or name not in now}


def test_python_names_keep_their_members_and_arguments():
    problems = []
    for path, released in recorded("python").items():
        try:
            problems += python_names.breaks(path, released, python_names.resolve(path))
        except (ImportError, AttributeError) as error:
            problems.append(f"{path} cannot be imported: {error}")
    assert problems == []


def _before(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("after", "is_broken"),
    [
        (lambda a=0, b=1, d=3, *, c=2, e=4: None, False),
        (lambda x, b=1, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
        (None, True),
    ],
)
def test_only_a_change_that_breaks_a_caller_is_reported(after, is_broken):
    assert bool(list(python_names.breaks("f", python_names.describe(_before), after))) == is_broken


def test_commands_keep_their_flags():
    assert missing(recorded("commands"), commands.commands()) == {}


def test_entry_points_keep_their_names():
    assert missing(recorded("entry_points"), commands.entry_points()) == {}


@pytest.mark.parametrize("module", ["tutti.probe", "tutti_gateway.probe"])
def test_the_probes_run_as_programs(module):
    address = f"{scripted.HOST}:{scripted.unused_port()}"
    result = subprocess.run([sys.executable, "-m", module, address], capture_output=True, text=True)
    assert result.returncode == 1
    assert address in result.stdout + result.stderr


async def test_routes_answer_and_keep_their_fields():
    async with scripted.gateway(*servers.four_stages()) as gateway:
        assert missing(recorded("routes"), await servers.routes(gateway.http)) == {}
        for route in (*recorded("routes"), "GET /", "GET /docs", "GET /openapi.json", "HEAD /health"):
            method, path = route.replace("{name}", "toy-thinker").split()
            assert (await gateway.http.request(method, path)).status_code not in (404, 405), route
        url = gateway.http.base_url.copy_with(scheme="ws", path="/v1/realtime")
        async with websockets.connect(str(url), proxy=None) as socket:
            assert "session.created" in await socket.recv()


async def test_the_gateways_metrics_keep_their_names_and_labels():
    async with scripted.gateway(*servers.four_stages()) as gateway:
        assert missing(recorded("gateway_metrics"), await servers.gateway_metrics(gateway.http)) == {}


def test_a_stages_metrics_keep_their_names_and_labels():
    assert missing(recorded("stage_metrics"), servers.stage_metrics()) == {}
