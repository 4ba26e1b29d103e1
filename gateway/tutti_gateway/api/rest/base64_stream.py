"""Base64 in pieces that may be decoded one by one, or joined as text first, as OpenAI's SDK does."""

import base64

# A multiple of 3 needs no "=", at which a decoder would stop. A multiple of 2 splits no sample.
_GROUP_BYTES = 6


class Base64Stream:
    def __init__(self) -> None:
        self._rest = b""

    def encode(self, data: bytes) -> str:
        data = self._rest + data
        end = len(data) - len(data) % _GROUP_BYTES
        self._rest = data[end:]
        return base64.b64encode(data[:end]).decode()

    def finish(self) -> str:
        return base64.b64encode(self._rest).decode()
