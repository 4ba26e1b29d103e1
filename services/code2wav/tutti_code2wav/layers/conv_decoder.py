"""Runs a convolutional decoder's steps on a batch of windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_code2wav.streaming.windows import Window
from tutti_runtime.backends import Backend


@dataclass(frozen=True)
class Step:
    """One operation on values of shape [batch, channels, time]."""

    run: Callable[..., Tensor]
    inputs: tuple[str, ...]
    output: str
    # How many input positions to either side an output depends on.
    reach: int = 0
    # Output positions for each input position.
    stride: int | Fraction = 1
    # Whether it pads its input by repeating the ends. Otherwise it pads with zeros.
    repeats_ends: bool = False


@dataclass(frozen=True)
class _Shape:
    """The sizes of a batch, in frames. Each distinct shape is captured as one graph."""

    frames: int
    # No window is shorter.
    shortest: int
    # No samples are needed outside this range.
    start: int
    stop: int


class ConvDecoder:
    def __init__(
        self,
        source: str,
        steps: list[Step],
        fixed: dict[str, Tensor],
        backend: Backend,
        sizes: Sequence[int],
        grain: int = 1,
    ) -> None:
        """A value in `fixed` that has three axes, the first longer than 1, has an entry for each speaker.

        Windows are padded to a multiple of `grain` frames, so that the ends of replies make few new shapes.
        Where shapes must be fixed there is one for each of `sizes`, the new frames that a window may bring.
        """
        self._grain = grain
        self._source = source
        self._steps = steps
        self._fixed = fixed
        self._backend = backend
        self._scales = _scales(source, steps)
        self._margins = _margins(steps, self._scales)
        self._last_reader = {name: step for step in steps for name in step.inputs}
        # Frames of context that a window needs on either side.
        self.margin = _round_up(self._margins[source], grain)
        self.samples_per_row = self._scales[steps[-1].output]  # Samples for each input frame.
        # Each shape's `stop`. It counts the left context, and a segment's last window decodes its right too.
        self.stops = [sizes[0], *(size + self.margin for size in sizes[1:-1]), sizes[-1] + 2 * self.margin]
        self._run = backend.capture(self._forward)

    def decode(self, windows: Sequence[Window], speakers: Sequence[int] = ()) -> list[Tensor]:
        """Each window's samples, equal to those from decoding its whole segment at once."""
        shape, place, scale = self._shape(windows), self._backend.place, self.samples_per_row
        lengths = [len(window.rows) for window in windows]
        frames = [F.pad(window.rows, (0, 0, 0, shape.frames - len(window.rows))) for window in windows]
        numbers = place(torch.tensor([lengths, speakers or [0] * len(windows)]))
        audio = self._run(place(torch.stack(frames)), numbers[0], numbers[1], shape)
        return [
            samples[(window.start - shape.start) * scale : (window.stop - shape.start) * scale]
            for samples, window in zip(audio, windows, strict=True)
        ]

    def group_of(self, window: Window) -> object:
        """In int16 the rounding depends on the shape, so only windows of one shape may share a batch."""
        return self._shape([window]) if self._backend.convolution_precision == "int16" else None

    def _shape(self, windows: Sequence[Window]) -> _Shape:
        stop = max(window.stop for window in windows)
        if self._backend.fixed_shapes:
            stop = next((each for each in self.stops if each >= stop), stop)
            return _Shape(stop + self.margin, 0, 0, stop)
        lengths = [len(window.rows) for window in windows]
        start = min(window.start for window in windows)
        return _Shape(_round_up(max(lengths), self._grain), min(lengths), start, _round_up(stop, self._grain))

    def _forward(self, frames: Tensor, lengths: Tensor, speakers: Tensor, shape: _Shape) -> Tensor:
        fixed = {
            name: value.index_select(0, speakers) if value.dim() == 3 and len(value) > 1 else value
            for name, value in self._fixed.items()
        }
        values, span = {self._source: frames.transpose(1, 2).contiguous()}, _Span(shape, lengths)
        for step in self._steps:
            inputs = [values[name] if name in values else fixed[name] for name in step.inputs]
            if step.reach:
                inputs[0] = span.pad(inputs[0], self._scales[step.inputs[0]], step.repeats_ends)
            output = step.run(*inputs)
            values = {name: value for name, value in values.items() if self._last_reader[name] is not step}
            if not values:
                # Nothing else is live, so context that is no longer needed is dropped. The early layers
                # need most of it, and the late ones cost the most.
                output = span.narrow(output, self._scales[step.output], self._margins[step.output])
            values[step.output] = output
        return span.narrow(values[self._steps[-1].output], self.samples_per_row, 0)[:, 0]


class _Span:
    """The frames of a batch that are still computed. `scale` is a value's positions for each frame."""

    def __init__(self, shape: _Shape, lengths: Tensor) -> None:
        self._shape = shape
        self._lengths = lengths[:, None, None]
        self._first, self._end = 0, shape.frames
        self._padding: dict[int, Tensor] = {}

    def pad(self, x: Tensor, scale: int, repeats_ends: bool) -> Tensor:
        """Past a short window's end a convolution must see its own padding, not earlier layers' output."""
        if self._shape.shortest >= self._end:
            return x
        if not repeats_ends:
            return torch.where(self._past_end(scale), x.new_zeros(()), x)
        last = (self._lengths.clamp(max=self._end) - self._first) * scale - 1
        return torch.where(self._past_end(scale), x.gather(2, last.expand(-1, x.shape[1], 1)), x)

    def _past_end(self, scale: int) -> Tensor:
        if scale not in self._padding:
            positions = torch.arange(self._first * scale, self._end * scale, device=self._lengths.device)
            self._padding[scale] = positions >= self._lengths * scale
        return self._padding[scale]

    def narrow(self, x: Tensor, scale: int, margin: int) -> Tensor:
        first, end = max(self._first, self._shape.start - margin), min(self._end, self._shape.stop + margin)
        if (first, end) != (self._first, self._end):
            x = x[:, :, (first - self._first) * scale : (end - self._first) * scale]
            self._first, self._end, self._padding = first, end, {}
        return x


def _round_up(count: int, grain: int) -> int:
    return count + -count % grain


def _scales(source: str, steps: list[Step]) -> dict[str, int]:
    """Each value's positions for one frame."""
    scales = {source: 1}
    for step in steps:
        scales[step.output] = int(step.stride * max(scales.get(name, 1) for name in step.inputs))
    return scales


def _margins(steps: list[Step], scales: dict[str, int]) -> dict[str, int]:
    """The receptive field: how many frames of context each value needs on either side."""
    positions = {steps[-1].output: 0}
    for step in reversed(steps):
        needed = math.ceil(positions[step.output] / step.stride) + step.reach
        for name in step.inputs:
            positions[name] = max(positions.get(name, 0), needed)
    return {name: math.ceil(positions[name] / scale) for name, scale in scales.items()}
