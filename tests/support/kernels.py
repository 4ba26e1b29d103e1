"""The CPU back end on each build of its kernels that this machine can run. Run it to compile them all."""

import shutil
from pathlib import Path

import pytest

from tutti.settings import ComputeSettings
from tutti_runtime.backends.cpu import NativeCpuBackend, load_kernels

# Each is the compiler's flags, and what the CPU needs to run the result. A width that is not the machine's
# own takes the portable route.
BUILDS = {
    "native": ((), ""),
    "128-bit": (("-DLANES=4",), ""),
    "512-bit": (("-DLANES=16", "-mno-avx512f", "-O1"), "avx2"),  # -O3 takes three times as long here.
    "avx2": (("-march=haswell",), "avx512f"),
    "avx-vnni": (("-march=haswell", "-mavxvnni"), "avx_vnni"),
    "avx512-without-vnni": (("-march=skylake-avx512",), "avx512_vnni"),
    "without-amx": (("-U__AMX_BF16__", "-U__AMXBF16__"), "amx_bf16"),
}


def _cpu_features():
    info = Path("/proc/cpuinfo")
    return {"", *(info.read_text().split() if info.exists() else ())}


def native(build="native", **settings):
    flags, needed = BUILDS[build]
    if not shutil.which("cc") or needed not in _cpu_features():
        pytest.skip(f"needs a C compiler, and a CPU with {needed}")
    return NativeCpuBackend("cpu", ComputeSettings(threads=2, **settings), 1, load_kernels(*flags))


def limits_pairs(build):
    """Whether inputs for weights of 8 bits are rounded so that two neighbours sum to at most 128."""
    return bool(load_kernels(*BUILDS[build][0]).limits_int8_pairs())


if __name__ == "__main__":
    for flags, needed in BUILDS.values():
        if needed in _cpu_features():
            load_kernels(*flags)
