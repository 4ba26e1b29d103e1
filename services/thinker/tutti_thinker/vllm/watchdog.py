"""Ends vLLM's processes when the stage that started them ends, even if it is killed."""

import contextlib
import os
import threading
import time

import psutil

STAGE_VARIABLE = "TUTTI_VLLM_STAGE"
POLL_SECONDS = 0.2


def exit_with_stage() -> None:
    """Does nothing in the stage itself, or in a process that no stage started."""
    stage = int(os.environ.get(STAGE_VARIABLE, os.getpid()))
    if stage != os.getpid():
        os.setpgrp()  # The terminal's Ctrl-C is for the stage, which lets replies in flight finish.
        threading.Thread(target=_exit_after, args=(stage,), name="watchdog", daemon=True).start()


def _exit_after(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        stage = psutil.Process(pid)
        while stage.is_running() and stage.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS)
    os._exit(0)
