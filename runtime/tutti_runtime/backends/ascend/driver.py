"""Finding torch_npu, and which chip it drives."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

# The A2 and A3 generations of the 910. The first generation has no bfloat16, and other operators.
_VERSIONS = {"ascend910": [*range(220, 240), *range(250, 260)], "ascend310p": [*range(200, 220)]}
_HOME = Path("/usr/local/Ascend")


def load_torch_npu() -> Any:
    """The module, or None if it is not installed."""
    try:
        import torch_npu
    except ImportError:
        return None
    # Read when the device is first used. Without it, inputs of changing length fragment the memory.
    os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    return torch_npu


def found_chip(index: int = 0) -> str | None:
    """The back end's name for this chip, a description of an unsupported chip, or None if there is none."""
    vendor = load_torch_npu()
    if vendor is None or not vendor.npu.device_count():
        return None
    if 0 < index < vendor.npu.device_count():
        # The query initializes the current device, and device 0 may belong to another process.
        vendor.npu.set_device(index)
    version = vendor.npu.get_soc_version()
    named = (name for name, versions in _VERSIONS.items() if version in versions)
    return next(named, f"{vendor.npu.get_device_name()} (SoC version {version})")


def is_supported(chip: str) -> bool:
    return chip in _VERSIONS


def installed_versions() -> dict[str, str]:
    """Read from files, so that it works when the device does not."""
    toolkit = Path(os.environ.get("ASCEND_HOME_PATH") or _HOME / "ascend-toolkit" / "latest")
    files = {
        "driver": _HOME / "driver" / "version.info",
        "CANN": toolkit / f"{platform.machine()}-linux" / "ascend_toolkit_install.info",
    }
    found = {}
    for name, path in files.items():
        with contextlib.suppress(OSError):
            if match := re.search(r"^version=(\S+)", path.read_text(errors="replace"), re.I | re.M):
                found[name] = match[1]
    with contextlib.suppress(metadata.PackageNotFoundError):
        found["torch-npu"] = metadata.version("torch-npu")
    return found
