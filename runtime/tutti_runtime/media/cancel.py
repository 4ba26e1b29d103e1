"""Cancellation of work that runs on another thread."""

from collections.abc import Callable

Cancelled = Callable[[], bool]


class CancelledError(Exception):
    """Raised in place of a result, so that a partial result is never mistaken for a complete one."""


def never() -> bool:
    return False


def stop_if(cancelled: Cancelled) -> None:
    if cancelled():
        raise CancelledError
