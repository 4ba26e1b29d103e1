"""Kokoro's decoder on a back end's operations. Values are [1, time, channels].

Its adaptive instance norms (AdaIN) take their statistics over a whole phrase, so it cannot run in windows.
"""

import math
from dataclasses import dataclass

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends import Backend
from tutti_runtime.backends.device import Op
from tutti_runtime.checkpoints.onnx_graph import UnsupportedGraphError

_EPSILON = 1e-5
# The generator's two upsamplings, from 2 positions a frame to 120.
_RATES = (10, 6)
SPECTRA_PER_FRAME = 2 * math.prod(_RATES)


class Weights:
    """The decoder's weights. Most have no name of their own, and are found by the node that reads them."""

    def __init__(self, graph: onnx.GraphProto, backend: Backend) -> None:
        self.backend = backend
        self._tensors = {item.name: item for item in graph.initializer}
        self._nodes = {node.name: node for node in graph.node}

    def named(self, name: str) -> Tensor:
        return self._tensor(f"decoder.decoder.{name.replace('/', '.')}")

    def of(self, path: str) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias of a node."""
        _, weight, *bias = self._node(path).input
        return self._tensor(weight), self._tensor(bias[0]) if bias else None

    def conv(self, path: str, dilation: int = 1) -> Op:
        weight, bias = self.of(f"{path}/Conv")
        padding = (weight.shape[2] - 1) * dilation // 2
        return _channels_last(self.backend.conv1d(weight, bias, padding=padding, dilation=dilation))

    def strided_conv(self, path: str, stride: int) -> Op:
        """One whose kernel spans two strides, as a plain convolution over groups of `stride` positions."""
        weight, bias = self.of(f"{path}/Conv")
        grouped = weight.unflatten(2, (2, stride)).permute(0, 3, 1, 2).flatten(1, 2)
        convolve, left = _channels_last(self.backend.conv1d(grouped, bias)), stride // 2

        def run(x: Tensor) -> Tensor:
            padded = F.pad(x, (0, 0, left, -(x.shape[1] + left) % stride))
            return convolve(padded.reshape(1, -1, stride * x.shape[2]))

        return run

    def upsampling(self, path: str, rate: int) -> Op:
        weight, bias = self.of(f"{path}/ConvTranspose")
        padding = (weight.shape[2] - rate) // 2
        return _channels_last(self.backend.conv_transpose1d(weight, bias, stride=rate, padding=padding))

    def doubling(self, path: str) -> Op:
        """A depthwise transposed convolution, as a filter over the input with zeros between its positions."""
        weight, bias = self.of(f"{path}/ConvTranspose")
        convolve = self.backend.depthwise_conv1d(weight[:, 0].flip(1), bias)
        return lambda x: convolve(F.pad(torch.stack((x, torch.zeros_like(x)), 2).flatten(1, 2), (0, 0, 1, 1)))

    def _node(self, path: str) -> onnx.NodeProto:
        if (name := f"/decoder/decoder/{path}") not in self._nodes:
            raise UnsupportedGraphError(f"its graph has no node {name}")
        return self._nodes[name]

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors or self._tensors[name].data_type != onnx.TensorProto.FLOAT:
            raise UnsupportedGraphError(f"its graph has no float32 weight {name}")
        return torch.from_numpy(onnx.numpy_helper.to_array(self._tensors[name]).copy())


def _channels_last(convolve: Op) -> Op:
    return lambda x: convolve(x.mT).mT


@dataclass(frozen=True)
class Phrase:
    """What every layer needs to know."""

    style: Tensor
    frames: int
    # How many of the frames are padding, on a device that takes only a few shapes.
    padding: Tensor | None

    def count(self, x: Tensor) -> Tensor | int:
        """How many positions of `x` are real."""
        length = x.shape[1]
        return length if self.padding is None else length - self.padding * (length // self.frames)

    def masked(self, x: Tensor) -> Tensor:
        """Zeros in the padding, which is what a convolution sees past the end of an unpadded phrase."""
        if self.padding is None:
            return x
        is_real = torch.arange(x.shape[1], device=x.device)[:, None] < self.count(x)
        return torch.where(is_real, x, x.new_zeros(()))


class _AdaIn:
    def __init__(self, weights: Weights, path: str) -> None:
        self._weight, self._bias = (
            weights.backend.place(weights.named(f"{path}.fc.{x}")) for x in ("weight", "bias")
        )

    def __call__(self, x: Tensor, phrase: Phrase) -> Tensor:
        gain, shift = F.linear(phrase.style, self._weight, self._bias).chunk(2, dim=-1)
        # The sums are too large for 16 bits.
        wide, count = phrase.masked(x).float(), phrase.count(x)
        centred = phrase.masked(wide - wide.sum(1, keepdim=True) / count)
        variance = centred.square().sum(1, keepdim=True) / count
        return centred.mul_((1 + gain) * torch.rsqrt(variance + _EPSILON)).add_(shift).to(x.dtype)


class _Block:
    """A residual block at the frame rate. The last one doubles the rate."""

    def __init__(self, weights: Weights, path: str, doubles: bool = False) -> None:
        self._norms = [_AdaIn(weights, f"{path}/norm{number}") for number in (1, 2)]
        self._convs = [weights.conv(f"{path}/conv{number}") for number in (1, 2)]
        self._shortcut = weights.conv(f"{path}/conv1x1")
        self._double = weights.doubling(f"{path}/pool") if doubles else None

    def __call__(self, x: Tensor, phrase: Phrase) -> Tensor:
        shortcut = self._shortcut(x)
        x = phrase.masked(F.leaky_relu(self._norms[0](x, phrase), 0.2))
        if self._double:
            x = phrase.masked(self._double(x))
            shortcut = torch.stack((shortcut, shortcut), 2).flatten(1, 2)
        x = phrase.masked(F.leaky_relu(self._norms[1](self._convs[0](x), phrase), 0.2))
        return (self._convs[1](x) + shortcut) / math.sqrt(2)


class _SnakeBlock:
    """Three residual pairs of dilated convolutions."""

    def __init__(self, weights: Weights, path: str) -> None:
        def layer(half: int, number: int, dilation: int) -> tuple[_AdaIn, Op, Op]:
            rate = weights.named(f"{path}.alpha{half}.{number}").flatten()
            norm, snake = (
                _AdaIn(weights, f"{path}/adain{half}.{number}"),
                weights.backend.snake(rate, 1 / rate),
            )
            return norm, snake, weights.conv(f"{path}/convs{half}.{number}", dilation)

        self._pairs = [(layer(1, n, dilation), layer(2, n, 1)) for n, dilation in enumerate((1, 3, 5))]

    def __call__(self, x: Tensor, phrase: Phrase) -> Tensor:
        for pair in self._pairs:
            residual = x
            for norm, snake, convolve in pair:
                x = convolve(phrase.masked(snake(norm(x, phrase))))
            x += residual
        return x


class _Upsampling:
    """One of the generator's two stages, which each add the excitation."""

    def __init__(self, weights: Weights, number: int) -> None:
        self._is_last = number == len(_RATES) - 1
        self._upsample = weights.upsampling(f"generator/ups.{number}", _RATES[number])
        path = f"generator/noise_convs.{number}"
        self._excite = weights.conv(path) if self._is_last else weights.strided_conv(path, _RATES[-1])
        self._excitation_block = _SnakeBlock(weights, f"generator/noise_res.{number}")
        self._blocks = [_SnakeBlock(weights, f"generator/resblocks.{3 * number + n}") for n in range(3)]

    def __call__(self, x: Tensor, excitation: Tensor, phrase: Phrase) -> Tensor:
        x = self._upsample(phrase.masked(F.leaky_relu(x, 0.1)))
        if self._is_last:
            # A centred STFT has one spectrum more, so the start is padded by reflection.
            x = torch.cat((x[:, 1:2], x), 1)
        x = x + self._excitation_block(self._excite(excitation), phrase)
        first, second, third = (block(x, phrase) for block in self._blocks)
        return (first + second + third) / 3


