"""The API key and the client secrets, checked the same way by every API."""

import hashlib
import hmac

from tutti.errors import UnauthenticatedError
from tutti_gateway.security import client_secrets
from tutti_gateway.security.client_secrets import ClientSecret

# The key in a request's state for the client secret that it came with, or None.
CLIENT_SECRET = "client_secret"
REALTIME_PATH = "/v1/realtime"
CALLS_PATH = f"{REALTIME_PATH}/calls"


def check_key(api_key: str | None, authorization: bytes, path: str = "") -> ClientSecret | None:
    """Returns the client secret, if one was sent to a path that takes it."""
    scheme, _, offered = authorization.partition(b" ")
    offered = offered.strip() if scheme.lower() == b"bearer" else b""
    # Digests have a fixed length, so the timing does not reveal the key's length either.
    if api_key and hmac.compare_digest(_digest(offered), _digest(api_key.encode(errors="surrogateescape"))):
        return None
    is_secret = offered.startswith(client_secrets.PREFIX.encode())
    if is_secret and (path in (REALTIME_PATH, CALLS_PATH) or path.startswith(f"{CALLS_PATH}/")):
        return client_secrets.unseal(offered, api_key)
    if is_secret:
        cause = "A client secret opens only Realtime sessions and calls"
    elif api_key:
        cause = "The API key is wrong" if authorization else "This server needs an API key"
    else:
        return None
    raise UnauthenticatedError(f"{cause}. Send `Authorization: Bearer KEY`.", code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
