"""A language model's decode step as one call of the back end, for a device where calls of torch are slow."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from tutti_runtime.backends.base import Backend, Chooser
from tutti_runtime.backends.decoder_ops import TextStep
from tutti_runtime.engine.request import AnyRequest, Model, TextModel
from tutti_runtime.engine.sample_spec import RaceNoise, SampleSpec
from tutti_runtime.engine.sampler import sample_row
from tutti_runtime.engine.scheduler import Span
from tutti_runtime.layers.decoder import CachedDecoder


class TextRunner:
    def __init__(self, step: TextStep, logits: Tensor, chooser: Chooser) -> None:
        self._step, self._chooser = step, chooser
        self._noise = RaceNoise(logits.shape[1], steps_at_once=8, rows=len(logits))
        # Each row of the last step, as [1, vocabulary].
        self.logits, self._arrays = logits.split(1), list(logits.numpy())

    @classmethod
    def of(cls, model: Model, decoder: CachedDecoder, backend: Backend, max_rows: int) -> Self | None:
        chooser, layers = backend.chooser(), model.text_layers() if isinstance(model, TextModel) else None
        if not (chooser and layers):
            return None
        embedding, head, vocabulary = layers
        step = decoder.text_step(embedding, head, logits := backend.zeros(max_rows, vocabulary))
        return cls(step, logits, chooser) if step else None

    def run(self, spans: list[Span[AnyRequest]]) -> bool:
        """Does nothing and returns False, unless each span is one token."""
        rows = []
        for span in spans:
            request, row = span.sequence, span.start
            if span.stop > row + 1 or row < request.text_from:
                return False
            drafted = row - len(request.keys)
            rows.append((request.keys[row] if drafted < 0 else request.draft[drafted], row, request.blocks))
        self._step(rows)
        return True

    def sample(self, row: int, specs: Sequence[SampleSpec | None]) -> list[int | None]:
        (spec,) = specs
        return [sample_row(self._chooser, self._arrays[row], spec, self._noise) if spec else None]
