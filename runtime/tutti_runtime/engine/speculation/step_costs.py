"""How long a decode step takes with each number of drafted rows.

That depends on the device, the model, its precision, the context and other work, so it is measured.
"""

from collections import defaultdict
from typing import NamedTuple

# Until two steps have shown what a drafted row costs, it is taken to cost this share of a request's row. A
# batch already shares the reading of the weights, so there only likely tokens are worth a trial.
_SHARE_ALONE, _SHARE_IN_BATCH, _TRIALS = 0.03, 0.7, 2
# Other work can make any one step slow. So an estimate falls at once, but rises by at most this factor.
_MAX_RISE = 1.1
# A step that is this much faster than expected shows that all estimates are out of date.
_FRESH_START = 0.6
# With each step that does not test it, an estimate shrinks. So a size that did not pay is tried again.
_DECAY, _MAX_AGE = 0.999, 4000


class _Cost(NamedTuple):
    seconds: float
    trials: int
    last_step: int


class StepCosts:
    def __init__(self) -> None:
        self._steps = 0
        # By the number of requests, and then of drafted rows.
        self._costs: dict[int, dict[int, _Cost]] = defaultdict(dict)

    def add(self, requests: int, drafted: int, seconds: float) -> None:
        self._steps += 1
        costs = self._costs[requests]
        expected, trials, _ = costs.get(drafted) or (seconds, 0, 0)
        if trials >= _TRIALS and seconds < expected * _FRESH_START:
            costs.clear()
        costs[drafted] = _Cost(min(seconds, expected * _MAX_RISE), trials + 1, self._steps)

    def estimates(self, requests: int, most: int) -> list[float]:
        """The seconds with 0 to `most` drafted rows. It is empty until steps without any were measured."""
        costs = self._costs[requests]
        share = (_SHARE_ALONE if requests == 1 else _SHARE_IN_BATCH) / requests
        found: list[float] = []
        for drafted in range(most + 1):
            if (cost := costs.get(drafted)) and cost.trials >= _TRIALS:
                found.append(cost.seconds * _DECAY ** min(self._steps - cost.last_step, _MAX_AGE))
            elif found:
                found.append(found[-1] + found[0] * share)
            else:
                break
        return found
