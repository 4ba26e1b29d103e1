"""One step of the engine: schedule, run the model, sample, update the requests. No threads and no I/O."""

import functools
import time
from collections.abc import Callable

import torch

from tutti.errors import TuttiError
from tutti.v1.stage_pb2 import StageLoad
from tutti_runtime.backends import Backend
from tutti_runtime.engine.block_pool import BlockPool
from tutti_runtime.engine.cache_sizing import size_cache
from tutti_runtime.engine.model_runner import ModelRunner
from tutti_runtime.engine.request import AnyRequest, Model, Predictor
from tutti_runtime.engine.sample_spec import OVERFLOWED
from tutti_runtime.engine.scheduler import Scheduler, Span
from tutti_runtime.engine.step_sampler import StepSampler
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.scheduling.speech_meter import speech_meter

_DEFAULT_MAX_SEQUENCES = 64


def max_sequences(backend: Backend) -> int:
    """The most requests in one step."""
    return backend.settings.max_num_seqs or _DEFAULT_MAX_SEQUENCES


class Engine:
    def __init__(self, model: Model, backend: Backend, predictor: Predictor | None = None) -> None:
        self.backend = backend
        # Called while an asynchronous device runs a step.
        self.meanwhile: Callable[[], None] = lambda: None
        self.max_num_seqs = max_sequences(backend)
        max_rows = backend.settings.max_num_batched_tokens or backend.step_tokens
        blocks, self.max_model_len = size_cache(model, backend, self.max_num_seqs, max_rows)
        self._sampler = StepSampler(model, backend, predictor)
        self._runner = ModelRunner(model, backend, blocks, self._sampler)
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
            self._step(spans)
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

    def _step(self, spans: list[Span[AnyRequest]]) -> None:
        specs = [span.sequence.draws() if span.stop == len(span.sequence.keys) else () for span in spans]
        outputs = self._runner.launch(spans, specs)
        if self.backend.is_asynchronous:
            self.meanwhile()
            self._sampler.prepare_next(specs)
        drawn = self._runner.read(spans, outputs)
        self._steps += 1
        for span in spans:
            self.scheduler.commit(span)
        for row, ids in self._sampler.choose(specs, drawn, outputs.logits, outputs.hidden).items():
            if OVERFLOWED in ids:
                spans[row].sequence.overflowed = True
            else:
                spans[row].sequence.choose(ids, outputs.logits[row])
