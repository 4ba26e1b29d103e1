"""The software and the devices that this machine has."""

import contextlib
import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from tutti import __version__, plugins
from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend

_PACKAGES = (
    "torch",
    "transformers",
    "diffusers",
    "grpcio",
    "onnxruntime",
    "av",
    "triton",
    "torch-npu",
    "vllm",
)


@dataclass(frozen=True)
class Device:
    # As --device takes it.
    name: str
    description: str
    # The back end, as its entry point gives it.
    kind: Any
    memory_bytes: int


def software() -> list[tuple[str, str]]:
    lines = [("tutti", __version__), ("python", platform.python_version()), ("system", platform.platform())]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            lines.append((name, metadata.version(name)))
    return lines


def find_devices() -> tuple[list[Device], list[tuple[str, str]]]:
    """The devices that work, and a line for each driver, and for each back end that has no device."""
    devices, lines = [_device("cpu", plugins.load("backends", "cpu", "device"))], []
    for name in plugins.names("backends"):
        # A broken driver is what this report is for, so no exception may end the report.
        try:
            kind = plugins.load("backends", name, "device")
            count = kind.device_count() if hasattr(kind, "device_count") else 0
            if not count and hasattr(kind, "requirements"):
                fault = kind.fault() if hasattr(kind, "fault") else None
                lines.append((name, fault or f"none found; it needs {kind.requirements}"))
            if drivers := kind.drivers() if hasattr(kind, "drivers") else None:
                lines.append((name, ", ".join(f"{part} {version}" for part, version in drivers.items())))
            for number in range(count):
                devices.append(_device(f"{name}:{number}", kind))
        except Exception as error:
            lines.append((name, error.message if isinstance(error, SetupError) else f"broken: {error!r}"))
    return devices, lines


def _device(name: str, kind: Any) -> Device:
    backend = select_backend(ComputeSettings(device=name))
    _, memory = backend.memory_use()
    summary = backend.summary().removeprefix(f"{backend.device}, ")
    return Device(name, f"{gigabytes(memory)}, {summary}", kind, memory)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"
