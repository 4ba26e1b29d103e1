"""Points each framework at the server, and keeps it from contacting any other host."""

import os
import sys

import pytest

from tests.clients.caller import URL, Caller
from tests.support.loopback import is_loopback
from tutti import telemetry

# With a user's LiveKit key, for one, turns would be detected in LiveKit's cloud.
_USERS_SETTINGS = ("OPENAI_", "LIVEKIT_", "LANGCHAIN_", "LANGSMITH_", "LITELLM_", "OTEL_")
for name in [name for name in os.environ if name.startswith(_USERS_SETTINGS) or "_proxy" in name.lower()]:
    del os.environ[name]
telemetry.opt_out()
os.environ.update(
    OPENAI_BASE_URL=f"{URL}/v1",
    OPENAI_API_KEY="none",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    # LiteLLM would download these two tables, and read the nearest .env file.
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_MODE="PRODUCTION",
)

_other_hosts = []


def _refuse_other_hosts(event, arguments):
    """An audit hook, not a fixture, since frameworks also fetch as they are imported."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("localhost", b"localhost") and not is_loopback(host):
        _other_hosts.append(host)
        raise ConnectionRefusedError(f"These tests may not contact {host}.")


sys.addaudithook(_refuse_other_hosts)


@pytest.fixture(autouse=True)
def _no_other_host_was_tried():
    yield
    assert not _other_hosts


@pytest.fixture
async def caller():
    async with Caller() as caller:
        yield caller
    assert not caller.errors
