"""Estimates which models fit in the memory of each device, without downloading them."""

import math
from collections import Counter
from collections.abc import Sequence

from tutti.catalogue import Model
from tutti.families import FamilySpec, ModelSize, installed
from tutti.memory.card import Card
from tutti.settings import ComputeSettings
from tutti_runtime.doctor.machine import Device, gigabytes


def families_by_size() -> list[tuple[Model, FamilySpec]]:
    """A stand-in model for each family, in the order of the report: image models last, else small first."""
    found = [(Model.of_family("", name), spec) for name, spec in installed().specs.items()]
    return sorted(found, key=lambda x: (x[0].draws, max(map(_total, x[1].sizes), default=0)))


def fit_table(devices: Sequence[Device]) -> list[list[str]]:
    """Identical devices share a column."""
    first: dict[object, Device] = {}
    columns = Counter(first.setdefault((d.kind, d.memory_bytes >> 30), d) for d in devices).items()
    header = ["", "weights", *(each.name + (f" (of {n})" if n > 1 else "") for each, n in columns)]
    lines = [
        [size.name, gigabytes(_total(size) * 1e9).rjust(7)]
        + [verdict(model, size, device, count) for device, count in columns]
        for model, spec in families_by_size()
        for size in spec.sizes
    ]
    return [header, *lines]


def notes(devices: Sequence[Device]) -> list[str]:
    models = [model for model, spec in families_by_size() if spec.sizes]
    reasons = {reason: None for model in models for d in devices for reason in _refusals(model, d).values()}
    estimate = (
        "A model fits if its weights leave room for a short context, with nothing else on the device. "
        '"text only" means --text-only, or the speech stages on another device.'
    )
    return [estimate, *(f"Refused: {reason}" for reason in reasons), *installed().errors.values()]


def verdict(model: Model, size: ModelSize, device: Device, count: int = 1) -> str:
    refused, room = _refusals(model, device), Card(device.memory_bytes).usable_bytes
    if refused.keys() & {"thinker", "diffusion"}:
        return "refused"
    cards = math.ceil(_bytes_needed(_total(size)) / room)
    if not refused and cards == 1:
        return "fits"
    if not refused and not model.draws and cards <= count:
        return f"over {cards} cards"
    return "text only" if not model.draws and _bytes_needed(size.gigabytes) <= room else "too large"


def _total(size: ModelSize) -> float:
    return size.gigabytes + size.speech_gigabytes


def _bytes_needed(weights: float) -> float:
    return (1.05 * weights + 1) * 1e9


def _refusals(model: Model, device: Device) -> dict[str, str]:
    if not hasattr(device.kind, "refusal"):
        return {}
    families = model.families()
    found = {role: device.kind.refusal(role, name, ComputeSettings()) for role, name in families.items()}
    return {role: reason for role, reason in found.items() if reason}
