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
        self._seen, self._chosen = IdCounts(prompt), IdCounts()
        # JSON is never cut, since it would not parse. A string that loops is closed, and the JSON goes on.
        self.strings: StringLoopDetector | None = None
        may_loop = sampling.max_tokens or sampling.ignore_eos
        if constraint and constraint.grammar.content is Content.JSON and not may_loop:
            self.strings = StringLoopDetector(constraint.grammar.vocabulary.tokenizer, prompt)

    def add(self, token: int) -> bool:
        """Says whether the token ends the reply, and so is no part of it."""
        is_end = self._may_end and token in self.end_ids
        self.count += 1
        self._seen[token] = 1
        self._chosen.add(token)
        if self.constraint is None:
            return is_end
        self.constraint.add(token, is_end)
        if self.strings and self.constraint.phase is Phase.IN_GRAMMAR:
            self.strings.add(token)
        return is_end or self.constraint.is_exit(token)

    def sample_spec(self) -> SampleSpec:
        noise = Noise(self.sampling.seed, "thinker", self.count)
        if self.constraint is None:
            return SampleSpec(
                self.sampling, noise, self._seen, self._chosen, () if self._may_end else self.end_ids
            )
        allowed = self.constraint.allowed(
            self.end_ids, self._may_end, bool(self.strings and self.strings.is_loop)
        )
        return SampleSpec(self.sampling, noise, self._seen, self._chosen, allowed=allowed)

    @property
    def _may_end(self) -> bool:
        return self.count >= self.sampling.min_tokens
