"""Leaves the CPU to speech, which has a deadline."""

import contextlib
import os
from pathlib import Path

# Of a core that speech wants too, these get about a quarter and a thirtieth. Both get all of an idle one.
TEXT, PICTURES = 5, 15


def give_way(niceness: int) -> None:
    """Lowers the priority of this thread, and of the threads that it starts."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
    # Linux may share the CPU between sessions first, and the supervisor gives each stage its own.
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(niceness))
