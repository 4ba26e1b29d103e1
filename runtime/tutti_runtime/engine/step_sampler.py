"""Chooses all the ids of a step: inside the step if the device can, and what is left on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, integers
from tutti_runtime.engine.device_sampler import UNDECIDED, Draws, draw
from tutti_runtime.engine.request import DevicePredictor, Model, Predictor
from tutti_runtime.engine.sample_spec import OVERFLOWED, RaceNoise, SampleSpec
from tutti_runtime.engine.sampler import sample

# What each row's request gave as its `draws`.
Specs = Sequence[Sequence[SampleSpec | None]]
Choices = dict[int, list[int | None]]

# Each size of the penalties' tables costs a graph, so the smallest has room for most requests.
_EDITS_PER_REQUEST = 1024


class StepDraws(NamedTuple):
    head: Draws | None
    # None if the predictor does not run in this step.
    predictor: Any


class StepSampler:
    def __init__(self, model: Model, backend: Backend, predictor: Predictor | None = None) -> None:
        self._backend, self._chooser, self._predictor = backend, backend.chooser(), predictor
        self._device_predictor = predictor if isinstance(predictor, DevicePredictor) else None
        if not self._chooser:
            with torch.inference_mode():
                logits = model.head(backend.zeros(1, model.decoder.config.hidden))
            _, self._codebooks, self._width = logits.shape
            self._noise = RaceNoise(self._width)

    def draws(self, specs: Specs, *, is_decode: bool) -> StepDraws | None:
        """Host tensors for `draw`. None if the back end samples after the step."""
        if self._chooser:
            return None
        room = _EDITS_PER_REQUEST * len(specs) if self._backend.fixed_shapes else 1
        head = Draws.of(self._of_head(specs), self._width, self._noise, room)
        # A prefill is no graph, so the predictor's many small passes run after it, in a graph of their own.
        if is_decode and self._device_predictor and any(further := _of_predictor(specs)):
            return StepDraws(head, self._device_predictor.inputs(further))
        return StepDraws(head, None)

    def draw(self, logits: Tensor, hidden: Tensor, draws: StepDraws) -> Tensor:
        """[rows, ids]: the head's and then the predictor's, as a pure function of tensors on the device."""
        ids = draw(logits.flatten(0, 1), draws.head).view(len(logits), -1)
        if not self._device_predictor or draws.predictor is None:
            return ids
        further = self._device_predictor.forward(hidden, ids[:, 0].clamp(min=0), draws.predictor)
        return torch.cat((ids, further), dim=1)

    def prepare_next(self, specs: Specs) -> None:
        """Makes the next step's noise, which does not depend on this step's ids."""
        if not self._chooser:
            self._noise.make_ahead(self._of_head(specs))
            if self._device_predictor:
                self._device_predictor.prepare_next(_of_predictor(specs))

    def choose(self, specs: Specs, drawn: list[list[int]] | None, logits: Tensor, hidden: Tensor) -> Choices:
        """The ids of each row that has draws. `drawn` is what `draw` gave, and may have gaps."""
        codebooks = logits.shape[1]
        wanted = {row: own for row, own in enumerate(specs) if own}
        choices: Choices = {}
        for row, found in enumerate(drawn or ()):
            if own := wanted.get(row):
                ids = [found[i] if own[i] else None for i in range(codebooks)]
                if UNDECIDED not in ids:
                    choices[row] = [*ids, *found[codebooks:]] if own[-1] else ids
        choices |= self._sample({row: own for row, own in wanted.items() if row not in choices}, logits)
        if self._predictor:
            left = (row for row, ids in choices.items() if len(ids) == codebooks and OVERFLOWED not in ids)
            self._predict(
                self._predictor, {row: spec for row in left if (spec := wanted[row][-1])}, choices, hidden
            )
        return choices

    def sample(self, logits: Tensor, row: int, specs: Sequence[SampleSpec | None]) -> list[int | None]:
        """The ids of one row, after the step."""
        return self._sample({0: specs}, logits[row : row + 1])[0]

    def _of_head(self, specs: Specs) -> list[SampleSpec | None]:
        return [own[i] if own else None for own in specs for i in range(self._codebooks)]

    def _sample(self, specs: dict[int, Sequence[SampleSpec | None]], logits: Tensor) -> Choices:
        codebooks = logits.shape[1]
        flat = {
            row * codebooks + i: s for row, own in specs.items() for i, s in enumerate(own[:codebooks]) if s
        }
        if not flat:
            return {row: [None] * codebooks for row in specs}
        ids = sample(self._select(logits.flatten(0, 1), list(flat)), list(flat.values()), self._chooser)
        chosen = dict(zip(flat, ids, strict=True))
        return {row: [chosen.get(row * codebooks + i) for i in range(codebooks)] for row in specs}

    def _predict(
        self, predictor: Predictor, specs: dict[int, SampleSpec], choices: Choices, hidden: Tensor
    ) -> None:
        if specs:
            first = [choices[row][0] or 0 for row in specs]
            predicted = predictor(self._select(hidden, list(specs)), first, list(specs.values()))
            for row, ids in zip(specs, predicted, strict=True):
                choices[row] += ids

    def _select(self, rows: Tensor, indices: list[int]) -> Tensor:
        if indices == list(range(len(rows))):
            return rows
        return rows.index_select(0, self._backend.upload(integers(indices)))


def _of_predictor(specs: Specs) -> list[SampleSpec | None]:
    return [own[-1] if own else None for own in specs]
