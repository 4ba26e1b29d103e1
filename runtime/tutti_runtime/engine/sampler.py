"""Samples ids from logits. Each result depends only on its own logits, never on the rest of the batch."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.tensors import Array
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.backends.base import Chooser

NEUTRAL = Sampling(temperature=1, top_k=0, top_p=1, repetition_penalty=1)

# In place of an id, for logits that hold NaN or infinity.
OVERFLOWED = -1

_GREEDY_BELOW = 1e-5
# The nucleus nearly always lies within this many ids, which avoids sorting the whole vocabulary.
_LIKELY_NUCLEUS = 256
# For each byte of a mask, the highest logit of its eight ids. A look-up is faster than `np.where`.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)

# The ids whose logits change, and an amount for each.
_Edit = tuple[Array, Array]


@dataclass(frozen=True)
class SampleSpec:
    """How to sample one id."""

    sampling: Sampling
    # Returns the random generator of this seed and position. Greedy sampling never calls it.
    noise: Callable[[], np.random.Generator]
    # How many times the repetition penalty applies to each id.
    repeated: Mapping[int, int] = field(default_factory=dict)
    # How often each id was chosen before, for the presence and frequency penalties.
    chosen: Mapping[int, int] = field(default_factory=Counter)
    banned: Sequence[int] = ()
    # The only ids that may be chosen: uint8, with one bit for each id, lowest first. None allows all.
    allowed: Array | None = None

    @property
    def greedy(self) -> bool:
        return self.sampling.temperature < _GREEDY_BELOW


def sample(logits: Tensor, specs: Sequence[SampleSpec], chooser: Chooser | None = None) -> list[int]:
    """One id, or OVERFLOWED, for each row of `logits` [N, vocabulary], which is left as it is."""
    logits = logits.float()
    if chooser:
        return [_sample_with(chooser, row, spec) for row, spec in zip(logits.numpy(), specs, strict=True)]
    is_finite = logits.amax(dim=-1).isfinite()
    logits = _masked(_penalized(logits, specs), specs)
    return torch.where(is_finite, _sample_batch(logits, specs), OVERFLOWED).tolist()


def _sample_with(chooser: Chooser, logits: Array, spec: SampleSpec) -> int:
    factors = _repetition_factors(spec)
    shifts = [edit for edit in (_penalty_shifts(spec), _bias_shifts(spec), _bans(spec)) if edit]
    if spec.allowed is not None:
        logits = np.minimum(logits, _CEILINGS.take(spec.allowed, axis=0).ravel()[: len(logits)])
    elif factors or shifts:
        logits = logits.copy()
    if factors:
        ids, factor = factors
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / factor, logits[ids] * factor)
    for ids, amounts in shifts:
        logits[ids] -= amounts
    width, settings = len(logits), spec.sampling
    if settings.min_p and not spec.greedy:
        least = logits.max() + settings.temperature * math.log(settings.min_p)
        logits = np.where(logits < least, np.float32(-np.inf), logits)
    noise = None if spec.greedy else _exponentials(spec, (2, _side(width)))
    chosen = chooser(logits, settings.temperature, min(settings.top_k or width, width), settings.top_p, noise)
    return OVERFLOWED if chosen is None else chosen


def _sample_batch(logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    random = [row for row, spec in enumerate(specs) if not spec.greedy]
    if len(random) == len(specs):
        return _sample_randomly(logits, specs)
    choices = logits.max(dim=-1).indices
    if random:
        rows = torch.tensor(random, device=logits.device)
        sampled = _sample_randomly(logits.index_select(0, rows), [specs[row] for row in random])
        choices.index_copy_(0, rows, sampled)
    return choices


def sample_on_device(logits: Tensor, top_k: int, top_p: Tensor, noise: Tensor) -> Tensor:
    """Ids [N] at temperature 1, with no host read, for sampling inside a forward pass.

    `top_p` is [N, 1], where 0 is greedy. `noise` is [N, 2, side], from `race_noise`.
    """
    probs = logits.softmax(dim=-1, dtype=torch.float32)
    best = probs.topk(min(top_k, probs.shape[1])).values
    running = best.cumsum(dim=-1)
    last = (running < running[:, -1:] * top_p).sum(dim=-1, keepdim=True)
    return _exponential_race(probs * (probs >= best.gather(1, last)), noise)


def race_noise(specs: Sequence[SampleSpec], width: int, choices: int = 1) -> Tensor:
    """[specs, choices, 2, side], on the host: enough to sample `choices` times among `width` ids."""
    shape = (choices, 2, _side(width))
    noise = [np.ones(shape, np.float32) if spec.greedy else _exponentials(spec, shape) for spec in specs]
    return torch.from_numpy(np.array(noise))


def _side(width: int) -> int:
    return math.isqrt(width - 1) + 1


def _exponentials(spec: SampleSpec, shape: tuple[int, ...]) -> Array:
    return np.maximum(spec.noise().standard_exponential(shape), 1e-20).astype(np.float32)


def top_logprobs(logits: Tensor, token: int, count: int, ids: Sequence[int] = ()) -> list[tuple[int, float]]:
    """From one row of logits: the log-probability of `token`, then of `ids` or else the `count` likeliest."""
    logprobs = logits.float().log_softmax(dim=-1)
    if ids:
        listed = sorted(zip(ids, logprobs[list(ids)].tolist(), strict=True), key=lambda pair: -pair[1])
    else:
        best = logprobs.topk(min(count, len(logprobs)))
        listed = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return [(token, logprobs[token].item()), *listed]


def _penalized(logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    flat = logits.flatten()
    if factors := _flatten_edits([_repetition_factors(spec) for spec in specs], logits):
        indices, factor = factors
        values = flat.index_select(0, indices)
        flat = flat.index_copy(0, indices, torch.where(values > 0, values / factor, values * factor))
    for edit in (_penalty_shifts, _bias_shifts, _bans):
        if shifts := _flatten_edits([edit(spec) for spec in specs], logits):
            flat = flat.index_add(0, *shifts, alpha=-1)
    return flat.view_as(logits)


def _masked(logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    """The bits go to the device packed, in one upload, and nothing is read back."""
    if all(spec.allowed is None for spec in specs):
        return logits
    width = logits.shape[1]
    barred = np.zeros((len(specs), -(-width // 8), 1), np.uint8)
    for row, spec in enumerate(specs):
        if spec.allowed is not None:
            barred[row, :, 0] = ~spec.allowed[: barred.shape[1]]
    bits = torch.from_numpy(barred).to(logits.device) & _bit_values(logits.device)
    return logits.masked_fill(bits.flatten(1)[:, :width].bool(), -math.inf)


@functools.cache
def _bit_values(device: torch.device) -> Tensor:
    return torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)


def _repetition_factors(spec: SampleSpec) -> _Edit | None:
    penalty = spec.sampling.repetition_penalty
    if penalty == 1 or not spec.repeated:
        return None
    ids, times = _columns(spec.repeated)
    return ids, penalty**times


def _penalty_shifts(spec: SampleSpec) -> _Edit | None:
    presence, frequency = spec.sampling.presence_penalty, spec.sampling.frequency_penalty
    if not (presence or frequency) or not spec.chosen:
        return None
    ids, times = _columns(spec.chosen)
    return ids, presence + frequency * times


def _bias_shifts(spec: SampleSpec) -> _Edit | None:
    if not (bias := spec.sampling.logit_bias):
        return None
    ids, amounts = zip(*bias.items(), strict=True)
    return np.array(ids), -np.array(amounts)


def _bans(spec: SampleSpec) -> _Edit | None:
    return (np.array(spec.banned), np.full(len(spec.banned), np.inf)) if spec.banned else None


def _columns(counts: Mapping[int, int]) -> tuple[Array, Array]:
    """A history grows to thousands of ids, too many for a Python loop in every step."""
    return np.fromiter(counts, np.int64, len(counts)), np.fromiter(counts.values(), np.int64, len(counts))


def _flatten_edits(edits: list[_Edit | None], logits: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each row's edit, as indices in the flattened logits and their amounts."""
    found = [(edit[0] + row * logits.shape[1], edit[1]) for row, edit in enumerate(edits) if edit]
    if not found:
        return None
    indices, amounts = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*found, strict=True))
    return indices.to(logits.device), amounts.to(logits)


