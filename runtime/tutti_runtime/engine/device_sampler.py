"""Sampling as a pure function of tensors on the device, in a few fixed shapes, which a graph can hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.tensors import Array
from tutti_runtime.engine.sample_spec import OVERFLOWED, Edit, RaceNoise, SampleSpec

# In place of an id, if top-k or top-p reach past the candidates. The row must be sampled again with more.
UNDECIDED = -2
# The nucleus nearly always lies within this many ids, which avoids sorting the whole vocabulary.
_LIKELY_NUCLEUS = 1024


@dataclass(frozen=True)
class Draws:
    """The `SampleSpec` of each row of the logits, as tensors."""

    # [N, 4]: the temperature (0 is greedy), the logarithm of min-p, top-k and top-p.
    settings: Tensor
    noise: Tensor
    # [2, edits] each: places in the flattened logits, with their factors and then with their shifts.
    places: Tensor
    amounts: Tensor
    # For each row a bit for each id that a grammar bars, and the value of each bit of a byte.
    barred: tuple[Tensor, Tensor] | None
    # How many of the likeliest ids top-k and top-p look at.
    candidates: int = _LIKELY_NUCLEUS

    @classmethod
    def of(
        cls, specs: Sequence[SampleSpec | None], width: int, noise: RaceNoise, room: int = 1
    ) -> Self | None:
        """On the host, with room for `room` edits times a power of four. None if all are plainly greedy."""
        factors = [(row, edit) for row, spec in enumerate(specs) if spec and (edit := spec.factors())]
        shifts = [(row, edit) for row, spec in enumerate(specs) if spec for edit in spec.shifts()]
        barred = _barred(specs, width)
        if not (factors or shifts or barred or any(spec and not spec.greedy for spec in specs)):
            return None
        settings = torch.from_numpy(np.array([_settings(spec, width) for spec in specs], np.float32))
        races = torch.from_numpy(np.array([noise.of(spec)[0] for spec in specs]))
        places, amounts = map(torch.from_numpy, _flattened((factors, shifts), len(specs), width, room))
        return cls(settings, races, places, amounts, barred)


def _settings(spec: SampleSpec | None, width: int) -> tuple[float, float, float, float]:
    if spec is None or spec.greedy:
        return 0, -math.inf, width, 1
    own = spec.sampling
    log_min_p = math.log(own.min_p) if own.min_p else -math.inf
    return own.temperature, log_min_p, min(own.top_k or width, width), own.top_p


def _barred(specs: Sequence[SampleSpec | None], width: int) -> tuple[Tensor, Tensor] | None:
    masks = {row: spec.allowed for row, spec in enumerate(specs) if spec and spec.allowed is not None}
    if not masks:
        return None
    bits = np.zeros((len(specs), -(-width // 8), 1), np.uint8)
    for row, allowed in masks.items():
        bits[row, :, 0] = ~allowed[: bits.shape[1]]
    return torch.from_numpy(bits), torch.from_numpy(1 << np.arange(8, dtype=np.uint8))


def _flattened(
    kinds: Sequence[list[tuple[int, Edit]]], rows: int, width: int, room: int
) -> tuple[Array, Array]:
    """Unused room points past the logits, each entry at a place of its own, so that no writes collide."""
    while room < max(sum(len(ids) for _, (ids, _) in edits) for edits in kinds):
        room *= 4
    places = np.tile(np.arange(rows * width, rows * width + room, dtype=np.int32), (len(kinds), 1))
    amounts = np.ones(places.shape, np.float32)
    for kind, edits in enumerate(kinds):
        start = 0
        for row, (ids, amount) in edits:
            own = kind, slice(start, start + len(ids))
            places[own], amounts[own] = ids + row * width, amount
            start += len(ids)
    return places, amounts


def draw(logits: Tensor, draws: Draws | None) -> Tensor:
    """An id, OVERFLOWED or UNDECIDED for each row of `logits` [N, vocabulary], which is left as it is."""
    logits = logits.float()
    best, ids = logits.max(dim=-1)
    if draws:
        ids = _drawn(_edited(logits, draws), draws)
    return ids.masked_fill(~best.isfinite(), OVERFLOWED)


def _edited(logits: Tensor, draws: Draws) -> Tensor:
    (scaled, shifted), (factors, shifts) = draws.places.long(), draws.amounts
    flat = F.pad(logits.flatten(), (0, len(factors)))
    values = flat.index_select(0, scaled)
    flat.index_copy_(0, scaled, torch.where(values > 0, values / factors, values * factors))
    edited = flat.index_add_(0, shifted, shifts, alpha=-1)[: logits.numel()].view_as(logits)
    if draws.barred:
        bits, bit_values = draws.barred
        edited.masked_fill_((bits & bit_values).flatten(1)[:, : logits.shape[1]].bool(), -math.inf)
    return edited


def _drawn(logits: Tensor, draws: Draws) -> Tensor:
    temperature, log_min_p, top_k, top_p = draws.settings.split(1, dim=1)
    is_greedy = temperature == 0
    best, best_id = logits.max(dim=-1, keepdim=True)
    scaled = (logits - best) / temperature.masked_fill(is_greedy, 1)
    probs = scaled.masked_fill(scaled < log_min_p, -math.inf).softmax(dim=-1)  # Before top-k, as in vLLM.
    least, is_undecided = _least_kept(probs, top_k, top_p, draws.candidates)
    ids = _exponential_race(probs * (probs >= least), draws.noise)[:, None]
    return torch.where(is_greedy, best_id, ids.masked_fill(is_undecided, UNDECIDED))[:, 0]


def _least_kept(probs: Tensor, top_k: Tensor, top_p: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The smallest probability that each row keeps (top-k, then top-p), and where `count` is too few."""
    width = probs.shape[1]
    count = min(count, width)
    best = probs.topk(count).values * (torch.arange(count, device=probs.device) < top_k)
    running = best.cumsum(dim=-1)
    has_top_k, total = top_k < width, running[:, -1:]
    goal = total.masked_fill(~has_top_k, 1) * top_p
    is_filtered = has_top_k | (top_p < 1)
    last = torch.minimum((running < goal).sum(dim=-1, keepdim=True), top_k.long() - 1).clamp(max=count - 1)
    reaches_past = (has_top_k & (top_k > count)) | (total < goal)
    return best.gather(1, last) * is_filtered, reaches_past & is_filtered & (count < width)


