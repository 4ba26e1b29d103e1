"""Counts the bytes that this process is downloading from the hub, for a stage to report."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class _File:
    done: int = 0
    total: int = 0
    is_open: bool = True


_lock = threading.Lock()
# A file that has finished counts until those beside it have too, so that the sum does not fall.
_files: list[_File] = []


def progress() -> tuple[int, int]:
    """The bytes done and in all of the downloads in progress. Both are 0 if there is none."""
    with _lock:
        return sum(min(file.done, file.total) for file in _files), sum(file.total for file in _files)


@contextlib.contextmanager
def counted() -> Iterator[Any]:
    """Wraps one file's download, and gives its `tqdm_class`."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    file = _File()

    class Bar(tqdm):
        """It counts for itself, since tqdm does not when there is no terminal."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options)  # type: ignore[no-untyped-call]
            self._bytes = options.get("initial") or 0
            file.total = options.get("total") or file.total

        def update(self, n: float | None = 1) -> Any:
            self._bytes += int(n or 0)
            file.done = max(file.done, self._bytes)  # Xet has two bars: bytes received, and bytes written.
            return super().update(n)

    with _lock:
        _files.append(file)
    try:
        yield Bar
    finally:
        with _lock:
            file.is_open = False
            if not any(other.is_open for other in _files):
                _files.clear()
