"""Loads a stage's model on a thread: at start-up, or with `--background` when a request first needs it."""

import asyncio
import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from tutti import downloads
from tutti.v1.stage_pb2 import Loading

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


class Loader:
    """Callers share one load. After a load that failed, the next caller tries again."""

    def __init__(self, load: Callable[[], None]) -> None:
        self._load = load
        self._attempt: Future[None] | None = None

    async def wait(self) -> None:
        if self._attempt is None or (self._attempt.done() and self._attempt.exception()):
            self._attempt = Future()
            self._attempt.set_running_or_notify_cancel()  # A caller that leaves must not cancel it.
            threading.Thread(target=self._run, args=(self._attempt,), name="load", daemon=True).start()
        await asyncio.wrap_future(self._attempt)

    def progress(self, model: str) -> Loading:
        if self._attempt is None:
            return Loading(model=model, state="waiting")
        if self._attempt.done() and self._attempt.exception():
            return Loading(model=model, state="failed")
        done, total = downloads.progress()
        state = "downloading" if total else "loading"
        return Loading(model=model, state=state, downloaded_bytes=done, total_bytes=total)

    def _run(self, attempt: Future[None]) -> None:
        try:
            with _collecting_once():
                self._load()
            attempt.set_result(None)
        except BaseException as error:
            attempt.set_exception(error)


@contextlib.contextmanager
def _collecting_once() -> Iterator[None]:
    """Imports and a model are mostly objects that live for ever, which the collector would search in vain."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    gc.freeze()
