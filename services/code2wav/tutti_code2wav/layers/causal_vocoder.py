"""A vocoder that is a causal transformer, then causal convolutions.

Each layer caches the end of its input for the next chunk, so streaming is exact and repeats no work.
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
from tutti_code2wav.streaming.cache import StreamingCache, split_pasts, stack_pasts
from tutti_code2wav.streaming.code_stream import CodeJob, CodeStream
from tutti_runtime.backends.base import Backend, Op

Layer = Callable[[Tensor, StreamingCache], Tensor]


@dataclass(frozen=True)
class _State:
    frames: int = 0
    past: Tensor | None = None


_Job = CodeJob[_State]


class CausalVocoder(VocoderFamily[_Job]):
    """A family sets these attributes and `info`, and calls `assemble`."""

    # Codec frames in each chunk. They are powers of two, and the last repeats.
    sizes: Sequence[int]
    code_count: int
    frame_samples: int

    def assemble(
        self, backend: Backend, embed: Layer, transformer: SlidingWindowTransformer, layers: Iterable[Layer]
    ) -> None:
        """`embed` turns codes [batch, frames, codebooks] into one or more transformer inputs a frame."""
        self._backend, self._embed, self._transformer = backend, embed, transformer
        self._layers = list(layers)
        self._run = backend.capture(self._forward)

    def open(self, start: VocodeStart) -> CodeStream[_State]:
        return CodeStream(self.info, self.code_count, self.sizes, _State(), _shape)

    def decode(self, jobs: list[_Job]) -> list[Tensor]:
        (size, _), place = _shape(jobs[0]), self._backend.place
        codes = torch.stack([F.pad(job.window.rows, (0, 0, 0, size - job.window.stop)) for job in jobs])
        starts = torch.tensor([job.before.frames for job in jobs])
        audio, after = self._run(place(codes), place(starts), stack_pasts([job.before.past for job in jobs]))
        for job, past in zip(jobs, split_pasts(after), strict=True):
            job.after = _State(job.before.frames + size, past)
        return [
            samples[: len(samples) - (size - job.window.stop) * self.frame_samples]
            for job, samples in zip(jobs, audio, strict=True)
        ]

    def warm_up_jobs(self, every_shape: bool) -> Iterator[_Job]:
        return self.open(VocodeStart()).warm_up_jobs(sum(self.sizes) + 1 if every_shape else 1)

    def _forward(self, codes: Tensor, starts: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
        cache = StreamingCache(before)
        x = self._embed(codes, cache)
        x = self._transformer(x, starts * (x.shape[1] // codes.shape[1]), cache)
        for layer in self._layers:
            x = layer(x, cache)
        return x[:, :, 0].clamp(-1, 1), cache.after()


def _shape(job: _Job) -> tuple[int, bool]:
    """The chunk's size, padded to a power of two, and whether it is first: that may give fewer samples."""
    return 1 << (job.window.stop - 1).bit_length(), job.before.past is None


def stateless(operation: Op) -> Layer:
    return lambda x, cache: operation(x)


def convolution(weights: Weights, inputs: int, outputs: int, taps: int, dilation: int = 1) -> Layer:
    convolve = weights.backend.conv1d(*(weights / "conv").pair(outputs, inputs, taps), dilation=dilation)
    return lambda x, cache: convolve(cache.extend(x, (taps - 1) * dilation).mT).mT


def transposed_conv(
    weights: Weights, inputs: int, outputs: int, rate: int, taps: int, *, looks_ahead: bool = False
) -> Layer:
    """A transposed convolution, computed as a plain one of `taps` that gives `rate` outputs a position.

    With `looks_ahead` it reads later positions, not earlier ones, so a reply's last ones give no output.
    """
    phases = weights.take("conv.weight", inputs, outputs, taps * rate).unflatten(2, (taps, rate)).flip(2)
    bias = weights.take("conv.bias", outputs).repeat(rate)
    convolve = weights.backend.conv1d(phases.permute(3, 1, 0, 2).flatten(0, 1), bias)

    def layer(x: Tensor, cache: StreamingCache) -> Tensor:
        extended = cache.extend(x, taps - 1)
        source = x if looks_ahead and cache.at_start else extended
        return convolve(source.mT).mT.reshape(len(x), -1, outputs)

    return layer


def residual_unit(first: Op, conv: Layer, second: Op, weights: Weights, inner: int, width: int) -> Layer:
    """`conv` between two activations, and then the pointwise convolution in `weights`."""
    weight, bias = (weights / "conv").pair(width, inner, 1)
    pointwise = weights.backend.encoder_linear(weight[:, :, 0], bias)
    return lambda x, cache: pointwise(second(conv(first(x), cache)), x)
