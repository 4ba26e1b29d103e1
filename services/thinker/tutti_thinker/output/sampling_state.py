"""A reply's sampling state: its seed, position and token counts for penalties. Both engines use it."""

import functools
from collections import Counter
from collections.abc import Sequence

from tutti import seeds
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.engine.sampler import SampleSpec


class SamplingState:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], end_ids: list[int]) -> None:
        self.sampling, self.end_ids = sampling, end_ids
        self.count = 0
        self._seen = dict.fromkeys(prompt, 1)
        self._chosen: Counter[int] = Counter()

    def add(self, token: int) -> None:
        self.count += 1
        self._seen[token] = 1
        self._chosen[token] += 1

    def sample_spec(self) -> SampleSpec:
        noise = functools.partial(seeds.generator, self.sampling.seed, "thinker", self.count)
        banned = self.end_ids if self.count < self.sampling.min_tokens else ()
        return SampleSpec(self.sampling, noise, self._seen, self._chosen, banned)
