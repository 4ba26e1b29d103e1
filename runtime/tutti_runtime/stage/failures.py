"""The failure policy of every step loop: the engine's, the deadline worker's and the diffusion stage's.

A failed batch fails only the request at fault. A lost device or a crash of the loop ends the process, so
that it is restarted. Otherwise the stage would look healthy while every request failed or hung.
"""

import contextlib
import logging
import os
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn, TypeVar

if TYPE_CHECKING:
    from tutti_runtime.backends import Backend

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


def run_batch(
    backend: "Backend",
    batch: list[Item],
    run: Callable[[list[Item]], None],
    fail: Callable[[Item, Exception], None],
) -> None:
    """Calls `run` on the batch. If that raises, each item is run alone, and goes to `fail` if it raises too.

    This also completes a batch that was too large for memory.
    """
    try:
        return run(batch)
    except Exception as error:
        exit_if_lost(backend)
        if len(batch) == 1:
            traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
            return fail(batch[0], error)
    for item in batch:  # Outside `except`, so that the failed step's tensors are freed first.
        run_batch(backend, [item], run, fail)
    return None


def exit_if_lost(backend: "Backend") -> None:
    if backend.is_lost():
        _exit("the device is lost")


@contextlib.contextmanager
def exit_on_crash() -> Iterator[None]:
    """Decorates the function that a step loop's thread runs."""
    try:
        yield
    except BaseException:
        _exit("the step loop failed")


def _exit(reason: str) -> NoReturn:
    logger.exception("%s, so the stage ends", reason)
    os._exit(1)
