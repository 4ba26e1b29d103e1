"""What a request changes in how a phrase is said: its noise, its pace, and the pause after it."""

from statistics import NormalDist

import numpy as np

from tutti.tensors import Array

# A phrase's last ids are its final mark, a blank and the end. A voice spends its closing silence on them.
_CLOSING_IDS = 3
_NARROW = 1.0


def draw_noise(
    random: np.random.Generator, temperature: float, top_p: float, shape: tuple[int, ...]
) -> Array:
    """A normal of deviation `temperature`, cut to the central `top_p` of its mass."""
    if top_p >= 1:
        return random.standard_normal(shape, np.float32) * np.float32(temperature)
    limit = -NormalDist().inv_cdf((1 - top_p) / 2)
    noise = np.empty(int(np.prod(shape)), np.float32)
    missing = np.arange(len(noise))
    while len(missing):
        noise[missing], kept = _propose(random, limit, len(missing))
        missing = missing[~kept]
    return noise.reshape(shape) * np.float32(temperature)


def _propose(random: np.random.Generator, limit: float, count: int) -> tuple[Array, Array]:
    """Rejection sampling. Either way keeps over two thirds of its draws, whatever the limit."""
    if limit > _NARROW:
        draws = random.standard_normal(count)
        return draws, np.abs(draws) <= limit
    draws = limit * random.uniform(-1, 1, count)
    return draws, random.random(count) < np.exp(-(draws**2) / 2)


def with_pause(durations: Array, rows: int) -> Array:
    """The durations, with the closing silence stretched to at least `rows`."""
    stretched = durations.copy()
    closing = stretched[-_CLOSING_IDS:]
    closing[closing.argmax()] += max(0, rows - closing.sum())
    return stretched


def at_speed(durations: Array, speed: float) -> Array:
    """Rounds where each phoneme ends. Piper rounds each length up, so it falls well short of a fast pace."""
    ends = np.ceil(durations.cumsum() / speed).astype(np.int64)
    paced: Array = np.diff(ends, prepend=0)
    return paced
