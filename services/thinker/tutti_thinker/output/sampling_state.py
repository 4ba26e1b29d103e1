"""A reply's sampling state: its seed, position, grammar and counts for penalties. Both engines use it."""

from collections.abc import Sequence

from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.engine.sample_spec import IdCounts, Noise, SampleSpec
from tutti_thinker.grammar.constraint import Constraint, Content, Phase
from tutti_thinker.output.loops import StringLoopDetector


class SamplingState:
    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], end_ids: list[int], constraint: Constraint | None
    ) -> None:
        self.sampling, self.end_ids, self.constraint = sampling, end_ids, constraint
        self.count = 0
        has_penalty = (
            sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        # The ids of the prompt and the reply, and those of the reply alone.
        self._counts = (IdCounts(prompt), IdCounts()) if has_penalty else None
        self._seed, self._min_tokens = sampling.seed, sampling.min_tokens
        # JSON is never cut, since it would not parse. A string that loops is closed, and the JSON goes on.
        self.strings: StringLoopDetector | None = None
        may_loop = sampling.max_tokens or sampling.ignore_eos
        if constraint and constraint.grammar.content is Content.JSON and not may_loop:
            self.strings = StringLoopDetector(constraint.grammar.vocabulary.tokenizer, prompt)

    def add(self, token: int) -> bool:
        """Says whether the token ends the reply, and so is no part of it."""
        is_end = token in self.end_ids and self._may_end
        self.count += 1
        if self._counts:
            seen, chosen = self._counts
            seen[token] = 1
            chosen.add(token)
        if self.constraint is None:
            return is_end
        self.constraint.add(token, is_end)
        if self.strings and self.constraint.phase is Phase.IN_GRAMMAR:
            self.strings.add(token)
        return is_end or self.constraint.is_exit(token)

    def sample_spec(self) -> SampleSpec:
        noise = Noise(self._seed, "thinker", self.count)
        seen, chosen = self._counts or ({}, {})
        if self.constraint is None:
            return SampleSpec(self.sampling, noise, seen, chosen, () if self._may_end else self.end_ids)
        allowed = self.constraint.allowed(
            self.end_ids, self._may_end, bool(self.strings and self.strings.is_loop)
        )
        return SampleSpec(self.sampling, noise, seen, chosen, allowed=allowed)

    @property
    def _may_end(self) -> bool:
        return self.count >= self._min_tokens
