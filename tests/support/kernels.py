"""The CPU back end on each build of its kernels that this machine can run."""

import shutil

import pytest
import torch

from tutti.settings import ComputeSettings
from tutti_runtime.backends.cpu import NativeCpuBackend, load_kernels

# Each is the compiler's flags, and the CPUs that can run the result. A width that is not the machine's own
# takes the portable route.
BUILDS = {
    "native": ((), None),
    "128-bit": (("-DLANES=4",), None),
    "512-bit": (("-DLANES=16", "-mno-avx512f"), ("AVX2", "AVX512")),
    "avx2": (("-march=haswell",), ("AVX512",)),
    "avx512-without-vnni": (("-march=skylake-avx512",), ("AVX512",)),
}


def native(build="native", **settings):
    flags, cpus = BUILDS[build]
    if not shutil.which("cc") or (cpus and torch.backends.cpu.get_cpu_capability() not in cpus):
        pytest.skip(f"needs a C compiler, and a CPU with {cpus}")
    return NativeCpuBackend("cpu", ComputeSettings(threads=2, **settings), 1, load_kernels(*flags))
