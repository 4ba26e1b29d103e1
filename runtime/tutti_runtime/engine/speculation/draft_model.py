"""Drafts by a smaller model. Its KV cache uses the block tables of the large one, so it has no scheduler."""

import itertools
from dataclasses import dataclass, field, replace

from tutti.speculative_config import MAX_ROWS
from tutti_runtime.backends.base import Backend
from tutti_runtime.engine.model_runner import ModelRunner
from tutti_runtime.engine.request import AnyRequest, Model
from tutti_runtime.engine.sample_spec import Noise, SampleSpec
from tutti_runtime.engine.scheduler import Span
from tutti_runtime.engine.speculation.drafter import MIN_CHANCE, Wanted
from tutti_runtime.engine.step_sampler import Choices, Specs, StepSampler

_HOPED_RATE = 0.7
# How far one token moves the estimate of the acceptance rate.
_LEARNING_RATE = 0.1
# Only a draft shows the acceptance rate. In a step without one, a low estimate recovers by this share.
_RECOVERY = 0.005


@dataclass
class _Progress:
    """How far the draft model is with one request."""

    has_media: bool
    # The request's own list. After a preemption, the request has a new one.
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    # The last draft, and the row of its first token.
    guess: list[int] = field(default_factory=list)
    guessed_at: int = 0
    rate: float = _HOPED_RATE

    def score(self, keys: list[int]) -> None:
        """Learns from the last draft, and drops the rows of its wrong part."""
        guess, self.guess = self.guess, []
        if not guess:
            self.rate += _RECOVERY * max(_HOPED_RATE - self.rate, 0)
        for row, guessed in zip(range(self.guessed_at, len(keys)), guess, strict=False):
            self.rate += _LEARNING_RATE * ((guessed == keys[row]) - self.rate)
            if guessed != keys[row]:
                self.computed = min(self.computed, row)
                break
        self.computed = min(self.computed, len(keys) - 1)


class DraftModel:
    def __init__(self, model: Model, backend: Backend, blocks: int, max_rows: int) -> None:
        self._runner = ModelRunner(model, backend, blocks, StepSampler(model, backend), MAX_ROWS)
        self._block_size, self._max_rows = backend.block_size, max_rows
        self._progress: dict[AnyRequest, _Progress] = {}
        # Its part of the prefix cache: the hash of each full block that it has computed.
        self._hashes: dict[int, bytes] = {}

    def chances(self, request: AnyRequest, limit: int) -> list[float]:
        if (progress := self._progress.get(request)) is None:
            progress = self._progress[request] = _Progress(has_media=min(request.keys) < 0)
        progress.score(request.keys)
        chances = (progress.rate**count for count in range(1, limit + 1))
        return [] if progress.has_media else [chance for chance in chances if chance >= MIN_CHANCE]

    def draft(self, wanted: Wanted) -> None:
        requests = self._catch_up(list(wanted))
        while requests:
            spans = sorted((self._missing(request) for request in requests), key=len)
            specs = [[_later(wanted[x.sequence][1], len(x.sequence.draft))] for x in spans]
            for row, (token,) in self._run(spans, specs).items():
                spans[row].sequence.draft.append(max(token or 0, 0))  # After an overflow, any token will do.
            requests = [request for request in requests if len(request.draft) < wanted[request][0]]
        for request in wanted:
            progress = self._progress[request]
            progress.guess, progress.guessed_at = request.draft, len(request.keys)

    def forget(self, request: AnyRequest) -> None:
        if (progress := self._progress.pop(request, None)) and progress.blocks is request.blocks:
            progress.score(request.keys)
            hashes = request.names[: progress.computed // self._block_size]
            self._hashes.update(zip(request.blocks, hashes, strict=False))

    def _catch_up(self, requests: list[AnyRequest]) -> list[AnyRequest]:
        """Those that can draft in this step. A long prompt is read in chunks, so that no step is long."""
        ready, room = [], self._max_rows
        for request in requests:
            progress = self._progress[request]
            if progress.blocks is not request.blocks:
                progress.blocks, progress.computed = request.blocks, self._cached_rows(request)
            missing = self._missing(request)
            if len(missing) <= room:
                ready.append(request)
            elif room:
                self._run([Span(request, missing.start, missing.start + room)], [()])
            room = max(room - len(missing), 0)
        return ready

    def _cached_rows(self, request: AnyRequest) -> int:
        pairs = zip(request.blocks, request.names, strict=False)
        hits = itertools.takewhile(lambda pair: self._hashes.get(pair[0]) == pair[1], pairs)
        return len(list(hits)) * self._block_size

    def _missing(self, request: AnyRequest) -> Span[AnyRequest]:
        return Span(request, self._progress[request].computed, len(request.keys) + len(request.draft))

    def _run(self, spans: list[Span[AnyRequest]], specs: Specs) -> Choices:
        choices = self._runner.run(spans, specs, lambda: None).choices
        for span in spans:
            self._progress[span.sequence].computed = span.stop
            for block in span.sequence.blocks[span.start // self._block_size :]:
                self._hashes.pop(block, None)
        return choices


def _later(spec: SampleSpec, steps: int) -> SampleSpec:
    """With the noise that the large model will have at that position, both models mostly draw alike."""
    if not steps or not isinstance(spec.noise, Noise):
        return spec
    return replace(spec, noise=spec.noise.after(steps), allowed=None)
