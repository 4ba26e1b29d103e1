"""Random numbers that depend only on the seed, the stage and the position, so they can be reproduced."""

import secrets
import zlib
from typing import TYPE_CHECKING

from tutti.v1.stage_pb2 import Sampling

if TYPE_CHECKING:
    import numpy as np


def new_seed() -> int:
    # JavaScript clients read integers of up to 53 bits exactly.
    return secrets.randbits(53)


def seed_of(sampling: Sampling) -> int:
    return sampling.seed if sampling.HasField("seed") else new_seed()


def nth_seed(first: int, number: int) -> int:
    """The seed of one of a request's choices or pictures."""
    return (first + number) % 2**64


def generator(seed: int, stage: str, *position: int) -> "np.random.Generator":
    import numpy as np  # A stage that has loaded nothing yet does without it.

    key = (zlib.crc32(stage.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
