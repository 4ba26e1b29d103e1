"""One step of the engine: schedule, run the model, sample, update the requests. No threads and no I/O."""

import functools
import time
from collections.abc import Callable

from torch import Tensor

from tutti.errors import TuttiError
from tutti.speculative_config import MAX_ROWS, SpeculativeConfig
from tutti.v1.stage_pb2 import StageLoad
from tutti_runtime.backends import Backend
from tutti_runtime.engine.block_pool import BlockPool
from tutti_runtime.engine.cache_sizing import size_cache
from tutti_runtime.engine.model_runner import ModelRunner, StepResult
from tutti_runtime.engine.request import AnyRequest, Model, Predictor
from tutti_runtime.engine.sample_spec import OVERFLOWED
from tutti_runtime.engine.scheduler import Scheduler, Span
from tutti_runtime.engine.speculation.draft_model import DraftModel
from tutti_runtime.engine.speculation.prompt_lookup import PromptLookup
from tutti_runtime.engine.speculation.speculator import Speculator
from tutti_runtime.engine.step_sampler import Specs, StepSampler
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.scheduling.speech_meter import speech_meter

_DEFAULT_MAX_SEQUENCES = 64


def max_sequences(backend: Backend) -> int:
    """The most requests in one step."""
    return backend.settings.max_num_seqs or _DEFAULT_MAX_SEQUENCES


class Engine:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        predictor: Predictor | None = None,
        speculation: SpeculativeConfig | None = None,
        draft_model: Model | None = None,
    ) -> None:
        self.backend = backend
        # Called while an asynchronous device runs a step.
        self.meanwhile: Callable[[], None] = lambda: None
        self.max_num_seqs = max_sequences(backend)
        max_rows = backend.settings.max_num_batched_tokens or backend.step_tokens
        blocks, self.max_model_len = size_cache(model, backend, self.max_num_seqs, max_rows, draft_model)
        decode_rows = max(min(self.max_num_seqs, max_rows), MAX_ROWS)
        self._runner = ModelRunner(
            model, backend, blocks, StepSampler(model, backend, predictor), decode_rows
        )
        self.scheduler: Scheduler[AnyRequest] = Scheduler(
            BlockPool(blocks), backend.block_size, self.max_num_seqs, max_rows
        )
        self._speculator: Speculator | None = None
        if speculation:
            drafter = (
                DraftModel(draft_model, backend, blocks, max_rows)
                if draft_model
                else PromptLookup(speculation)
            )
            self._speculator = Speculator(
                drafter, speculation.num_speculative_tokens, self.scheduler, max_rows
            )
        # From a step until `settle`: its result, and each request's first drafted row in it.
        self._unverified: dict[AnyRequest, tuple[StepResult, int]] = {}
        self._steps = self._drafts = self._drafted = self._accepted = 0

    def add(self, request: AnyRequest) -> None:
        self.scheduler.add(request)
        self.settle(request)

    def remove(self, request: AnyRequest) -> None:
        if self._speculator:
            self._speculator.drafter.forget(request)
        self._unverified.pop(request, None)
        self.scheduler.remove(request)

    def schedule(self) -> list[Span[AnyRequest]]:
        return sorted(self.scheduler.schedule(), key=len)

    def run(self, spans: list[Span[AnyRequest]]) -> None:
        """Runs the model on the spans and samples. Afterwards, call `settle` for each of their requests."""
        speech = 0.0
        for span in spans:
            span.sequence.clock.mark_work()
            speech += span.sequence.step_speech_seconds
        began = time.monotonic()
        with meter.working(len(spans)):
            self._step(spans)
        # A step with drafts says nothing of how many other replies would fit.
        only_decodes = len(spans[-1]) == 1 and not self._unverified
        speech_meter.add(time.monotonic() - began, speech * only_decodes, len(spans))

    def settle(self, request: AnyRequest) -> None:
        """Lets the request react to a step or an update, and frees its blocks if it finished or rewound."""
        self._react(request)
        if request in self._unverified:
            self._verify(request, *self._unverified.pop(request))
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
            drafts=self._drafts,
            draft_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )

    def _step(self, spans: list[Span[AnyRequest]]) -> None:
        specs: Specs = [x.sequence.draws() if x.stop == len(x.sequence.keys) else () for x in spans]
        rows, specs = self._speculator.begin(spans, specs) if self._speculator else (spans, specs)
        self._unverified.clear()  # If a batch is run again one by one, only the last keeps its logits.
        result = self._runner.run(rows, specs, self.meanwhile)
        if self._speculator:
            self._speculator.end()
        self._steps += 1
        for span in spans:
            self.scheduler.commit(span)
        for row, ids in result.choices.items():
            _give(request := rows[row].sequence, ids, result.logits[row])
            if len(rows) > len(spans) and request.draft:
                self._unverified[request] = result, row + 1

    def _react(self, request: AnyRequest) -> None:
        if request.overflowed:
            raise TuttiError(
                f"The model's values overflowed {self.backend.dtype_name}. Run this stage on a device with "
                "bfloat16, or with --dtype float32; if it is so already, check the weights."
            )
        request.settle(functools.partial(self._runner.states, request))

    def _verify(self, request: AnyRequest, result: StepResult, first_row: int) -> None:
        """A drafted row whose token was indeed chosen is the request's next step, already computed."""
        self._drafts += 1
        self._drafted += len(request.draft)
        for row, token in enumerate(request.draft, first_row):
            if request.finished or request.rewound or request.keys[request.computed :] != [token]:
                break
            self._accepted += 1
            self.scheduler.commit(Span(request, request.computed, request.computed + 1))
            if specs := request.draws():
                _give(request, result.sample(row, specs), result.logits[row])
            self._react(request)


def _give(request: AnyRequest, ids: list[int | None], logits: Tensor) -> None:
    if OVERFLOWED in ids:
        request.overflowed = True
    else:
        request.choose(ids, logits)
