"""Cuts a stream of rows into windows, whose borders depend on the count of rows alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """The sound of `rows[start:stop]` is wanted. The other rows are context."""

    rows: Tensor
    start: int
    stop: int


class Windows:
    """Cuts one stream's rows."""

    def __init__(self, sizes: Sequence[int], *, before: int = 0, after: int = 0) -> None:
        """`sizes` are the wanted rows of each window in turn, and the last repeats. The rest is context."""
        self._sizes = sizes
        self._before = before
        self._after = after
        self._rows = torch.empty(0)
        # How many of the rows held are voiced already, and kept only as context.
        self._start = 0

    def push(self, rows: Tensor) -> Iterator[Window]:
        self._rows = torch.cat((self._rows, rows)) if len(self._rows) else rows
        while len(self._rows) >= self._start + self._sizes[0] + self._after:
            yield self._cut(self._start + self._sizes[0])

    def end_segment(self) -> Iterator[Window]:
        if len(self._rows) > self._start:
            yield self._cut(len(self._rows))
        self._rows, self._start = torch.empty(0), 0

    def _cut(self, stop: int) -> Window:
        window = Window(self._rows[: stop + self._after], self._start, stop)
        self._start = min(stop, self._before)
        self._rows = self._rows[stop - self._start :]
        self._sizes = self._sizes[1:] or self._sizes
        return window
