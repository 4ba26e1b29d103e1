"""Sampling in numpy, one token at a time. On a CPU, torch's takes a quarter of a small model's step."""

import numpy as np

from tutti.tensors import Array

# Ids that are less likely than the best by this factor are looked at only if top-k or top-p reach them.
_CUTOFFS = (1e-3, 1e-7, 0.0)


def choose(logits: Array, temperature: float, top_k: int, top_p: float, noise: Array | None) -> int | None:
    best = int(logits.argmax())  # The first NaN, if there is one.
    if not np.isfinite(logits[best]):
        return None
    if noise is None:
        return best
    outer, inner = noise
    side = len(outer)
    groups = np.zeros((side, side), np.float32)
    weights = groups.reshape(-1)[: len(logits)]
    np.subtract(logits, logits[best], out=weights)
    with np.errstate(over="ignore"):
        weights /= temperature
    np.exp(weights, out=weights)
    if top_k < len(logits) or top_p < 1:
        weights *= weights >= _min_kept_weight(weights, top_k, top_p)
    group = int((groups.sum(axis=1) / outer).argmax())
    return group * side + int((groups[group] / inner).argmax())


def _min_kept_weight(weights: Array, top_k: int, top_p: float) -> float:
    """The smallest weight that is kept: top-k first, then top-p of what is left."""
    for cutoff in _CUTOFFS:
        best = np.sort(weights[weights >= cutoff])[::-1][:top_k]
        running = best.cumsum()
        goal = top_p * (running[-1] if top_k < len(weights) else weights.sum())
        if len(best) == top_k or (top_k == len(weights) and running[-1] >= goal):
            break
    return float(best[min(int(running.searchsorted(goal)), len(best) - 1)])
