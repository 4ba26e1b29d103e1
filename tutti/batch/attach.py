"""Turns a batch line's message parts into OpenAI's form, and embeds the media files that they name."""

import base64
import contextlib
import hashlib
import io
import json
import re
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from tutti.batch.fields import is_empty
from tutti.batch.media import MEDIA_KINDS, SOURCE_FIELDS
from tutti.errors import InvalidRequestError, TooLargeError, quoted
from tutti.files import media_kind
from tutti.rest import Json, data_url

# As base64, this much fills the largest body that the gateway takes.
MAX_FILE_BYTES = 191 << 20

# Anything shorter is a path, even if it has only the characters of base64.
_SHORTEST_BASE64 = 64
_FETCHED_BY_THE_SERVER = re.compile("(https?|data):", re.IGNORECASE)
_MEDIA_FIELDS = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url")}
# These describe a file, and the server reads the same from its bytes.
_DESCRIPTIONS = ("sampling_rate", "sample_rate", "format", "mime_type", "type", "width", "height")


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
        if (kind := part.get("type")) in MEDIA_KINDS and part.keys().isdisjoint(_MEDIA_FIELDS):
            # transformers' form: {"type": "image", "path": ...}.
            part[kind] = {name: part.pop(name) for name in SOURCE_FIELDS if name in part}
        for name, kind in _MEDIA_FIELDS.items():
            if name in part and part.get("type", kind) in (kind, f"{kind}_url"):
                source = part.pop(name)
                source = source if isinstance(source, dict) else {"url": source}
                options = {x: y for x, y in source.items() if x not in (*SOURCE_FIELDS, *_DESCRIPTIONS)}
                located = options | {"url": self._content(source, kind)}
                return part | {"type": f"{kind}_url", f"{kind}_url": located}
        return {"type": "text", **part}

    def _content(self, source: Json, kind: str) -> str | Path:
        """In Hugging Face's data sets, the `path` beside `bytes` or an `array` is the file's old name."""
        name = next((name for name in SOURCE_FIELDS if not is_empty(source.get(name))), "url")
        value = source.get(name)
        if name in ("url", "path", "src") or _FETCHED_BY_THE_SERVER.match(str(value)[:10]):
            return self._locate(value, kind)
        data = _wav(value, source.get("sampling_rate")) if name == "array" else _bytes(value)
        if not data:
            raise InvalidRequestError(
                f"A part's {kind} has the {name} {quoted(value)}. Give the file as base64, or by its path."
            )
        return self._embedded(data)

    def _embedded(self, data: bytes) -> str:
        self.file_bytes += len(data)
        return data_url(data)

    def _locate(self, location: Any, kind: str) -> str | Path:
        if kind == "video" and isinstance(location, list):
            raise InvalidRequestError("A video is a list of frames. Give one video file, or send images.")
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
        if len(location) >= _SHORTEST_BASE64 and (data := _bytes(location)) and media_kind(data) == kind:
            return self._embedded(data)
        raise InvalidRequestError(
            f"There is no file {quoted(location, 200)}. A path is relative to the input file's folder."
        )


def _bytes(value: Any) -> bytes | None:
    """JSON holds bytes as base64, or as a list of numbers."""
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        return (
            bytes(value)
            if isinstance(value, list)
            else base64.b64decode("".join(value.split()), validate=True)
        )
    return None


def _wav(samples: Any, rate: Any) -> bytes:
    try:
        pcm = np.asarray(samples, np.float32)
        if pcm.ndim != 1 or not np.abs(pcm).max() < 2 or not 0 < rate < 1e6:
            raise ValueError
    except (ValueError, TypeError):
        raise InvalidRequestError(
            "An audio array must be one channel of samples from -1 to 1, with a sampling_rate beside it."
        ) from None
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, int(rate), 0, "NONE", ""))
        file.writeframes((pcm * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {quoted(error.filename, 200)}: {error.strerror}.") from None
