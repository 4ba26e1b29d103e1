"""The weight cache's folder. Any number of processes may use it, or delete it, at any time.

A file is written under a temporary name and then renamed, and is never changed. It is not flushed to disk:
if the power fails, its checksum tells.
"""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tutti_runtime.checkpoints.cache.entry import DamagedEntryError, Entry, Products, entry_bytes, write_entry

logger = logging.getLogger(__name__)

# The folder may be one that the user named, so no other file in it is counted or deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.packed(\.\w+\.tmp)?")
_DISK_RESERVE_BYTES = 2 << 30
# Other processes write too, so the folder is measured again after this much, or after a 16th of its room.
_BYTES_BETWEEN_SCANS = 256 << 20
_UNUSED_SECONDS = 30 * 86400
# The stages of one server start within this time of each other.
_START_SECONDS = 60


class _File(NamedTuple):
    last_used: float
    size: int
    path: Path


class CacheFolder:
    """A key is 32 hexadecimal digits. No failure of the disk is raised: the caller then does without."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        # Files that were used since then are not evicted. A model that is too large would evict itself.
        self._started = time.time() - _START_SECONDS
        self._room = 0
        self._has_written = self._has_given_up = False

    def get(self, key: str, huge_pages: bool = True) -> Entry | None:
        path = self._path / f"{key}.packed"
        with contextlib.suppress(OSError):
            os.utime(path)
        with contextlib.suppress(OSError):
            try:
                return Entry(path, key, huge_pages)
            except DamagedEntryError:
                logger.warning("%s is damaged, so its weights are read from the checkpoint again", path)
                path.unlink()
        return None

    def put(self, key: str, products: Products, spared: int = 0, huge_pages: bool = True) -> Entry | None:
        """`spared` is the disk space that the caller will need, beyond the reserve."""
        if self._has_given_up:
            return None
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._claim(entry_bytes(products), _DISK_RESERVE_BYTES + spared)
            self._write(key, products, huge_pages)
        except FileNotFoundError:  # The folder was deleted meanwhile. The next entry makes it again.
            return None
        except OSError as error:
            self._has_given_up = True
            logger.warning(
                "no more weights are cached in %s (%s), so the next start packs them again. "
                "--weight-cache-dir names another folder, or none",
                self._path,
                error.strerror or error,
            )
            return None
        if not self._has_written:
            self._has_written = True
            logger.info("keeping packed weights in %s, so that the next start is faster", self._path)
        return self.get(key, huge_pages)

    def _write(self, key: str, products: Products, huge_pages: bool) -> None:
        descriptor, name = tempfile.mkstemp(".tmp", f"{key}.packed.", self._path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                write_entry(file, key, products, huge_pages)
                file.flush()
                Path(name).replace(self._path / f"{key}.packed")
        finally:
            Path(name).unlink(missing_ok=True)

    def _claim(self, size: int, reserve: int) -> None:
        if size > self._room:
            self._room = size + min((self._make_room(size, reserve) - size) // 16, _BYTES_BETWEEN_SCANS)
        self._room -= size

    def _make_room(self, size: int, reserve: int) -> int:
        """Evicts the files that were used least recently. Returns the bytes that may now be written."""
        files = sorted(self._scan())
        in_cache = self._max_bytes - sum(file.size for file in files)
        on_disk = shutil.disk_usage(self._path).free - reserve
        evictable = [file for file in files if file.last_used < self._started]
        if 0 < size - min(in_cache, on_disk) <= sum(file.size for file in evictable):
            for file in evictable:
                file.path.unlink(missing_ok=True)
                in_cache, on_disk = in_cache + file.size, on_disk + file.size
                if min(in_cache, on_disk) >= size:
                    break
            # A file that a running server maps keeps its room on the disk, even when it is deleted.
            on_disk = shutil.disk_usage(self._path).free - reserve
        if min(in_cache, on_disk) < size:
            is_at_limit = in_cache <= on_disk
            raise OSError("it has reached --weight-cache-bytes" if is_at_limit else "the disk is nearly full")
        return min(in_cache, on_disk)

    def _scan(self) -> list[_File]:
        """The cache's files, after deleting those long unused, and those that a crash left half written."""
        files, now = [], time.time()
        for path in self._path.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    if now - status.st_mtime > _UNUSED_SECONDS or (status.st_size and _is_abandoned(path)):
                        path.unlink()
                    else:
                        files.append(_File(status.st_mtime, status.st_size, path))
        return files


def _is_abandoned(path: Path) -> bool:
    """A writer holds a lock on its temporary file from before the first byte until the rename."""
    if path.suffix == ".tmp":
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    return False
