"""A vocoder that is a causal transformer, then causal convolutions.

Each layer carries the end of its input over to the next chunk, so streaming is exact and repeats no work.
Values are [batch, time, channels].
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.v1.code2wav_pb2 import VocodeStart
from tutti_code2wav.family import VocoderFamily
from tutti_code2wav.layers.sliding_window_transformer import SlidingWindowTransformer
from tutti_code2wav.layers.weights import Weights
from tutti_code2wav.streaming.cache import StreamingCache, join, part
from tutti_code2wav.streaming.code_stream import CodeJob, CodeStream
from tutti_runtime.backends.base import Backend, Op

Layer = Callable[[Tensor, StreamingCache], Tensor]


@dataclass(frozen=True)
class _State:
    frames: int = 0
    kept: Tensor | None = None


_Job = CodeJob[_State]


class CausalVocoder(VocoderFamily[_Job]):
    """A family sets these attributes and `info`, and calls `assemble`."""

    # Frames in each chunk. They are powers of two, and the last repeats.
    sizes: Sequence[int]
    code_count: int
    frame_samples: int

    def assemble(
        self, backend: Backend, embed: Layer, transformer: SlidingWindowTransformer, layers: Iterable[Layer]
    ) -> None:
        """`embed` turns codes [batch, frames, codebooks] into the transformer's rows, some to each frame."""
        self._backend, self._embed, self._transformer = backend, embed, transformer
        self._layers = list(layers)
        self._voice = backend.capture(self._forward)

    def open(self, start: VocodeStart) -> CodeStream[_State]:
        return CodeStream(self.info, self.code_count, self.sizes, _State(), _shape)

    def decode(self, jobs: list[_Job]) -> list[Tensor]:
        (size, _), place = _shape(jobs[0]), self._backend.place
        codes = torch.stack([F.pad(job.window.rows, (0, 0, 0, size - job.window.stop)) for job in jobs])
        firsts = torch.tensor([job.before.frames for job in jobs])
        sound, after = self._voice(place(codes), place(firsts), join([job.before.kept for job in jobs]))
        for job, kept in zip(jobs, part(after), strict=True):
            job.after = _State(job.before.frames + size, kept)
        return [
            samples[: len(samples) - (size - job.window.stop) * self.frame_samples]
            for job, samples in zip(jobs, sound, strict=True)
        ]

    def warm_up_jobs(self, every_shape: bool) -> Iterator[_Job]:
        return self.open(VocodeStart()).rehearse(sum(self.sizes) + 1 if every_shape else 1)

    def _forward(self, codes: Tensor, firsts: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
        cache = StreamingCache(before)
        x = self._embed(codes, cache)
        x = self._transformer(x, firsts * (x.shape[1] // codes.shape[1]), cache)
        for layer in self._layers:
            x = layer(x, cache)
        return x[:, :, 0].clamp(-1, 1), cache.after()


def _shape(job: _Job) -> tuple[int, bool]:
    """A segment's last chunk is padded to a power of two, and its first may give fewer samples."""
    return 1 << (job.window.stop - 1).bit_length(), job.before.kept is None


def stateless(operation: Op) -> Layer:
    return lambda x, cache: operation(x)


def convolution(weights: Weights, inputs: int, outputs: int, taps: int, dilation: int = 1) -> Layer:
    convolve = weights.backend.conv1d(*(weights / "conv").pair(outputs, inputs, taps), dilation=dilation)
    return lambda x, cache: convolve(cache.extend(x, (taps - 1) * dilation).mT).mT


def stretch(
    weights: Weights, inputs: int, outputs: int, rate: int, taps: int, *, looks_ahead: bool = False
) -> Layer:
    """A transposed convolution, as a plain one of `taps` whose every row holds `rate` rows of the result.

    One that `looks_ahead` reads the rows after its own, not those before, so a reply's last give nothing.
    """
    phases = weights.take("conv.weight", inputs, outputs, taps * rate).unflatten(2, (taps, rate)).flip(2)
    bias = weights.take("conv.bias", outputs).repeat(rate)
    convolve = weights.backend.conv1d(phases.permute(3, 1, 0, 2).flatten(0, 1), bias)

    def layer(x: Tensor, cache: StreamingCache) -> Tensor:
        extended = cache.extend(x, taps - 1)
        return convolve((x if looks_ahead and cache.at_start else extended).mT).mT.reshape(
            len(x), -1, outputs
        )

    return layer


def residual_unit(first: Op, spread: Layer, second: Op, weights: Weights, inner: int, width: int) -> Layer:
    """`spread` between two activations, and then the convolution of one tap in `weights`."""
    weight, bias = (weights / "conv").pair(width, inner, 1)
    mix = weights.backend.linear(weight[:, :, 0], bias)
    return lambda x, cache: mix(second(spread(first(x), cache))).add_(x)
