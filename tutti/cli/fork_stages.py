"""The process that `tutti.forks` starts: it imports what the stages share, forks each of them, and exits."""

import contextlib
import ctypes
import gc
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from tutti import cli, plugins
from tutti.forks import Launch

# Where /proc/self/stat has the addresses of the command line, counted from the field after the name.
_ARGUMENT_ADDRESSES = slice(45, 47)


def main() -> NoReturn:
    cli.set_environment()
    gc.disable()
    asked = json.loads(sys.stdin.read() or "[]")
    jobs = [(name, lifeline, Launch(*launch)) for name, lifeline, launch in asked]
    # Standard output is for the answers alone, whatever an import prints.
    answers = os.dup(1)
    os.dup2(2, 1)
    jobs.sort(key=lambda job: job[2].needs_torch)
    while jobs and _import_shared(jobs[0][2].needs_torch):
        name, lifeline, launch = jobs.pop(0)
        sys.stdout.flush()
        gc.freeze()  # A collection would write to every object, and so copy the shared pages.
        if not (pid := os.fork()):
            for descriptor in (answers, *(other for _, other, _ in jobs)):
                os.close(descriptor)
            _run(launch, lifeline)
        os.close(lifeline)
        with contextlib.suppress(BrokenPipeError):  # The supervisor has died.
            os.write(answers, f"{json.dumps([name, pid])}\n".encode())
    os._exit(0)


def _import_shared(with_torch: bool) -> bool:
    """Whether it is then safe to fork. If not, the stages start afresh, and each reports its own error."""
    try:
        import_module("tutti.cli.stage")
        import_module("tutti.families").installed()
        plugins.load("servers", "stage", "server")
        if with_torch:
            plugins.load("backends", "cpu", "device")
            import_module("tutti.repositories.hugging_face")
        # A fork would lack any other thread. CUDA and gRPC start theirs only when they are first used.
        return len(list(Path("/proc/self/task").iterdir())) == 1
    except Exception:
        return False


def _run(launch: Launch, lifeline: int) -> NoReturn:
    os.setsid()
    os.dup2(lifeline, 0)
    os.close(lifeline)
    os.environ.update(launch.variables)
    sys.argv[1:] = launch.arguments
    _show_command(launch.command)
    gc.enable()
    sys.exit(cli.main())


def _show_command(command: list[str]) -> None:
    """So that `ps` and `pgrep` find the stage as if it had been started alone."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARGUMENT_ADDRESSES] or (0, 0))
    text = b"\0".join(map(os.fsencode, command))
    if len(text) < end - start:
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


if __name__ == "__main__":
    main()
