"""One step of the engine: schedule, run the model, sample, update the requests. No threads and no I/O."""

import functools
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from tutti.errors import TuttiError
from tutti.v1.stage_pb2 import StageLoad
from tutti_runtime.backends import Backend
from tutti_runtime.engine.block_pool import BlockPool
from tutti_runtime.engine.cache_sizing import size_cache
from tutti_runtime.engine.model_runner import ModelRunner
from tutti_runtime.engine.request import AnyRequest, Model, Predictor
from tutti_runtime.engine.sampler import OVERFLOWED, SampleSpec, sample
from tutti_runtime.engine.scheduler import Scheduler, Span
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.speech_meter import speech_meter

_DEFAULT_MAX_SEQUENCES = 64


def max_sequences(backend: Backend) -> int:
    """The most requests in one step."""
    return backend.settings.max_num_seqs or _DEFAULT_MAX_SEQUENCES


class Engine:
    def __init__(self, model: Model, backend: Backend, predictor: Predictor | None = None) -> None:
        self.backend = backend
        self._predictor, self._chooser = predictor, backend.chooser()
        self.max_num_seqs = max_sequences(backend)
        max_rows = backend.settings.max_num_batched_tokens or backend.step_tokens
        blocks, self.max_model_len = size_cache(model, backend, self.max_num_seqs, max_rows)
        self._runner = ModelRunner(model, backend, blocks)
        self.scheduler: Scheduler[AnyRequest] = Scheduler(
            BlockPool(blocks), backend.block_size, self.max_num_seqs, max_rows
        )
        self._steps = 0

    def add(self, request: AnyRequest) -> None:
        self.scheduler.add(request)
        self.settle(request)

    def remove(self, request: AnyRequest) -> None:
        self.scheduler.remove(request)

    def schedule(self) -> list[Span[AnyRequest]]:
        return sorted(self.scheduler.schedule(), key=len)

    @torch.inference_mode()
    def run(self, spans: list[Span[AnyRequest]]) -> None:
        """Runs the model on the spans and samples. Afterwards, call `settle` for each of their requests."""
        for span in spans:
            span.sequence.clock.mark_work()
        began = time.monotonic()
        with meter.working(len(spans)):
            logits, hidden = self._runner.run(spans)
            self._steps += 1
            for span in spans:
                self.scheduler.commit(span)
            self._choose([span.sequence for span in spans], logits, hidden)
        only_decodes = all(len(span) == 1 for span in spans)
        speech = sum(span.sequence.step_speech_seconds for span in spans) if only_decodes else 0
        speech_meter.add(time.monotonic() - began, speech, len(spans))

    def settle(self, request: AnyRequest) -> None:
        """Lets the request react to a step or an update, and frees its blocks if it finished or rewound."""
        if request.overflowed:
            raise TuttiError(
                f"The model's values overflowed {self.backend.dtype_name}. Run this stage on a device with "
                "bfloat16, or with --dtype float32; if it is so already, check the weights."
            )
        request.settle(functools.partial(self._runner.states, request))
        if request.finished:
            self.remove(request)
        elif request.rewound:
            request.rewound = False
            self.scheduler.release(request)

    def run_alone(self, request: AnyRequest) -> None:
        """Steps until nothing can run. For warming up, before the step loop starts."""
        self.add(request)
        while spans := self.schedule():
            self.run(spans)
            self.settle(request)
        self.remove(request)

    def load(self) -> StageLoad:
        pool = self.scheduler.pool
        return StageLoad(
            sequences=len(self.scheduler.sequences),
            blocks_used=pool.total - pool.free,
            blocks_total=pool.total,
            steps=self._steps,
            preemptions=self.scheduler.preemptions,
            waiting=self.scheduler.waiting,
            prefix_queries=self.scheduler.prefix_queries,
            prefix_hits=self.scheduler.prefix_hits,
        )

    def _choose(self, requests: list[AnyRequest], logits: Tensor, hidden: Tensor) -> None:
        """`logits` and `hidden` have one row for each request: its last."""
        ready = ((row, r.draws()) for row, r in enumerate(requests) if r.computed == len(r.keys))
        specs = {row: own for row, own in ready if own}
        choices = self._sample(specs, logits)
        for row in [row for row, own in choices.items() if OVERFLOWED in own]:
            requests[row].overflowed = True
            del specs[row], choices[row]
        if self._predictor and (further := {row: spec for row, own in specs.items() if (spec := own[-1])}):
            first = [choices[row][0] or 0 for row in further]
            predicted = self._predictor(self._select(hidden, list(further)), first, list(further.values()))
            for row, ids in zip(further, predicted, strict=True):
                choices[row] += ids
        for row, own in choices.items():
            requests[row].choose(own, logits[row])

    def _sample(
        self, specs: dict[int, Sequence[SampleSpec | None]], logits: Tensor
    ) -> dict[int, list[int | None]]:
        codebooks = logits.shape[1]
        flat = {
            row * codebooks + i: s for row, own in specs.items() for i, s in enumerate(own[:codebooks]) if s
        }
        if not flat:
            return {row: [None] * codebooks for row in specs}
        ids = sample(self._select(logits.flatten(0, 1), list(flat)), list(flat.values()), self._chooser)
        chosen = dict(zip(flat, ids, strict=True))
        return {row: [chosen.get(row * codebooks + i) for i in range(codebooks)] for row in specs}

    def _select(self, rows: Tensor, indices: list[int]) -> Tensor:
        if len(indices) == len(rows):
            return rows
        return rows.index_select(0, self.backend.place(torch.tensor(indices)))
