"""Which web pages may use the API: CORS, and checks of the Origin and Host headers.

A browser hides the answers from other sites' pages, but it still sends their form posts and opens their
WebSockets. A site can also point its own name at this machine (DNS rebinding), and pose as our own page.
"""

import ipaddress

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tutti.errors import InvalidRequestError, quoted
from tutti.settings import DoorSettings

# Public DNS has no names with these endings.
_LOCAL_ENDINGS = (".localhost", ".localdomain", ".local", ".lan", ".internal", ".home.arpa", ".svc")


class ForbiddenError(InvalidRequestError):
    http_status = 403


def with_cors(app: ASGIApp, settings: DoorSettings) -> ASGIApp:
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        expose_headers=("*",),
    )


def check_origin(settings: DoorSettings, headers: Headers) -> None:
    origin, host = headers.get("origin"), headers.get("host", "").lower()
    if "*" in settings.allowed_origins or origin in settings.allowed_origins:
        return
    if origin is not None and not _is_own_page(origin, host, headers):
        raise ForbiddenError(
            f"A page from {quoted(origin)} may not use this server. Add it to --allowed-origins.",
            code="cross_origin",
        )
    # A page that uses DNS rebinding has no key, and its browser refuses our certificate.
    is_exposed = not (settings.api_key or settings.ssl_certfile)
    # On a network, programs use any name that the machine has. Few of them send an origin.
    if is_exposed and (settings.is_loopback or origin) and not _is_known(_name_of(host), settings):
        raise ForbiddenError(
            f"This server has no API key, so it does not answer to the name {quoted(_name_of(host))}. "
            "Use its address, or start it with --api-key, or add the name's URL to --allowed-origins.",
            code="unknown_host",
        )


def _is_own_page(origin: str, host: str, headers: Headers) -> bool:
    # A proxy may have changed `Host`. `Sec-Fetch-Site` still holds then, and only the browser can set it.
    return origin.partition("://")[2].lower() == host or headers.get("sec-fetch-site") == "same-origin"


def _is_known(name: str, settings: DoorSettings) -> bool:
    allowed = (_name_of(origin.partition("://")[2]) for origin in settings.allowed_origins)
    if "." not in name or name.endswith(_LOCAL_ENDINGS) or name in (settings.host.lower(), *allowed):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _name_of(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")
