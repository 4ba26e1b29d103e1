"""The streaming cache: what a network's layers keep from one chunk of a request for the next.

It is one flat tensor for each request, called `past`, in the order in which the layers read it. So a graph
has a single buffer to fill and to copy out.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def stack_pasts(pasts: Sequence[Tensor | None]) -> Tensor | None:
    """[batch, values]. Either all the requests of a batch are at their first chunk, or none is."""
    present = [past for past in pasts if past is not None]
    if not present:
        return None
    return present[0][None] if len(pasts) == 1 else torch.stack(present)


def split_pasts(batch: Tensor) -> list[Tensor]:
    """A copy for each request. A view would hold the whole batch's memory while that request waits."""
    return [past if len(batch) == 1 else past.clone() for past in batch]


class StreamingCache:
    """The cache for one forward pass over a batch. It never changes `before`, so a pass can be retried."""

    def __init__(self, before: Tensor | None) -> None:
        self._before = before
        self.at_start = before is None
        self._offset = 0
        self._after: list[Tensor] = []

    def swap(self, new: Tensor) -> Tensor:
        """Stores `new` [batch, ...], and returns what this call stored a chunk ago, or zeros at the start."""
        self._store(new)
        return self._load(new, new.shape[1:])

    def extend(self, x: Tensor, length: int) -> Tensor:
        """x [batch, time, ...], prefixed with the previous `length` positions, or with zeros at the start."""
        if not length:
            return x
        x = torch.cat((self._load(x, (length, *x.shape[2:])), x), dim=1)
        self._store(x[:, -length:])
        return x

    def after(self) -> Tensor:
        return torch.cat(self._after, dim=1)

    def _load(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        if self._before is None:
            return like.new_zeros(len(like), *shape)
        start, self._offset = self._offset, self._offset + math.prod(shape)
        return torch.unflatten(self._before[:, start : self._offset], 1, shape)

    def _store(self, batch: Tensor) -> None:
        # A view would keep every layer's input alive until the pass ends.
        self._after.append(batch.clone(memory_format=torch.contiguous_format).flatten(1))
