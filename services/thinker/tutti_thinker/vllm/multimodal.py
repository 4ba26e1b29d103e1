"""How media and their positions travel to vLLM: as items that the stage has already encoded."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.multimodal.processing import BaseDummyInputsBuilder, BaseMultiModalProcessor, BaseProcessingInfo

from tutti_thinker.prompt.layout import PromptRows

# Audio and video go to vLLM under this modality too.
_MODALITY = "image"
# vLLM keeps an item on the device until its last row is computed, so media go as many short items.
_ITEM_ROWS = 256
# Qwen3-Omni's video has positions between whole numbers, and vLLM's are int64, to which it adds 1 for each
# new token. So the fraction is stored in the upper 32 bits.
_HALF = 1 << 32
_FRACTION = 1 << 24


def engine_input(prompt: PromptRows, sequence: list[int]) -> Any:
    """vLLM's input for a sequence that is the prompt followed by token ids."""
    ids = prompt.ids + sequence[len(prompt.ids) :]
    if not prompt.media:
        return tokens_input(ids)
    items, names, ranges = [], [], []
    for name, start, stop in _item_ranges(prompt.keys):
        inputs = prompt.inputs(start, stop, ids)
        rows = torch.cat(
            [inputs["features"], *([inputs["additions"].flatten(1)] if "additions" in inputs else [])], 1
        )
        items.append(MultiModalKwargsItem(rows=MultiModalFieldElem(rows, MultiModalBatchedField())))
        names.append(name)
        ranges.append(PlaceholderRange(offset=start, length=stop - start))
    # The first item has the positions of all rows, and of the next one. vLLM keeps such a field even
    # when its prefix cache makes the item needless.
    positions = _packed(prompt.text_inputs(0, len(ids) + 1, [*ids, 0])["positions"])
    items[0]["positions"] = MultiModalFieldElem(positions, MultiModalBatchedField(keep_on_cpu=True))
    return mm_input(ids, MultiModalKwargsItems({_MODALITY: items}), {_MODALITY: names}, {_MODALITY: ranges})


def prompt_positions(rows: int, items: list[MultiModalFeatureSpec]) -> tuple[Tensor, np.int64]:
    """[3, rows], and how far each later token's position lies from its index."""
    if not items:
        return torch.arange(rows).expand(3, -1), np.int64(0)
    positions = items[0].data["positions"].data
    # vLLM adds an int32 of NumPy's to it, and a Python int would be cast to that.
    return positions[:-1].T, np.int64(int(positions[-1, 0]) - rows)


def unpacked(positions: Tensor) -> Tensor:
    """From vLLM's [3, rows] to the [rows, 3] that `Rotary` takes."""
    return (positions % _HALF + positions // _HALF / _FRACTION).T


def _packed(positions: Tensor) -> Tensor:
    return positions.long() + (positions.frac() * _FRACTION).long() * _HALF


def _item_ranges(keys: list[int]) -> Iterator[tuple[str, int, int]]:
    """The name, start and stop of each item. vLLM's caches use the name as the content hash."""
    first = 0
    for key, rows in itertools.groupby(keys):
        end = first + len(list(rows))
        for start in range(first, end, _ITEM_ROWS) if key < 0 else ():
            yield f"{key}+{start - first}", start, min(end, start + _ITEM_ROWS)
        first = end


# vLLM gives items only to a model that registers these three, though here it has nothing to process.


class ItemInfo(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {_MODALITY: None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        return {_MODALITY: _ITEM_ROWS}


class NoDummies(BaseDummyInputsBuilder):
    def get_dummy_text(self, *_: object, **__: object) -> str:
        return ""

    def get_dummy_mm_data(self, *_: object, **__: object) -> dict[str, Any]:
        return {}


class NoProcessor(BaseMultiModalProcessor):
    requires_tokenizer = False

    def _get_mm_fields_config(self, *_: object, **__: object) -> dict[str, Any]:
        return {}

    def _get_prompt_updates(self, *_: object, **__: object) -> list[Any]:
        return []
