"""Leaves the CPU to speech."""

import contextlib
import os
from pathlib import Path

# At this, a thread gets about a thirtieth of a core that another wants, and all of one that is idle.
_NICENESS = 15


def lower_cpu_priority() -> None:
    """Lowers the priority of this thread, and of the threads that it starts."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
    # Linux may share the CPU between sessions first, and the supervisor gives each stage its own.
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICENESS))
