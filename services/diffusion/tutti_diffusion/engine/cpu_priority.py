"""Lowers the diffusion stage's CPU priority, so that the speech stages run first."""

import contextlib
import os
from pathlib import Path

# At this niceness a thread gets about a thirtieth of a busy core, and all of an idle one.
_NICENESS = 15


def lower_cpu_priority() -> None:
    """Lowers the priority of this thread, and of the threads that it starts."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
    # Linux's autogroup shares the CPU between sessions first, and each supervised stage is its own session.
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICENESS))
