"""What Tutti needs from a model's repository, on any hub."""

import contextlib
import errno
import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

USE_MODELSCOPE, MODELSCOPE_NAMES = "TUTTI_USE_MODELSCOPE", "TUTTI_MODELSCOPE_NAMES"

_DISK_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.ENOENT,
)


class Repository(ABC):
    """Its methods raise their client's own errors, which `explain` puts in words."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def cached(self, filename: str) -> Path | None: ...

    @abstractmethod
    def fetch(self, filename: str, is_optional: bool) -> Path | None:
        """The cached file, or else a download. None if the model has no such file."""

    @abstractmethod
    def must_use_cache(self) -> bool:
        """Whether the model has been loaded before, and the hub does not answer now."""

    @abstractmethod
    def why_uncached(self) -> str:
        """Why a file that was not found may exist after all, as a clause. "" if the hub has answered."""

    @abstractmethod
    def explain(self, error: Exception) -> tuple[str, str]:
        """Why a download failed, and what to do."""

    @abstractmethod
    def _snapshot(self) -> Path | None:
        """The folder that holds the cached files."""

    @abstractmethod
    def _notes_folder(self) -> Path:
        """Where the hub's answers other than whole files are kept."""

    @abstractmethod
    def _download_listing(self) -> dict[str, int]: ...

    @abstractmethod
    def _download_start(self, filename: str, count: int) -> bytes: ...

    def listing(self, refresh: bool = False) -> dict[str, int]:
        """Each file's size. Without the hub or an earlier answer from it, these are the cached files.

        With `refresh`, only a new answer will do.
        """
        try:
            answer = self._remembered(
                "listing", lambda: json.dumps(self._download_listing()).encode(), refresh
            )
        except Exception:
            if not refresh and (snapshot := self._snapshot()) and (cached := sizes_in(snapshot)):
                return cached
            raise
        return dict(json.loads(answer))

    def first_bytes(self, filename: str, count: int) -> bytes:
        return self._remembered(f"{count}/{filename}", lambda: self._download_start(filename, count))

    def _note(self, key: str) -> Path:
        return self._notes_folder() / uuid.uuid5(uuid.NAMESPACE_URL, key).hex

    def _remembered(self, key: str, download: Callable[[], bytes], refresh: bool = False) -> bytes:
        """As with a whole file, a later start does not ask the hub again."""
        path = self._note(key)
        if not refresh:
            with contextlib.suppress(OSError):
                return path.read_bytes()
        content, partial = download(), path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):  # A read-only cache only loses the memory.
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(path)
        return content


def sizes_in(folder: Path, pattern: str = "**/*") -> dict[str, int]:
    files = (path for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def start_of(chunks: Iterable[bytes], count: int) -> bytes:
    """A server may ignore a request's range, and send the whole file."""
    start = bytearray()
    for chunk in chunks:
        start += chunk
        if len(start) >= count:
            break
    return bytes(start[:count])


def is_disk_error(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200].rstrip(".")
