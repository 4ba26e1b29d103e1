"""Starts stages as forks of one process, so that they import torch once and share its memory.

That process (cli/fork_stages.py) exits as soon as it has forked, and Linux gives its children to this one.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
_POLL_SECONDS = 0.01
_ADOPTION_LOCK = threading.Lock()


class Launch(NamedTuple):
    # Those of the `tutti` command.
    arguments: list[str]
    variables: Mapping[str, str]
    # False for a stage that loads at first use. It is forked before torch is imported.
    needs_torch: bool

    @property
    def command(self) -> list[str]:
        return command_of(self.arguments)


class Fork:
    """An adopted child, with the methods of `subprocess.Popen` that the supervisor uses."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self.pid, self.lifeline = pid, lifeline
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, so the status is lost.
                pid, status = self.pid, 0
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(_POLL_SECONDS)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def command_of(arguments: Sequence[str], module: str = "tutti") -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


def fork_stages(launches: Mapping[str, Launch], environment: Mapping[str, str]) -> dict[str, Fork]:
    """Forks as many as it can, which may be none. The caller starts the others in the usual way."""
    if sum(launch.needs_torch for launch in launches.values()) < 2:
        return {}
    with _adopting_orphans() as can_adopt, contextlib.ExitStack() as stack:
        if not can_adopt:
            return {}
        pairs = {name: [stack.enter_context(end) for end in socket.socketpair()] for name in launches}
        jobs = [(name, pairs[name][1].fileno(), launch) for name, launch in launches.items()]
        # Each fork writes its own command line over this argument.
        room = " " * max(len(os.fsencode(" ".join(launch.arguments))) for launch in launches.values())
        parent = subprocess.Popen(
            command_of([room], "tutti.cli.fork_stages"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            pass_fds=[descriptor for _, descriptor, _ in jobs],
            start_new_session=True,
        )
        stack.enter_context(parent)
        stack.callback(parent.kill)  # If we are interrupted. Its forks then end with their lifelines.
        answers = map(json.loads, parent.communicate(json.dumps(jobs).encode())[0].splitlines())
        return {name: Fork(pid, pairs[name][0].dup()) for name, pid in answers}


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[bool]:
    """Inside, a child's children become ours when it exits. It gives False if the system cannot do that."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None) if sys.platform == "linux" else None
    before = ctypes.c_int()
    with _ADOPTION_LOCK:
        if not prctl or prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before)):
            yield False
            return
        try:
            yield not prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        finally:
            prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(before.value))
