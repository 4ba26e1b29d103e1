"""Runs checks in other processes: after an illegal access, a process can no longer use the card."""

import contextlib
import gc
import os
import queue
import signal
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from tutti.errors import SetupError


class Result(NamedTuple):
    passed: bool
    # What the check returned, or why it failed.
    value: object


class Worker(contextlib.AbstractContextManager):
    def __init__(self):
        self._pool = None

    def run(self, check, seconds=240):
        """A check that loses the card, crashes or hangs costs its process, and no other check."""
        try:
            if self._pool is None:
                self._pool = ProcessPoolExecutor(1, get_context("spawn"), _set_up)
                self._process = self._pool.submit(os.getpid).result()
            result, is_usable = self._pool.submit(_attempt, check).result(seconds)
        except BrokenProcessPool:
            result, is_usable = Result(False, "its process died"), False
        except TimeoutError:
            os.kill(self._process, signal.SIGKILL)
            result, is_usable = Result(False, f"it took more than {seconds} s"), False
        if not is_usable:
            self.__exit__()
        return result

    def __exit__(self, *_):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def run_together(checks, count):
    """The results in order. Most of a new kernel's first run is its compilation, on one core."""
    idle = queue.LifoQueue()

    def run(check):
        worker = idle.get()
        try:
            return worker.run(check)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Worker()))
        yield from stack.enter_context(ThreadPoolExecutor(count)).map(run, checks)


def _set_up():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="transformers")
    torch.set_grad_enabled(False)


def _attempt(check):
    try:
        result = Result(True, check())
    except SetupError as error:
        result = Result(False, error.message)
    except Exception as error:
        last, message = traceback.extract_tb(error.__traceback__)[-1], " ".join(str(error).split())[:400]
        place = f"{Path(last.filename).name}:{last.lineno}"
        result = Result(False, f"{type(error).__name__}: {message} ({place})")
    return result, _reset_card()


def _reset_card():
    """Frees what the check held, and says whether the card still works."""
    if not torch.cuda.is_initialized():
        return True
    try:
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
