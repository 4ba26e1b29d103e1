"""The device's side of a step: the cache's tensors, the batch, and the forward pass."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import Backend, Layout, Plan, integers
from tutti_runtime.backends.bundle import Bundle
from tutti_runtime.backends.graphs import map_tensors
from tutti_runtime.engine.block_pool import SCRATCH_BLOCK
from tutti_runtime.engine.request import AnyRequest, Inputs, Model
from tutti_runtime.engine.sample_spec import SampleSpec
from tutti_runtime.engine.scheduler import Span
from tutti_runtime.engine.step_sampler import Choices, Specs, StepDraws, StepSampler
from tutti_runtime.engine.text_runner import TextRunner
from tutti_runtime.layers.decoder import CachedDecoder

_HOST = torch.device("cpu")


class Outputs(NamedTuple):
    """Of each span's last row, and then of any padding. A card may still be computing them."""

    logits: Tensor
    hidden: Tensor
    # What the host reads: the ids that were drawn in the step, and the kept rows. Either may be None.
    for_host: Bundle


class StepResult(NamedTuple):
    """The next step may overwrite it."""

    choices: Choices
    # For each span, [codebooks, vocabulary].
    logits: Tensor | Sequence[Tensor]
    # Samples a span's ids later, when its draws are known.
    sample: Callable[[int, Sequence[SampleSpec | None]], list[int | None]]


