"""The device under test, and how its work is timed."""

import os
import statistics
import time
from dataclasses import dataclass

import torch

from benchmarks.report import machine, shown
from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import Backend
from tutti_runtime.backends.cuda import CudaBackend

_THREADS = min(4, os.cpu_count())


@dataclass(frozen=True)
class Bench:
    device: str
    # A rehearsal: small sizes, and no targets.
    tiny: bool
    rounds: int

    def backend(self, dtype="auto"):
        if self.device == "cpu":
            return plain_backend("cpu", dtype)
        return CudaBackend(self.device, ComputeSettings(dtype=dtype, max_model_len=512))

    def summary(self):
        return f"{machine()}\n{self.backend().summary()}\n"

    def size(self, real, tiny):
        return tiny if self.tiny else real

    def seconds(self, work):
        """The median of the rounds, after one that compiles and records."""

        def once():
            self._wait()
            began = time.perf_counter()
            work()
            self._wait()
            return time.perf_counter() - began

        return statistics.median([once() for _ in range(1 + self.rounds)][1:])

    def allocated(self):
        return 0 if self.device == "cpu" else torch.cuda.memory_allocated(self.device)

    def _wait(self):
        torch.get_device_module(self.device).synchronize(self.device)


def plain_backend(device, dtype):
    """Plain PyTorch. Given these settings, it needs no psutil."""
    given = {"threads": _THREADS, "kv_cache_memory_bytes": 16 << 20}
    return Backend(str(device), ComputeSettings(dtype=dtype, max_model_len=512, **given))


def relative_error(found, expected, most):
    error = float((found.float() - expected.float()).norm() / expected.float().norm())
    assert error <= most, f"the relative error is {error:.2g}, and may be {most:g}"
    return error


def against(seconds, other):
    return f"{shown(seconds)} ({other / seconds:.2f}×)"
