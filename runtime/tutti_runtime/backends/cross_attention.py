"""What a back end needs to know of a decoder that attends to an encoder, as Whisper's does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tutti_runtime.backends.device import Op

# Given how many times each key counts (integers on the host; None is once), it gives attention to those keys.
CountedKeys = Callable[[Tensor | None], Op]


@dataclass(frozen=True)
class Sublayer:
    """x + out(f(into(layer_norm(x)))), where f is an attention or an exact GELU."""

    norm_weight: Tensor
    norm_bias: Tensor
    into: Op
    out: Op


@dataclass(frozen=True)
class Text:
    """One text's part in a step: `count` new rows for each of its first `beams` beams, after `length`."""

    # [blocks, 3, beams, heads, room, D]: keys, values, and the cross-attention's queries.
    cache: Tensor
    # For each block, from `counted_keys`.
    cross_attention: Sequence[Op]
    length: int
    beams: int
    count: int


# Runs all blocks on the new rows of several texts, [rows, width], which it may overwrite.
CrossBlocksOp = Callable[[Tensor, Sequence[Text]], Tensor]


def repeated(x: Tensor, counts: Tensor | None) -> Tensor:
    """[B, heads, keys, D], with each key as many times as it counts."""
    return x if counts is None else x.index_select(2, torch.repeat_interleave(counts).to(x.device))