def sample_on_device(logits: Tensor, top_k: int, top_p: Tensor, noise: Tensor) -> Tensor:
    """Ids [N] at temperature 1 and a fixed top-k, in fewer operations than `draw`.

    `top_p` is [N, 1], where 0 is greedy. `noise` is [N, 2, side].
    """
    probs = logits.softmax(dim=-1, dtype=torch.float32)
    best = probs.topk(min(top_k, probs.shape[1])).values
    running = best.cumsum(dim=-1)
    last = (running < running[:, -1:] * top_p).sum(dim=-1, keepdim=True)
    return _exponential_race(probs * (probs >= best.gather(1, last)), noise)


def _exponential_race(probs: Tensor, noise: Tensor) -> Tensor:
    """The largest probability / exponential noise wins: first among groups of ids, then within the group.

    Unlike a search of the cumulative sum, a race changes its winner only at a near tie, so rounding that
    differs with the batch or the device rarely shows. Two rounds need 2 sqrt(V) random numbers, not V,
    so they can come from the host, which makes them the same on every device.
    """
    side = noise.shape[2]
    groups = F.pad(probs, (0, side * side - probs.shape[1])).view(-1, side, side)
    outer, inner = noise.unbind(dim=1)
    group = (groups.sum(dim=-1) / outer).argmax(dim=-1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, side)).squeeze(1)
    return group * side + (members / inner).argmax(dim=-1)
