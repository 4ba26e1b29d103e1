"""The device's side of a step: the cache's tensors, the batch, and the forward pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import Backend, Layout, Plan, integers
from tutti_runtime.engine.block_pool import SCRATCH_BLOCK
from tutti_runtime.engine.request import AnyRequest, Inputs, Model
from tutti_runtime.engine.scheduler import Span
from tutti_runtime.layers.decoder import CachedDecoder


class ModelRunner:
    def __init__(self, model: Model, backend: Backend, blocks: int) -> None:
        self._model = model
        self._backend = backend
        self._block_size = backend.block_size
        self._decoder = CachedDecoder(model.decoder, blocks)
        # Kept hidden states use the same slots as keys and values, so a prefix-cache hit finds them too.
        self._states = backend.zeros(blocks * self._block_size, model.decoder.kept_width)
        self._decode = self._forward if backend.further_parts else backend.capture(self._forward)

    def run(self, spans: list[Span[AnyRequest]]) -> tuple[Tensor, Tensor]:
        """The logits and the hidden state of each span's last row. Spans of one row must come first."""
        place, upload = self._backend.place, self._backend.upload
        decoding = len(spans[-1]) == 1
        padding = self._backend.bucket(len(spans)) - len(spans) if decoding else 0
        inputs = {name: pad_rows(rows, padding) for name, rows in _gather(spans).items()}
        # Positions keep their dtype: 16 bits cannot tell neighbouring positions apart.
        inputs = {name: upload(x) if name == "positions" else place(x) for name, x in inputs.items()}
        layout = self._layout(spans, padding)
        plans = self._decoder.plans(layout)
        if decoding:
            logits, hidden = self._decode(inputs, None, *plans)
            return (logits[: len(spans)], hidden[: len(spans)]) if padding else (logits, hidden)
        return self._forward(inputs, place(torch.tensor(layout.new).cumsum(0) - 1), *plans)

    def states(self, request: AnyRequest, start: int, stop: int) -> Tensor:
        slots = torch.tensor(self._slots(request.blocks, start, stop))
        return self._states.index_select(0, self._backend.place(slots))

    def _forward(self, inputs: Inputs, last_rows: Tensor | None, *plans: Plan) -> tuple[Tensor, Tensor]:
        x = self._model.embed(inputs)
        hidden, kept = self._decoder(x, inputs["positions"], plans, inputs.get("additions"))
        if kept is not None:
            self._states.index_copy_(0, plans[0].slots, kept)
        last = hidden if last_rows is None else hidden.index_select(0, last_rows)
        return self._model.head(last), last

    def _layout(self, spans: list[Span[AnyRequest]], padding: int) -> Layout:
        slots = [slot for s in spans for slot in self._slots(s.sequence.blocks, s.start, s.stop)]
        return Layout(
            new=[len(span) for span in spans] + [1] * padding,
            total=[span.stop for span in spans] + [1] * padding,
            tables=[span.sequence.blocks for span in spans] + [[SCRATCH_BLOCK]] * padding,
            slots=slots + [SCRATCH_BLOCK * self._block_size] * padding,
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
