"""Samples ids from logits. Each result depends only on its own logits, never on the rest of the batch."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tutti.tensors import Array
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.backends.base import Chooser
from tutti_runtime.backends.graphs import map_tensors
from tutti_runtime.engine.device_sampler import UNDECIDED, Draws, draw
from tutti_runtime.engine.sample_spec import OVERFLOWED as OVERFLOWED
from tutti_runtime.engine.sample_spec import RaceNoise
from tutti_runtime.engine.sample_spec import SampleSpec as SampleSpec

NEUTRAL = Sampling(temperature=1, top_k=0, top_p=1, repetition_penalty=1)

# For each byte of a mask, the highest logit of its eight ids. A look-up is faster than `np.where`.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


def sample(logits: Tensor, specs: Sequence[SampleSpec], chooser: Chooser | None = None) -> list[int]:
    """One id, or OVERFLOWED, for each row of `logits` [N, vocabulary], which is left as it is."""
    width = logits.shape[1]
    noise = RaceNoise(width)
    if chooser:
        pairs = zip(logits.float().contiguous().numpy(), specs, strict=True)
        return [sample_row(chooser, row, spec, noise) for row, spec in pairs]
    draws = map_tensors(lambda x: x.to(logits.device), Draws.of(specs, width, noise))
    ids: list[int] = draw(logits, draws).tolist()
    return draw(logits, dataclasses.replace(draws, candidates=width)).tolist() if UNDECIDED in ids else ids


def sample_row(chooser: Chooser, logits: Array, spec: SampleSpec, noise: RaceNoise) -> int:
    factors, shifts = spec.factors(), spec.shifts()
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
    if spec.greedy:
        chosen = chooser(logits, 0, width, 1, None)
        return OVERFLOWED if chosen is None else chosen
    if settings.min_p:
        least = logits.max() + settings.temperature * math.log(settings.min_p)
        logits = np.where(logits < least, np.float32(-np.inf), logits)
    races = noise.of(spec)[0]
    chosen = chooser(logits, settings.temperature, min(settings.top_k or width, width), settings.top_p, races)
    return OVERFLOWED if chosen is None else chosen


def top_logprobs(logits: Tensor, token: int, count: int, ids: Sequence[int] = ()) -> list[tuple[int, float]]:
    """From one row of logits: the log-probability of `token`, then of `ids` or else the `count` likeliest."""
    logprobs = logits.float().log_softmax(dim=-1)
    if ids:
        listed = sorted(zip(ids, logprobs[list(ids)].tolist(), strict=True), key=lambda pair: -pair[1])
    else:
        best = logprobs.topk(min(count, len(logprobs)))
        listed = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return [(token, logprobs[token].item()), *listed]
