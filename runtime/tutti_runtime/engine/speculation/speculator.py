"""Decides how many tokens each request drafts in a step: as many as give the most tokens for their time."""

import itertools
import time
from collections import Counter

from tutti.speculative_config import MAX_ROWS
from tutti_runtime.engine.request import AnyRequest
from tutti_runtime.engine.scheduler import Scheduler, Span
from tutti_runtime.engine.speculation.drafter import Drafter
from tutti_runtime.engine.speculation.step_costs import StepCosts
from tutti_runtime.engine.step_sampler import Specs

# That a request's own draft is accepted up to each token. A model may spell a forced text in other tokens.
_SURE_CHANCES = [0.85**count for count in range(1, MAX_ROWS + 1)]


class Speculator:
    def __init__(
        self, drafter: Drafter, longest: int, scheduler: Scheduler[AnyRequest], max_rows: int
    ) -> None:
        self.drafter = drafter
        self._longest, self._scheduler, self._max_rows = longest, scheduler, min(max_rows, MAX_ROWS)
        self._costs = StepCosts()
        # Of the step that is being timed: its requests, its drafted rows and its start.
        self._step: tuple[int, int, float] | None = None

    def begin(self, spans: list[Span[AnyRequest]], specs: Specs) -> tuple[list[Span[AnyRequest]], Specs]:
        """The spans and draws of a step, with a span of its own for each drafted row.

        So to the model it is a decode step of more requests, and a card replays its usual graph.
        """
        self._step = None
        if len(spans[-1]) > 1 or len(spans) >= self._max_rows:
            return spans, specs
        began = time.monotonic()
        chances, sure = self._chances(spans, specs)
        if not chances:
            return spans, specs
        counts = self._counts(chances, len(spans))
        wanted = {
            spans[index].sequence: (fitting, spec)
            for index, count in counts.items()
            if (spec := specs[index][0])
            and (fitting := self._scheduler.make_room(spans[index].sequence, count))
        }
        for request in wanted.keys() & sure.keys():
            request.draft = sure[request][: wanted.pop(request)[0]]
        self.drafter.draft(wanted)
        rows = [
            Span(x.sequence, at, at + 1)
            for x in spans
            for at in range(x.start, x.stop + len(x.sequence.draft))
        ]
        if len(rows) == len(spans) + counts.total():
            self._step = len(spans), counts.total(), began
        draws = iter(specs)
        return rows, [next(draws) if row.stop <= len(row.sequence.keys) else () for row in rows]

    def end(self) -> None:
        """The step has run."""
        if self._step:
            requests, drafted, began = self._step
            self._costs.add(requests, drafted, time.monotonic() - began)

    def _chances(
        self, spans: list[Span[AnyRequest]], specs: Specs
    ) -> tuple[list[tuple[float, int]], dict[AnyRequest, list[int]]]:
        """Each token's chance with its request's index, and the sure drafts that beat the drafter's."""
        chances, sure = [], {}
        for index, span in enumerate(spans):
            request = span.sequence
            request.draft = []
            if specs[index] and (limit := min(request.draft_limit, self._longest)):
                own, tokens = self.drafter.chances(request, limit), request.sure_draft()[:limit]
                if sum(own) < sum(_SURE_CHANCES[: len(tokens)]):
                    sure[request], own = tokens, _SURE_CHANCES[: len(tokens)]
                chances += [(chance, index) for chance in own]
        return chances, sure

    def _counts(self, chances: list[tuple[float, int]], requests: int) -> Counter[int]:
        """By the request's index. The likeliest tokens of all requests are drafted first."""
        chances = sorted(chances, reverse=True)[: self._max_rows - requests]
        expected = itertools.accumulate((chance for chance, _ in chances), initial=float(requests))
        costs = self._costs.estimates(requests, len(chances))
        rates = [tokens / seconds for tokens, seconds in zip(expected, costs, strict=False)]
        return Counter(index for _, index in chances[: rates.index(max(rates)) if rates else 0])
