"""How long a decode step takes with each number of drafted rows.

That depends on the device, the model, its precision, the context and other work, so it is measured.
"""

from collections import defaultdict

# One more row is taken to cost this much, until a step has shown what it does cost.
_HOPED_GROWTH = 1.03
# Other work can make any one step slow. So an estimate falls at once, but rises by at most these factors.
_MAX_RISE, _MAX_FIRST_RISE = 1.1, 1.5
# With each step that does not test it, an estimate shrinks. So a size that did not pay is tried again.
_DECAY, _MAX_AGE = 0.998, 2000


class StepCosts:
    def __init__(self) -> None:
        self._steps = 0
        # By the number of requests, and then of drafted rows: the seconds, and the step that measured them.
        self._measured: dict[int, dict[int, tuple[float, int]]] = defaultdict(dict)

    def add(self, requests: int, drafted: int, seconds: float) -> None:
        self._steps += 1
        measured = self._measured[requests]
        if drafted in measured:
            seconds = min(seconds, measured[drafted][0] * _MAX_RISE)
        elif drafted:
            seconds = min(seconds, self.estimates(requests, drafted)[-1] * _MAX_FIRST_RISE)
        measured[drafted] = seconds, self._steps

    def estimates(self, requests: int, most: int) -> list[float]:
        """The seconds with 0 to `most` drafted rows. It is empty until a step without any was measured."""
        measured = self._measured[requests]
        found: list[float] = []
        for drafted in range(most + 1 if measured else 0):
            seconds, step = measured.get(drafted) or (found[-1] * _HOPED_GROWTH, self._steps)
            found.append(seconds * _DECAY ** min(self._steps - step, _MAX_AGE))
        return found