class ModelRunner:
    def __init__(
        self, model: Model, backend: Backend, blocks: int, sampler: StepSampler, max_rows: int = 1
    ) -> None:
        """`max_rows` is the size of the largest decode step."""
        self._model, self._backend, self._sampler = model, backend, sampler
        self._block_size = backend.block_size
        self._decoder = CachedDecoder(model.decoder, blocks)
        # Kept rows use the same slots as keys and values, so a prefix-cache hit finds them too.
        self._states = backend.zeros(blocks * self._block_size, model.decoder.kept_width)
        # Those that came with the last step's read, by slot.
        self._host_states: dict[int, Tensor] = {}
        self._decode = self._forward if backend.further_parts else backend.capture(self._forward)
        self._text = TextRunner.of(model, self._decoder, backend, max_rows)

    def run(self, spans: list[Span[AnyRequest]], specs: Specs, meanwhile: Callable[[], None]) -> StepResult:
        """Computes the spans and samples. `meanwhile` is called while an asynchronous device works."""
        if (text := self._text) and text.run(spans):
            choices = {row: text.sample(row, own) for row, own in enumerate(specs) if own}
            return StepResult(choices, text.logits, text.sample)
        with torch.inference_mode():
            outputs, sampler = self.launch(spans, specs), self._sampler
            if self._backend.is_asynchronous:
                meanwhile()
                sampler.prepare_next(specs)
            choices = sampler.choose(specs, self.read(spans, outputs), outputs.logits, outputs.hidden)
        return StepResult(choices, outputs.logits, functools.partial(sampler.sample, outputs.logits))

    def launch(self, spans: list[Span[AnyRequest]], specs: Specs) -> Outputs:
        """Starts a step, without waiting for the device. Spans of one row must come first."""
        backend, decoding = self._backend, len(spans[-1]) == 1
        self._host_states = {}
        padding = backend.bucket(len(spans)) - len(spans) if decoding else 0
        inputs = {name: pad_rows(rows, padding) for name, rows in _gather(spans).items()}
        layout = self._layout(spans, padding)
        draws = self._sampler.draws([*specs, *[()] * padding], is_decode=decoding)
        further_plans = [part.plan(layout) for part in backend.further_parts]
        if decoding:
            return self._decode(self._upload(inputs, layout, draws), None, *further_plans)
        last_rows = backend.upload(integers(layout.last_rows()))
        return self._forward(self._upload_each(inputs, layout, draws), last_rows, *further_plans)

    def read(self, spans: list[Span[AnyRequest]], outputs: Outputs) -> list[list[int]] | None:
        """Waits for the step, and returns the ids that it drew, if it drew any."""
        ids, states = outputs.for_host.moved(Tensor.cpu).opened()
        if states is not None:
            slots = (self._slots(span.sequence.blocks, span.stop - 1, span.stop)[0] for span in spans)
            self._host_states = dict(zip(slots, states.split(1), strict=False))
        return None if ids is None else ids.tolist()

    def states(self, request: AnyRequest, start: int, stop: int) -> Tensor:
        slots = self._slots(request.blocks, start, stop)
        if len(slots) == 1 and slots[0] in self._host_states:
            return self._host_states[slots[0]]
        return self._states.index_select(0, self._backend.upload(integers(slots))).cpu()

    def _upload(self, inputs: Inputs, layout: Layout, draws: StepDraws | None) -> Bundle:
        backend = self._backend
        if not backend.is_asynchronous:
            return self._upload_each(inputs, layout, draws)
        # Positions keep their dtype: 16 bits cannot tell neighbouring positions apart.
        inputs = {name: x if name == "positions" else backend.cast(x) for name, x in inputs.items()}
        plan = backend.plan(dataclasses.replace(layout, on_host=True))
        return Bundle.of((inputs, plan, draws), _HOST).moved(backend.upload)

    def _upload_each(self, inputs: Inputs, layout: Layout, draws: StepDraws | None) -> Bundle:
        place, upload = self._backend.place, self._backend.upload
        inputs = {name: upload(x) if name == "positions" else place(x) for name, x in inputs.items()}
        return Bundle((inputs, self._backend.plan(layout), draws and map_tensors(upload, draws)))

    def _forward(self, uploaded: Bundle, last_rows: Tensor | None, *further_plans: Plan) -> Outputs:
        def last(rows: Tensor) -> Tensor:
            return rows if last_rows is None else rows.index_select(0, last_rows)

        model, (inputs, plan, draws) = self._model, uploaded.opened()
        plans = plan, *further_plans
        hidden, kept = self._decoder(model.embed(inputs), inputs["positions"], plans, inputs.get("additions"))
        if kept is not None:
            kept = model.kept_rows(kept, inputs)
            self._states.index_copy_(0, plan.slots, kept)
        hidden = last(hidden)
        logits = model.head(hidden)
        ids = draws and self._sampler.draw(logits, hidden, draws)
        if not self._backend.is_asynchronous:
            return Outputs(logits, hidden, Bundle((ids, None)))
        return Outputs(logits, hidden, Bundle.of((ids, None if kept is None else last(kept)), hidden.device))

    def _layout(self, spans: list[Span[AnyRequest]], padding: int) -> Layout:
        slots = [slot for s in spans for slot in self._slots(s.sequence.blocks, s.start, s.stop)]
        return Layout(
            new=[len(span) for span in spans] + [1] * padding,
            total=[span.stop for span in spans] + [1] * padding,
            tables=[span.sequence.blocks for span in spans] + [[SCRATCH_BLOCK]] * padding,
            slots=slots + [SCRATCH_BLOCK * self._block_size] * padding,
            reads_last_rows=self._model.decoder.keep is None and not self._backend.further_parts,
        )

    def _slots(self, blocks: list[int], start: int, stop: int) -> list[int]:
        size = self._block_size
        return [blocks[row // size] * size + row % size for row in range(start, stop)]


def _gather(spans: list[Span[AnyRequest]]) -> Inputs:
    parts = [span.sequence.inputs(span.start, span.stop) for span in spans]
    positions = integers([row for span in spans for row in range(span.start, span.stop)])
    inputs = {"positions": positions}
    if len(parts) == 1:
        return inputs | parts[0]
    # What only some requests have, such as a picture's features, is zero for the others.
    for name, like in {name: rows for part in parts for name, rows in part.items()}.items():
        pairs = zip(parts, spans, strict=True)
        inputs[name] = torch.cat(
            [p[name] if name in p else like.new_zeros(len(s), *like.shape[1:]) for p, s in pairs]
        )
    return inputs


def pad_rows(rows: Tensor, count: int) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, count)) if count else rows
