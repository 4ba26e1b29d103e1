"""Runs the checks in a child process, since a faulty kernel can crash, hang or break the device."""

import contextlib
import functools
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.doctor.conformance import CHECKS, Outcome, attempt
from tutti_runtime.doctor.model_checks import model_checks

# Enough for a first run, which compiles kernels.
_TIMEOUT_SECONDS = 600

Checks = dict[str, Callable[[ComputeSettings, Path], float]]


def all_checks() -> Checks:
    backend = functools.cache(select_backend)

    def on_device(run: Callable[..., float], settings: ComputeSettings, folder: Path) -> float:
        return run(backend(settings))

    operations: Checks = {check.name: functools.partial(on_device, check.run) for check in CHECKS}
    return operations | {check.name: check.run for check in model_checks()}


def run_isolated(
    settings: ComputeSettings,
    only: str = "",
    checks: Callable[[], Checks] = all_checks,
    timeout: float = _TIMEOUT_SECONDS,
) -> Iterator[Outcome]:
    """The outcome of each check whose name contains `only`, as soon as it is known."""
    left = [name for name in checks() if only.casefold() in name.casefold()]
    with tempfile.TemporaryDirectory(prefix="tutti-doctor-") as folder:
        while left:
            with contextlib.closing(_run_in_child(checks, left, settings, Path(folder), timeout)) as outcomes:
                for outcome in outcomes:
                    left = left[1:]
                    yield outcome
                    if outcome.crashed:
                        break  # After some errors a device fails everything, until a new process opens it.


def _run_in_child(
    checks: Callable[[], Checks], names: list[str], settings: ComputeSettings, folder: Path, timeout: float
) -> Generator[Outcome, None, None]:
    context = multiprocessing.get_context("spawn")  # A forked child cannot open a device again.
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(checks, names, settings, folder, theirs))
    child.start()
    theirs.close()
    try:
        for name in names:
            if not ours.poll(timeout):
                yield Outcome(name, "failed", f"it did not end in {timeout:.0f} s", crashed=True)
            try:
                yield ours.recv()
            except EOFError:
                child.join()
                reason = _exit_reason(child.exitcode or 0)
                yield Outcome(name, "failed", f"its process {reason}", crashed=True)
    finally:
        child.kill()
        child.join()
        ours.close()


def _exit_reason(code: int) -> str:
    return f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


def _work(
    checks: Callable[[], Checks], names: list[str], settings: ComputeSettings, folder: Path, out: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends this process.
    known = checks()
    for name in names:
        out.send(attempt(name, functools.partial(known[name], settings, folder)))
    os._exit(0)  # The interpreter's own exit would abort a stage's thread that is still inside torch.
