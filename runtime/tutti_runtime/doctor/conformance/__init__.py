"""The suite that every back end must pass. It compares each operation with float64 on the CPU.

It needs only torch, so the tests and `tutti doctor --check` run the same checks.
"""

import functools
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tutti.errors import SetupError
from tutti_runtime.backends.base import Backend
from tutti_runtime.backends.graphs import RecordingError
from tutti_runtime.doctor.conformance import attention, codec_ops, decoder_ops, graph_replay, quantized_ops
from tutti_runtime.doctor.conformance.harness import Check, Mismatch

__all__ = ["CHECKS", "Check", "Mismatch", "Outcome", "attempt", "run_checks"]

CHECKS = (
    *decoder_ops.CHECKS,
    *codec_ops.CHECKS,
    *attention.CHECKS,
    *quantized_ops.CHECKS,
    *graph_replay.CHECKS,
)

_OWN_FILE = re.compile(r"[/\\]tutti_[a-z0-9]+[/\\]")


@dataclass(frozen=True)
class Outcome:
    name: str
    # A back end refuses, with a SetupError, what its chip cannot do by design.
    status: Literal["ok", "refused", "failed"]
    detail: str = ""
    # The largest error, as a share of the tolerance.
    error: float = 0.0
    # Whether it failed without giving a result at all.
    crashed: bool = False


def attempt(name: str, run: Callable[[], float]) -> Outcome:
    try:
        return Outcome(name, "ok", error=run())
    except RecordingError as error:
        return Outcome(name, "failed", error.message, crashed=True)
    except SetupError as error:
        return Outcome(name, "refused", error.message)
    except Mismatch as error:
        return Outcome(name, "failed", str(error))
    except Exception as error:
        return Outcome(name, "failed", _described(error), crashed=True)


def _described(error: Exception) -> str:
    """Names the last line of Tutti's own code in the traceback: the call that failed on the device."""
    frames = traceback.extract_tb(error.__traceback__)
    last = next(frame for frame in reversed(frames) if _OWN_FILE.search(frame.filename))
    message = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {message} ({Path(last.filename).name}:{last.lineno})"


def run_checks(backend: Backend, checks: Iterable[Check] = CHECKS) -> Iterator[Outcome]:
    """Runs all the checks, even after one fails."""
    return (attempt(check.name, functools.partial(check.run, backend)) for check in checks)
