"""Which of the known models each device has room for. It is an estimate, made with no download."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tutti.catalogue import Model
from tutti.settings import DEFAULT_IMAGE_MODEL, DEFAULT_MEMORY_SHARE, ComputeSettings
from tutti_runtime.doctor.machine import Device, gigabytes


@dataclass(frozen=True)
class Known:
    name: str
    model_type: str
    # Gigabytes of weights: the first stage's, with its encoders, and those of the stages after it.
    first: float
    later: float = 0.0
    draws: bool = False


# Language models are counted in 16 bits, and vocoders and small encoders in 32.
KNOWN = (
    Known("compact", "llama", 0.6, 0.1),
    Known("jingyaogong/minimind-3o", "minimind-o", 1.4, 0.3),
    Known("Qwen/Qwen3-1.7B", "qwen3", 3.8, 0.1),
    Known("Qwen/Qwen3-8B", "qwen3", 16.7, 0.1),
    Known("Qwen/Qwen2.5-VL-3B-Instruct", "qwen2_5_vl", 7.8, 0.1),
    Known("Qwen/Qwen2.5-VL-7B-Instruct", "qwen2_5_vl", 16.9, 0.1),
    Known("Qwen/Qwen2.5-Omni-3B", "qwen2_5_omni", 9.4, 2.6),
    Known("Qwen/Qwen2.5-Omni-7B", "qwen2_5_omni", 17.9, 4.5),
    Known("Qwen/Qwen3-Omni-30B-A3B-Instruct", "qwen3_omni_moe", 63.4, 7.5),
    Known(DEFAULT_IMAGE_MODEL, "LatentConsistencyModelPipeline", 5.5, draws=True),
    Known("Qwen/Qwen-Image", "QwenImagePipeline", 55.3, draws=True),
)


def fit_table(devices: Sequence[Device]) -> list[list[str]]:
    """Devices that are alike share a column."""
    columns = _alike(devices)
    header = ["", "weights", *(each.name + (f" (of {n})" if n > 1 else "") for each, n in columns)]
    rows = [
        [known.name, gigabytes((known.first + known.later) * 1e9).rjust(7)]
        + [verdict(known, device, count) for device, count in columns]
        for known in KNOWN
    ]
    return [header, *rows]


def notes(devices: Sequence[Device]) -> list[str]:
    reasons = {reason: None for known in KNOWN for d in devices for reason in _refusals(known, d).values()}
    estimate = (
        "A model fits if its weights leave room for a short context, with nothing else on the device. "
        '"text only" means --text-only, or the speech stages on another device.'
    )
    return [estimate, *(f"Refused: {reason}" for reason in reasons)]


def verdict(known: Known, device: Device, count: int = 1) -> str:
    refused, room = _refusals(known, device), device.memory_bytes * DEFAULT_MEMORY_SHARE
    if refused.keys() & {"thinker", "diffusion"}:
        return "refused"
    if not refused and _needed(known.first + known.later) <= room:
        return "fits"
    cards = math.ceil(_needed(known.first + known.later) / room)
    if not refused and not known.draws and cards <= count:
        return f"over {cards} cards"
    return "text only" if not known.draws and _needed(known.first) <= room else "too large"


def _needed(weights: float) -> float:
    return (1.05 * weights + 1) * 1e9


def _refusals(known: Known, device: Device) -> dict[str, str]:
    if not hasattr(device.kind, "refusal"):
        return {}
    families = Model(known.name, known.model_type, draws=known.draws).families()
    found = {role: device.kind.refusal(role, name, ComputeSettings()) for role, name in families.items()}
    return {role: reason for role, reason in found.items() if reason}


def _alike(devices: Sequence[Device]) -> list[tuple[Device, int]]:
    first: dict[object, Device] = {}
    counts = Counter(first.setdefault((each.kind, each.memory_bytes >> 30), each) for each in devices)
    return list(counts.items())
