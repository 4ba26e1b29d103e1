"""Sampling one token at a time, in C or else in numpy. torch's takes a quarter of a small model's step."""

import ctypes
from collections.abc import Callable

import numpy as np

from tutti.tensors import Array

# Ids that are less likely than the best by this factor are looked at only if top-k or top-p reach them.
_CUTOFFS = (1e-3, 1e-7, 0.0)


def choose_with_kernel(
    kernel: Callable[..., int],
    logits: Array,
    temperature: float,
    top_k: int,
    top_p: float,
    noise: Array | None,
) -> int | None:
    if logits.itemsize != 4:
        raise TypeError(f"The CPU kernels take float32, not {logits.dtype}.")
    # This is faster than `logits.ctypes`, and refuses an array that is not contiguous.
    start = ctypes.byref(ctypes.c_char.from_buffer(logits.data))
    races = None if noise is None else np.asarray(noise, np.float32).tobytes()
    side = 0 if noise is None else noise.shape[1]
    if noise is not None and (len(noise) != 2 or side * side < len(logits)):
        raise ValueError(f"{len(logits)} logits were given noise of {list(noise.shape)}.")
    chosen = kernel(start, len(logits), temperature, top_k, top_p, races, side)
    if chosen < -1:
        raise MemoryError("The CPU kernels ran out of memory.")
    return None if chosen < 0 else chosen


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
