"""How to sample one id, and what that makes of the logits. It is all on the host."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tutti import seeds
from tutti.tensors import Array
from tutti.v1.stage_pb2 import Sampling

# In place of an id, for logits that hold NaN or infinity.
OVERFLOWED = -1

_GREEDY_BELOW = 1e-5
_MAX_AHEAD = 1024

# The ids whose logits change, and an amount for each.
Edit = tuple[Array, Array]


@dataclass(frozen=True)
class Noise:
    """The source of one draw's random numbers. As a value, it lets the next step's be made ahead."""

    seed: int
    stage: str
    step: int
    lanes: tuple[int, ...] = ()

    def __call__(self) -> np.random.Generator:
        return seeds.generator(self.seed, self.stage, self.step, *self.lanes)

    def after(self, steps: int) -> "Noise":
        return Noise(self.seed, self.stage, self.step + steps, self.lanes)


class IdCounts(MutableMapping[int, int]):
    """A count for each id, kept in arrays too: a history has thousands, and is read in every step."""

    def __init__(self, ids: Iterable[int] = ()) -> None:
        """Each of `ids` counts once."""
        self._columns = {token: column for column, token in enumerate(dict.fromkeys(ids))}
        self._table = np.ones((2, len(self) + 1), np.int64)
        self._table[0, : len(self)] = list(self._columns)

    def add(self, token: int) -> None:
        self[token] = self[token] + 1 if token in self._columns else 1

    def arrays(self) -> Edit:
        return self._table[0, : len(self)], self._table[1, : len(self)]

    def __getitem__(self, token: int) -> int:
        return int(self._table[1, self._columns[token]])

    def __setitem__(self, token: int, count: int) -> None:
        column = self._columns.setdefault(token, len(self))
        if column == self._table.shape[1]:
            self._table = np.hstack((self._table, self._table))
        self._table[0, column], self._table[1, column] = token, count

    def __delitem__(self, token: int) -> None:
        column = self._columns.pop(token)
        if column < len(self):  # The last id fills the gap.
            self._table[:, column] = self._table[:, len(self)]
            self._columns[int(self._table[0, column])] = column

    def __iter__(self) -> Iterator[int]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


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

    def factors(self) -> Edit | None:
        """The repetition penalty, which divides a positive logit and multiplies a negative one."""
        if not self.repeated or (penalty := self.sampling.repetition_penalty) == 1:
            return None
        ids, times = _arrays(self.repeated)
        return ids, penalty**times

    def shifts(self) -> list[Edit]:
        """What is subtracted after that: the other penalties, biases and bans."""
        sampling, found = self.sampling, []
        if self.chosen and (sampling.presence_penalty or sampling.frequency_penalty):
            ids, times = _arrays(self.chosen)
            found.append((ids, sampling.presence_penalty + sampling.frequency_penalty * times))
        if sampling.logit_bias:
            biased, amounts = zip(*sampling.logit_bias.items(), strict=True)
            found.append((np.array(biased), -np.array(amounts)))
        if self.banned:
            found.append((np.array(self.banned), np.full(len(self.banned), np.inf)))
        return found


def _arrays(counts: Mapping[int, int]) -> Edit:
    if isinstance(counts, IdCounts):
        return counts.arrays()
    return np.fromiter(counts, np.int64, len(counts)), np.fromiter(counts.values(), np.int64, len(counts))


class RaceNoise:
    """Exponential noise for `choices` draws among `width` ids, in two rounds of sqrt(width) numbers."""

    def __init__(self, width: int, choices: int = 1, steps_at_once: int = 1, rows: int = 1) -> None:
        """With cold CPU caches, the noise of one step takes as long to make as that of several more.

        A step has up to `rows` draws. If what they make ahead did not fit, it would be dropped unused.
        """
        self._steps_at_once = min(steps_at_once, _MAX_AHEAD // rows)
        self._shape = choices, 2, math.isqrt(width - 1) + 1
        self._ahead: dict[Noise, Array] = {}

    def of(self, spec: SampleSpec | None) -> Array:
        """[choices, 2, side]"""
        if spec is None or spec.greedy:
            return np.ones(self._shape, np.float32)
        if not isinstance(noise := spec.noise, Noise):
            return self._make(noise)
        if (ready := self._ahead.get(noise)) is not None:
            return ready
        if len(self._ahead) > _MAX_AHEAD:
            self._ahead.clear()
        for later in map(noise.after, range(1, self._steps_at_once)):
            self._ahead[later] = self._make(later)
        return self._make(noise)

    def make_ahead(self, specs: Iterable[SampleSpec | None]) -> None:
        """Makes the noise of the step after these draws."""
        known = (spec.noise for spec in specs if spec and not spec.greedy and isinstance(spec.noise, Noise))
        following = (noise.after(1) for noise in known)
        self._ahead = {noise: self._make(noise) for noise in following}

    def _make(self, noise: Callable[[], np.random.Generator]) -> Array:
        return np.maximum(noise().standard_exponential(self._shape), 1e-20).astype(np.float32)
