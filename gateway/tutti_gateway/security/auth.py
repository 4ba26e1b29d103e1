"""The API key, checked the same way by every API."""

import hashlib
import hmac

from tutti.errors import UnauthenticatedError


def check_key(api_key: str | None, authorization: bytes) -> None:
    if not api_key:
        return
    scheme, _, offered = authorization.partition(b" ")
    # Digests have a fixed length, so the timing does not reveal the key's length either.
    matches = hmac.compare_digest(_digest(offered.strip()), _digest(api_key.encode(errors="surrogateescape")))
    if not matches or scheme.lower() != b"bearer":
        cause = "The API key is wrong" if authorization else "This server needs an API key"
        raise UnauthenticatedError(f"{cause}. Send `Authorization: Bearer KEY`.", code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
