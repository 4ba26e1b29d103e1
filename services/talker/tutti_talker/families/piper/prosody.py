"""What a request changes in how a phrase is said: its noise, its speed, and the pause after it."""

from statistics import NormalDist

import numpy as np

from tutti.tensors import Array

# A phrase's last ids are its final mark, a blank and the end. They hold its closing silence.
_CLOSING_IDS = 3
_NARROW = 1.0


def draw_noise(
    random: np.random.Generator, temperature: float, top_p: float, shape: tuple[int, ...]
) -> Array:
    """Normal noise with standard deviation `temperature`, truncated to the central `top_p` of its mass."""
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
    """Rejection sampling. Each branch accepts over two thirds of its samples, whatever the limit."""
    if limit > _NARROW:
        samples = random.standard_normal(count)
        return samples, np.abs(samples) <= limit
    samples = limit * random.uniform(-1, 1, count)
    return samples, random.random(count) < np.exp(-(samples**2) / 2)


def with_pause(durations: Array, rows: int) -> Array:
    """The durations, with the closing silence lengthened to at least `rows` latent frames."""
    longer = durations.copy()
    closing = longer[-_CLOSING_IDS:]
    closing[closing.argmax()] += max(0, rows - closing.sum())
    return longer


def at_speed(durations: Array, speed: float) -> Array:
    """Rounds where each phoneme ends. Piper rounds each length up, so its fast speech is too long."""
    ends = np.ceil(durations.cumsum() / speed).astype(np.int64)
    scaled: Array = np.diff(ends, prepend=0)
    return scaled
