"""Splits a stream of frames into windows, whose boundaries depend only on the number of frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """`rows` holds codec, latent or mel frames. `rows[start:stop]` is to be decoded; the rest is context."""

    rows: Tensor
    start: int
    stop: int


class Windows:
    """Splits one stream's frames."""

    def __init__(self, sizes: Sequence[int], *, before: int = 0, after: int = 0) -> None:
        """Each window has the next of `sizes` in new frames (the last repeats), and context around them."""
        self._sizes = sizes
        self._before = before
        self._after = after
        self._frames = torch.empty(0)
        # How many of the buffered frames are decoded already, and kept only as context.
        self._start = 0

    def push(self, rows: Tensor) -> Iterator[Window]:
        self._frames = torch.cat((self._frames, rows)) if len(self._frames) else rows
        while len(self._frames) >= self._start + self._sizes[0] + self._after:
            yield self._cut(self._start + self._sizes[0])

    def end_segment(self) -> Iterator[Window]:
        if len(self._frames) > self._start:
            yield self._cut(len(self._frames))
        self._frames, self._start = torch.empty(0), 0

    def _cut(self, stop: int) -> Window:
        window = Window(self._frames[: stop + self._after], self._start, stop)
        self._start = min(stop, self._before)
        self._frames = self._frames[stop - self._start :]
        self._sizes = self._sizes[1:] or self._sizes
        return window
