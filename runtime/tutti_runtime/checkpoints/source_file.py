"""Tells one file of weights from another, and notices when it is replaced, without reading all of it."""

import functools
import hashlib
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 16, 4096


class SourceFile:
    """The file that lay at `path` when this was made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status = _status(path)
        self.size = self._status[1]

    def has_changed(self) -> bool:
        try:
            return _status(self.path) != self._status
        except OSError:
            return True

    @functools.cached_property
    def identity(self) -> str:
        """The same at every start, until the file changes. Some file systems renumber inodes when mounted.

        A copy can keep a file's size and its time of modification, but not its `ctime`. The samples are
        for exFAT and object stores, which keep no `ctime`, and for folders that swap their names.
        """
        digest = hashlib.sha256(repr((str(self.path.resolve()), self._status[1:])).encode())
        with self.path.open("rb", buffering=0) as file:
            for sample in range(_SAMPLES):
                file.seek(self.size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()


def _status(path: Path) -> tuple[int, int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
