"""Short-lived keys for Realtime. A key holds its own expiry and settings, so no gateway stores anything.

It is the compressed JSON of those, encrypted and authenticated (AES-GCM) with a key derived from the API key.
"""

import base64
import functools
import json
import os
import time
import zlib
from dataclasses import dataclass, field
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from tutti.errors import TooLargeError, UnauthenticatedError

# OpenAI's libraries let a browser use a key only if it starts with "ek_".
PREFIX = "ek_tutti_"
# It travels in a header, and all of a request's headers may have 64 KiB.
MAX_LENGTH = 48_000
# Anyone can make a secret for a server with no API key, so even an authentic one is unpacked with care.
_MAX_JSON_BYTES = 4 << 20
_NONCE_BYTES = 12


@dataclass(frozen=True)
class ClientSecret:
    expires_at: int
    session: dict[str, Any]
    # Tells apart two users' secrets that were made in the same second, with the same settings.
    id: str = field(default_factory=lambda: os.urandom(8).hex())

    def seal(self, api_key: str | None) -> str:
        plain, nonce = json.dumps([self.expires_at, self.session, self.id]).encode(), os.urandom(_NONCE_BYTES)
        sealed = nonce + _cipher(api_key).encrypt(nonce, zlib.compress(plain), None)
        value = PREFIX + base64.urlsafe_b64encode(sealed).decode().rstrip("=")
        if len(value) > MAX_LENGTH or len(plain) > _MAX_JSON_BYTES:
            raise TooLargeError(
                f"The session does not fit in a client secret, which has at most {MAX_LENGTH:,} characters. "
                "Shorten its instructions and tools, or send them with session.update.",
                param="session",
                code="request_too_large",
            )
        return value


def unseal(value: bytes, api_key: str | None) -> ClientSecret:
    try:
        sealed = base64.urlsafe_b64decode(value[len(PREFIX) :] + b"==")
        packed = _cipher(api_key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
        expires_at, session, name = json.loads(zlib.decompressobj().decompress(packed, _MAX_JSON_BYTES))
        secret = ClientSecret(int(expires_at), dict(session), str(name))
    except (InvalidTag, ValueError, TypeError, zlib.error):
        problem = "The client secret is damaged, or was made with another API key. Create a new one."
        raise UnauthenticatedError(problem, code="invalid_api_key") from None
    if time.time() >= secret.expires_at:
        raise UnauthenticatedError("The client secret has expired. Create a new one.", code="invalid_api_key")
    return secret


@functools.cache
def _cipher(api_key: str | None) -> AESGCM:
    # Whoever holds a secret can test guesses at the API key offline. scrypt makes each guess slow.
    derivation = Scrypt(salt=b"tutti client secrets 1", length=32, n=1 << 14, r=8, p=1)
    return AESGCM(derivation.derive((api_key or "").encode(errors="surrogateescape")))
