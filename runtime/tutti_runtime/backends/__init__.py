"""Devices. No file outside this package asks which one it is on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tutti import plugins
from tutti.errors import SetupError, quoted
from tutti.families import installed
from tutti.settings import ComputeSettings, listed
from tutti_runtime.backends.base import Backend

__all__ = ["DEFAULT_CARD", "Backend", "found_cards", "kind_of", "select_backend"]

logger = logging.getLogger(__name__)

# What `--device auto` means in a plan for a card that is not in this machine.
DEFAULT_CARD = "cuda"
_SPLIT_ROLE = "thinker"


def select_backend(
    settings: ComputeSettings,
    core_share: float = 1.0,
    stage: tuple[str, str] | None = None,
    may_round: bool = False,
) -> Backend:
    """The back end that `--device` names, or the first of several. `stage` is a role and its family.

    With `may_round`, it quantizes to int8 where that is faster.
    """
    devices = (_auto_device(settings, stage),) if settings.device == "auto" else listed(settings.device)
    name = kind_of(devices, settings, stage[0] if stage else None)
    if reason := _refusal(name, settings, stage):
        raise SetupError(reason)
    kind = plugins.load("backends", name, "device")
    parts: list[Backend] = [kind(device.removeprefix("torch:"), settings, core_share) for device in devices]
    if settings.dtype == "auto" and parts[0].dtype_name == "float16" and _overflows_float16(stage):
        logger.info("%s has no bfloat16, and this model overflows float16, so it runs in float32", devices[0])
        return select_backend(replace(settings, dtype="float32"), core_share, stage)
    if len({part.device for part in parts}) < len(parts):
        raise SetupError(f"--device {quoted(settings.device)} names a device twice. Name each once.")
    if len({part.dtype for part in parts}) > 1:
        raise SetupError(
            f"The devices {settings.device} differ in their best dtype. Choose one with --dtype."
        )
    backend = parts[0]
    if may_round and backend.prefers_int8:
        backend = parts[0] = kind(devices[0], replace(settings, quantization="int8"), core_share)
    backend.further_parts, backend.flag_name = parts[1:], name
    backend.make_current()
    for part in parts:
        # Without the precision: a family may not use it, so the stage logs its own once it has loaded.
        logger.info("device %s", part.summary().replace(f" {part.precision},", ""))
    return backend


def kind_of(devices: Sequence[str], settings: ComputeSettings, role: str | None) -> str:
    """The name of the back end for a stage's devices. Refuses a list that no back end can take."""
    kinds = {device.partition(":")[0] for device in devices}
    if len(kinds) != 1:
        raise SetupError(
            f"--device is {quoted(settings.device)}. Name one device, or several of one kind: cuda:0,cuda:1."
        )
    if devices[1:] and role and role != _SPLIT_ROLE:
        raise SetupError(
            f"The {role} cannot be split over {quoted(settings.device)}: only the {_SPLIT_ROLE}'s layers "
            "can. Give it one device, and start replicas on the others."
        )
    return kinds.pop()


def found_cards() -> dict[str, int]:
    """How many devices each installed back end finds, for those that find any."""
    counts = {name: _device_count(name) for name in plugins.names("backends")}
    return {name: count for name, count in counts.items() if count}


def _overflows_float16(stage: tuple[str, str] | None) -> bool:
    return stage is not None and installed().spec(stage[1]).overflows_float16


def _device_count(name: str) -> int:
    try:
        kind: Any = plugins.load("backends", name, "device")
        return int(kind.device_count()) if hasattr(kind, "device_count") else 0
    except Exception as error:  # A fault in another package must not stop a stage from starting.
        logger.warning("the back end %s is passed over: %s", name, error)
        return 0


def _stops_auto(name: str) -> bool:
    """Whether it has a card that should work but does not. A CPU build of torch is the user's own choice."""
    try:
        kind: Any = plugins.load("backends", name, "device")
        fault, is_built = kind.fault(), kind.is_built()
    except Exception:  # `_device_count` has reported a back end that is broken.
        return False
    if fault and not is_built:
        logger.warning(
            "--device auto falls back to the CPU. %s If you want the CPU, give --device cpu.", fault
        )
    return bool(fault and is_built)


def _refusal(name: str, settings: ComputeSettings, stage: tuple[str, str] | None) -> str | None:
    kind = plugins.load("backends", name, "device")
    return kind.refusal(*stage, settings) if stage and hasattr(kind, "refusal") else None


def _auto_device(settings: ComputeSettings, stage: tuple[str, str] | None) -> str:
    """Only `--device auto` falls back to another device. A device that the user names never does."""
    for name in found_cards():
        if reason := _refusal(name, settings, stage):
            logger.info("--device auto passes over %s: %s", name, reason)
        else:
            logger.info("--device auto chose %s", name)
            return name
    for name in plugins.names("backends"):
        if _stops_auto(name):
            return name  # It refuses, with the remedy. The CPU would be many times slower, without a word.
    logger.info("--device auto chose cpu, having found no card to use")
    return "cpu"
