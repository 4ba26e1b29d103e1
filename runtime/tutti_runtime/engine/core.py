"""One step of the engine: schedule, run, choose, settle. No threads and no I/O."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tutti.errors import TuttiError
from tutti.v1.stage_pb2 import StageLoad
from tutti_runtime.backends import Backend
from tutti_runtime.engine.block_pool import BlockPool
from tutti_runtime.engine.cache_sizing import size_cache
from tutti_runtime.engine.model_runner import Runner
from tutti_runtime.engine.request import AnyRequest, Model, Predictor
from tutti_runtime.engine.sampler import OVERFLOWED, SampleSpec, sample
from tutti_runtime.engine.scheduler import Scheduler, Span
from tutti_runtime.stage.load_meter import meter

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
        self._runner = Runner(model, backend, blocks)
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
        """Computes the spans and makes their choices. Each of their requests must then be settled."""
        for span in spans:
            span.sequence.clock.mark_work()
        with meter.working(len(spans)):
            logits, hidden = self._runner.run(spans)
            self._steps += 1
            for span in spans:
                self.scheduler.commit(span)
            self._choose([span.sequence for span in spans], logits, hidden)

    def settle(self, request: AnyRequest) -> None:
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
        ready = ((row, r.draws()) for row, r in enumerate(requests) if r.computed == len(r.keys))
        wanted = {row: draws for row, draws in ready if draws}
        choices = self._sample(wanted, logits)
        for row in [row for row, own in choices.items() if OVERFLOWED in own]:
            requests[row].overflowed = True
            del wanted[row], choices[row]
        if self._predictor and (further := {row: draw for row, own in wanted.items() if (draw := own[-1])}):
            first = [choices[row][0] or 0 for row in further]
            predicted = self._predictor(self._select(hidden, list(further)), first, list(further.values()))
            for row, ids in zip(further, predicted, strict=True):
                choices[row] += ids
        for row, own in choices.items():
            requests[row].choose(own, logits[row])

    def _sample(
        self, wanted: dict[int, Sequence[SampleSpec | None]], logits: Tensor
    ) -> dict[int, list[int | None]]:
        lanes = logits.shape[1]
        draws = {row * lanes + i: d for row, own in wanted.items() for i, d in enumerate(own[:lanes]) if d}
        if not draws:
            return {row: [None] * lanes for row in wanted}
        ids = sample(self._select(logits.flatten(0, 1), list(draws)), list(draws.values()), self._chooser)
        chosen = dict(zip(draws, ids, strict=True))
        return {row: [chosen.get(row * lanes + lane) for lane in range(lanes)] for row in wanted}

    def _select(self, rows: Tensor, indices: list[int]) -> Tensor:
        if len(indices) == len(rows):
            return rows
        return rows.index_select(0, self.backend.place(torch.tensor(indices)))