class Decoder:
    def __init__(self, weights: Weights) -> None:
        self._pitch, self._energy = (weights.of(f"{name}_conv/Conv") for name in ("F0", "N"))
        self._narrow = weights.conv("asr_res/asr_res.0")
        self._encode = _Block(weights, "encode")
        self._blocks = [_Block(weights, f"decode.{number}", doubles=number == 3) for number in range(4)]
        self._stages = [_Upsampling(weights, number) for number in range(len(_RATES))]
        self._last = weights.conv("generator/conv_post")

    def prosody(self, pitch: Tensor, energy: Tensor) -> Tensor:
        """[frames, 2], on the host. Pitch is in Hz, which 16 bits would round too much."""
        curves = [(pitch, self._pitch), (energy, self._energy)]
        return torch.cat([F.conv1d(x.reshape(1, -1), *conv, stride=2, padding=1) for x, conv in curves]).T

    def __call__(self, phonemes: Tensor, prosody: Tensor, excitation: Tensor, phrase: Phrase) -> Tensor:
        """The spectra of the speech: 11 log magnitudes, then 11 values whose sines are the phases."""
        x = self._encode(torch.cat((phonemes, prosody), 2), phrase)
        conditions = torch.cat((self._narrow(phonemes), prosody), 2)
        for block in self._blocks:
            x = block(torch.cat((x, conditions), 2), phrase)
        for stage in self._stages:
            x = stage(x, excitation, phrase)
        return self._last(phrase.masked(F.leaky_relu(x, 0.01)))
