"""Why an NVIDIA card that is present cannot be used. torch only reports that it has none."""

import re
from ctypes import CDLL, byref, c_int

import torch

_LIBRARY = "libcuda.so.1"
# `cuInit` gives these for a toolkit's stand-in for the driver, and when no card is visible.
_NO_CARD = 34, 100
# The oldest series of drivers for each major version of CUDA.
_DRIVER_SERIES = {12: 525, 13: 580}
_CUDA_12 = "install torch's build for CUDA 12.6 (see docs/cuda.md)"


def driver_fault() -> str | None:
    """Call it when torch finds no card. None if there really is none."""
    try:
        driver = CDLL(_LIBRARY)
    except OSError:
        return None
    status, version = driver.cuInit(0), c_int()
    if status in _NO_CARD:
        return None
    if torch.version.cuda is None:
        return (
            f"This machine has an NVIDIA card, but torch {torch.__version__} is built without CUDA. "
            "Install a CUDA build (make install DEVICE=cuda)."
        )
    driver.cuDriverGetVersion(byref(version))
    has, needs = version.value // 1000, int(torch.version.cuda.partition(".")[0])
    if 0 < has < needs:
        series = f" to {_DRIVER_SERIES[needs]} or later" if needs in _DRIVER_SERIES else ""
        return (
            f"NVIDIA's driver is too old: it supports CUDA {has}.{version.value % 1000 // 10}, and torch "
            f"{torch.__version__} is built for CUDA {torch.version.cuda}. Update the driver{series}"
            f"{f', or {_CUDA_12}' if has == 12 else ''}."
        )
    if status:
        return (
            f"NVIDIA's driver does not start (CUDA error {status}). See what nvidia-smi says; after an "
            "update of the driver, restart the machine."
        )
    return None


def card_fault(index: int) -> str | None:
    """For a card that torch finds: a build without kernels for it fails only at the first launch."""
    capability = torch.cuda.get_device_capability(index)
    found = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    builds = [(kind, (int(major), int(minor))) for kind, major, minor in found]
    # Machine code runs on later cards of its major version. The driver compiles "compute" code for any later.
    if not builds or any(
        built <= capability and (kind == "compute" or built[0] == capability[0]) for kind, built in builds
    ):
        return None
    is_old = capability < min(built for _, built in builds)
    return (
        f"{torch.cuda.get_device_name(index)} (compute capability {capability[0]}.{capability[1]}) is too "
        f"{'old' if is_old else 'new'} for torch {torch.__version__}, which has no kernels for it. "
        f"To use it, {_CUDA_12 if is_old else 'install a build of torch for a later CUDA'}."
    )