def _sample_randomly(logits: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
    settings = [spec.sampling for spec in specs]
    scaled = logits / logits.new_tensor([[s.temperature] for s in settings])
    if any(s.min_p for s in settings):  # Before top-k and top-p, as in vLLM.
        least = scaled.amax(dim=-1, keepdim=True) + scaled.new_tensor([[s.min_p] for s in settings]).log()
        scaled = scaled.masked_fill(scaled < least, -math.inf)
    probs = scaled.softmax(dim=-1)
    width = probs.shape[1]
    top_k = [min(s.top_k or width, width) for s in settings]
    top_p = [s.top_p for s in settings]
    if min(top_k) < width or min(top_p) < 1:
        probs = probs * (probs >= _min_kept_probs(probs, top_k, top_p))
    return _exponential_race(probs, race_noise(specs, width)[:, 0].to(probs.device))


def _min_kept_probs(probs: Tensor, top_k: list[int], top_p: list[float], count: int = 0) -> Tensor:
    """The smallest probability that each row keeps: top-k first, then top-p of what is left."""
    width = probs.shape[1]
    count = count or min(width, max(k if k < width else _LIKELY_NUCLEUS for k in top_k))
    k, p = probs.new_tensor(top_k)[:, None], probs.new_tensor(top_p)[:, None]
    best = probs.topk(count).values
    best = best * (torch.arange(count, device=probs.device) < k)
    running = best.cumsum(dim=-1)
    goal = torch.where(k < width, running[:, -1:], 1.0) * p
    unfiltered = (k == width) & (p == 1)
    if count < width and ((running[:, -1:] < goal) & ~unfiltered).any():
        return _min_kept_probs(probs, top_k, top_p, width)
    last = torch.minimum((running < goal).sum(dim=-1, keepdim=True), k.long() - 1).clamp(max=count - 1)
    return best.gather(1, last) * ~unfiltered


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
