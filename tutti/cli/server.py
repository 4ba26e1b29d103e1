"""Chooses a command's server: the one at --url, the one at the default address, or a new one."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import httpx

from tutti import families
from tutti.flags import add_flags, add_option, read_flags
from tutti.rest import Json, base_url, client_options
from tutti.settings import ComputeSettings, DoorSettings
from tutti.supervisor import Supervisor

_HEALTH_SECONDS = 10


def add_server_arguments(parser: argparse.ArgumentParser, default: str = "") -> None:
    default = default or f"{DoorSettings().url} if it serves the model, else a new server"
    parser.add_argument(
        "--url", default=os.environ.get("TUTTI_URL"), help=f"also TUTTI_URL (default: {default})"
    )
    key = os.environ.get("TUTTI_API_KEY")
    add_option(parser, "api-key", default=key, metavar="KEY", help="also TUTTI_API_KEY")
    parser.add_argument(
        "--ssl-ca-certs",
        default=os.environ.get("TUTTI_SSL_CA_CERTS"),
        metavar="FILE",
        help="the private authority that signed an https server's certificate; also TUTTI_SSL_CA_CERTS",
    )


def add_stage_arguments(parser: argparse.ArgumentParser) -> None:
    stages = parser.add_argument_group("stages", "Each also has a form for one stage, as --talker-device.")
    add_flags(stages, ComputeSettings)
    for role in families.stage_names():
        add_flags(stages, ComputeSettings, f"{role}_")


def stage_overrides(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    return {role: read_flags(args, ComputeSettings, f"{role}_") for role in families.stage_names()}


def health(url: str) -> Json:
    """The body of /health at `url`, ready or not. Empty if Tutti is not there."""
    with (
        contextlib.suppress(httpx.HTTPError, ValueError, KeyError, TypeError),
        httpx.Client(**client_options(url, None)) as client,
    ):
        answer: Json = client.get("/health", timeout=_HEALTH_SECONDS).json()
        if answer["server"] == "tutti":
            return answer
    return {}


def serves(url: str, model: str | None) -> bool:
    """Whether Tutti at `url` serves `model`. A server that is still loading names no model, and counts."""
    state = health(url)
    names = [name for other in state.get("models", ()) for name in (other["id"], *other["aliases"])]
    return bool(state) and (not model or model in names or state.get("model") in (None, model))


@contextlib.contextmanager
def gateway(url: str | None, will_do: Callable[[str], bool], own: Callable[[], Supervisor]) -> Iterator[str]:
    """Gives `url`, or the default address if `will_do` accepts it, or else starts a server with `own`."""
    default = DoorSettings().url
    if url or will_do(default):
        yield base_url(url or default)
        return
    print(f"tutti: nothing at {default} serves this, so starting a server.", file=sys.stderr)
    with own() as supervisor:
        yield supervisor.url
