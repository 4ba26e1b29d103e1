"""What a network's layers keep from one chunk of a request for the next.

It is one flat tensor for each request, in the order in which the layers ask for it, so that a graph has a
single buffer to fill and to copy out.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def join(kept: Sequence[Tensor | None]) -> Tensor | None:
    """A batch's [batch, values]. Either all of its requests are at their first chunk, or none is."""
    rows = [row for row in kept if row is not None]
    if not rows:
        return None
    return rows[0][None] if len(kept) == 1 else torch.stack(rows)


def part(kept: Tensor) -> list[Tensor]:
    """Each request's own. A view would hold the whole batch's memory for as long as that request waits."""
    return [row if len(kept) == 1 else row.clone() for row in kept]


class StreamingCache:
    """One pass over a batch. It reads `before`, and leaves it as it was."""

    def __init__(self, before: Tensor | None) -> None:
        self._before = before
        self.at_start = before is None
        self._read = 0
        self._after: list[Tensor] = []

    def swap(self, new: Tensor) -> Tensor:
        """Keeps `new` [batch, ...], and gives what this call kept a chunk ago, or zeros at the start."""
        self._keep(new)
        return self._recall(new, new.shape[1:])

    def extend(self, x: Tensor, rows: int) -> Tensor:
        """x [batch, time, ...], led by the `rows` rows that came before it, or by zeros at the start."""
        if not rows:
            return x
        x = torch.cat((self._recall(x, (rows, *x.shape[2:])), x), dim=1)
        self._keep(x[:, -rows:])
        return x

    def after(self) -> Tensor:
        return torch.cat(self._after, dim=1)

    def _recall(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        if self._before is None:
            return like.new_zeros(len(like), *shape)
        start, self._read = self._read, self._read + math.prod(shape)
        return torch.unflatten(self._before[:, start : self._read], 1, shape)

    def _keep(self, batch: Tensor) -> None:
        # A view would keep every layer's input alive until the pass ends.
        self._after.append(batch.clone(memory_format=torch.contiguous_format).flatten(1))
