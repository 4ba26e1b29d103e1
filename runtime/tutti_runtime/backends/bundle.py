"""Many small tensors as one, so that a step needs one copy to a card and one copy back."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.graphs import map_leaves

# Triton compiles a kernel again for an address that is not a multiple of 16, and Ascend's operators want 32.
_ALIGNMENT = 64


class _Place:
    """Where a tensor lies in a bundle. It is part of a graph's key, so it is compared by value."""

    def __init__(self, start: int, like: Tensor) -> None:
        self._key = start, start + like.nbytes, like.dtype, like.shape

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Place) and self._key == other._key

    def view_of(self, data: Tensor) -> Tensor:
        start, stop, dtype, shape = self._key
        return data[start:stop].view(dtype).view(shape)


class Bundle(NamedTuple):
    """Nested tuples, lists, dicts and dataclasses. Some or all of their tensors are bytes of `data`."""

    tree: Any
    data: Tensor | None = None

    @classmethod
    def of(cls, tree: Any, device: torch.device) -> Self:
        """Joins the tensors that are on `device`. It reads none, so it can be part of a graph."""
        parts: list[Tensor] = []

        def add(tensor: Tensor) -> Tensor | _Place:
            if tensor.device != device:
                return tensor
            place = _Place(sum(part.nbytes for part in parts), tensor)
            padding = -tensor.nbytes % _ALIGNMENT // tensor.itemsize
            parts.append(F.pad(tensor.flatten(), (0, padding)).view(torch.uint8))
            return place

        tree = map_leaves(add, tree, Tensor)
        return cls(tree, torch.cat(parts) if parts else None)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        return self if self.data is None else self._replace(data=move(self.data))

    def opened(self) -> Any:
        """The tree, with views of `data`."""
        data = self.data
        return self.tree if data is None else map_leaves(lambda x: x.view_of(data), self.tree, _Place)
