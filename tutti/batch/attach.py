"""Turns a batch line's message parts into OpenAI's form, and embeds the media files that they name."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tutti.batch.rows import MEDIA_KINDS
from tutti.errors import InvalidRequestError, TooLargeError, quoted
from tutti.rest import Json, data_url

# As base64, this much fills the largest body that the gateway takes.
MAX_FILE_BYTES = 191 << 20

_FETCHED_BY_THE_SERVER = re.compile("(https?|data):", re.IGNORECASE)
_MEDIA_FIELDS = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url")}


class Attached:
    """Finds the files at once, so that their size is known. They are read only when asked for."""

    def __init__(self, body: Json, folder: Path) -> None:
        self._folder = folder
        self._files: list[Path] = []
        self.file_bytes = 0
        turns = body.get("messages")
        self._body = body | {"messages": list(map(self._turn, turns))} if isinstance(turns, list) else body
        if self.file_bytes > MAX_FILE_BYTES:
            raise TooLargeError(
                f"Its files have {self.file_bytes >> 20} MiB, and the limit is {MAX_FILE_BYTES >> 20} MiB. "
                "Encode them at a lower resolution or frame rate: the model sees far fewer pixels anyway."
            )

    def encode(self) -> bytes:
        with _reading():
            return json.dumps(self._body, default=lambda path: data_url(path.read_bytes())).encode()

    def digests(self) -> list[str]:
        with _reading():
            return list(map(_digest, self._files))

    # Malformed input is sent unchanged, so that the server reports it.

    def _turn(self, turn: Any) -> Any:
        if isinstance(turn, dict) and isinstance(turn.get("content"), list):
            return turn | {"content": [self._part(x) if isinstance(x, dict) else x for x in turn["content"]]}
        return turn

    def _part(self, given: Json) -> Json:
        # A table that was exported as JSON gives each part the others' fields, as nulls.
        part = {name: value for name, value in given.items() if value is not None}
        for name, kind in _MEDIA_FIELDS.items():
            if name in part and part.get("type", kind) in (kind, f"{kind}_url"):
                source = part.pop(name)
                source = source if isinstance(source, dict) else {"url": source}
                located = source | {"url": self._locate(source.get("url"), kind)}
                return part | {"type": f"{kind}_url", f"{kind}_url": located}
        return {"type": "text", **part}

    def _locate(self, location: Any, kind: str) -> str | Path:
        if not isinstance(location, str):
            raise InvalidRequestError(f"A part's {kind} is {quoted(location)}. Give one path or URL.")
        if _FETCHED_BY_THE_SERVER.match(location):
            return location
        name = location.removeprefix("file://")
        # Qwen's tools write file: URLs unescaped, and Windows writes backslashes.
        for spelling in (name, unquote(name), name.replace("\\", "/")):
            try:
                if (path := self._folder / Path(spelling).expanduser()).is_file():
                    self.file_bytes += path.stat().st_size
                    self._files.append(path)
                    return path
            except (OSError, RuntimeError):
                continue
        raise InvalidRequestError(
            f"There is no file {quoted(location, 200)}. A path is relative to the input file's folder."
        )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {quoted(error.filename, 200)}: {error.strerror}.") from None
