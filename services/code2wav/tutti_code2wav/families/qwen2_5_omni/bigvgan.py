"""BigVGAN, which turns a log-mel spectrogram into samples, as the steps of a `ConvDecoder`."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import kaiser_sinc_filter1d

from tutti_code2wav.layers.conv_decoder import ConvDecoder, Step
from tutti_code2wav.layers.weights import Weights

_MEL = "mel"
_OUTER_KERNEL_SIZE = 7
_FILTER_TAPS = 12
# The network reads levels from -1 to 1, which stand for the 115 dB below +20 dB.
_TOP_DB, _RANGE_DB = 20, 115


def load_bigvgan(config: Any, weights: Weights, grain: int, sizes: Sequence[int]) -> ConvDecoder:
    """`grain` and `sizes` are as `ConvDecoder` takes them."""
    graph, width = _Graph(), config.upsample_initial_channel
    x = graph.add(_levels, _MEL)
    x = graph.convolve(x, weights / "conv_pre", config.mel_dim, width, _OUTER_KERNEL_SIZE)
    blocks = list(zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True))
    upsamplers = zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True)
    for stage, (rate, taps) in enumerate(upsamplers):
        x = graph.upsample(x, weights / "ups" / stage / 0, width, taps, rate)
        width //= 2
        branches = [
            graph.residual_block(x, weights / "resblocks" / number, width, *block)
            for number, block in enumerate(blocks, stage * len(blocks))
        ]
        x = graph.add(_mean, *branches)
    x = graph.activate(x, weights / "activation_post", width)
    x = graph.convolve(x, weights / "conv_post", width, 1, _OUTER_KERNEL_SIZE, bias=False)
    graph.add(lambda samples: samples.clamp(-1, 1), x)
    return ConvDecoder(_MEL, graph.steps, {}, weights.backend, sizes, grain)


class _Graph:
    """Each method adds steps, and returns the name of their result."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def add(self, run: Callable[..., Tensor], *inputs: str, **geometry: Any) -> str:
        self.steps.append(Step(run, inputs, str(len(self.steps)), **geometry))
        return self.steps[-1].output

    def convolve(
        self, x: str, weights: Weights, c_in: int, c_out: int, taps: int, dilation: int = 1, bias: bool = True
    ) -> str:
        reach = (taps - 1) * dilation // 2
        weight = weights.take("weight", c_out, c_in, taps)
        offset = weights.take("bias", c_out) if bias else None
        run = weights.backend.conv1d(weight, offset, padding=reach, dilation=dilation)
        return self.add(run, x, reach=reach)

    def upsample(self, x: str, weights: Weights, width: int, taps: int, rate: int) -> str:
        padding = (taps - rate) // 2
        weight, bias = weights.take("weight", width, width // 2, taps), weights.take("bias", width // 2)
        run = weights.backend.conv_transpose1d(weight, bias, stride=rate, padding=padding)
        return self.add(run, x, reach=-(-padding // rate), stride=rate)

    def residual_block(self, x: str, weights: Weights, width: int, taps: int, dilations: list[int]) -> str:
        for number, dilation in enumerate(dilations):
            y = self.activate(x, weights / "activations" / (2 * number), width)
            y = self.convolve(y, weights / "convs1" / number, width, width, taps, dilation)
            y = self.activate(y, weights / "activations" / (2 * number + 1), width)
            y = self.convolve(y, weights / "convs2" / number, width, width, taps)
            x = self.add(torch.add, x, y)
        return x

    def activate(self, x: str, weights: Weights, width: int) -> str:
        """Snake at twice the rate, between two low-pass filters, so that its overtones do not alias."""
        backend, snake, half = weights.backend, (weights / "act").snake(width), _FILTER_TAPS // 2
        low_pass = kaiser_sinc_filter1d(0.25, 0.3, _FILTER_TAPS).view(1, -1).repeat(width, 1)
        # Doubling puts a zero after each position, so each output uses only every other filter tap.
        even, odd = (backend.depthwise_conv1d(2 * low_pass[:, phase::2]) for phase in (0, 1))
        downsample = backend.depthwise_conv1d(low_pass, stride=2)

        def double(x: Tensor) -> Tensor:
            padded = backend.repeat_ends(x.mT, half // 2, half // 2)
            return snake(torch.stack((even(padded)[:, :-1], odd(padded)[:, 1:]), dim=2).flatten(1, 2)).mT

        def halve(x: Tensor) -> Tensor:
            return downsample(backend.repeat_ends(x.mT, half - 1, half)).mT

        x = self.add(double, x, reach=half // 2, stride=2, repeats_ends=True)
        return self.add(halve, x, reach=half, stride=Fraction(1, 2), repeats_ends=True)


def _levels(mel: Tensor) -> Tensor:
    decibels = mel * (20 / math.log(10))
    return (1 + (decibels - _TOP_DB) * (2 / _RANGE_DB)).clamp(-1, 1)


def _mean(*values: Tensor) -> Tensor:
    return sum(values[1:], values[0]) / len(values)
