"""Checks of the operations that vocoders and encoders run: convolutions, norms and activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.doctor.conformance.harness import Harness, checks


def convolved(x: Tensor, weight: Tensor, dilation: int = 1) -> Tensor:
    """x is [batch, inputs, time], and `weight` [outputs, inputs, taps]."""
    length = x.shape[2] - (weight.shape[2] - 1) * dilation
    taps = enumerate(weight.unbind(2))
    return torch.stack([tap @ x[:, :, n * dilation :][:, :, :length] for n, tap in taps]).sum(0)


def _both_orders(harness: Harness, x: Tensor) -> tuple[Tensor, Tensor]:
    """Vocoders pass values with either of the last two axes dense in memory."""
    return harness.place(x), harness.place(x.mT.contiguous()).mT


def _conv1d(harness: Harness, taps: int, dilation: int, padding: int, length: int) -> None:
    weight, bias, x = harness.random(19, 5, taps), harness.random(19), harness.random(3, 5, length)
    expected = convolved(F.pad(x, (padding, padding)), weight, dilation)
    for offset, placed in zip((bias.float(), None), _both_orders(harness, x), strict=True):
        layer = harness.backend.conv1d(weight.float(), offset, padding=padding, dilation=dilation)
        harness.compare(layer(placed), expected if offset is None else expected + bias[:, None])


def _conv2d(harness: Harness, down: int, across: int, height: int, width: int) -> None:
    weight, bias = harness.random(19, 5, down, across), harness.random(19)
    x = harness.random(2, 5, height, width)
    padded = F.pad(x, (across // 2, across // 2, down // 2, down // 2))
    patches = padded.unfold(2, down, 1).unfold(3, across, 1)
    expected = torch.einsum("bihwyx,oiyx->bohw", patches, weight)
    orders = x, x.contiguous(memory_format=torch.channels_last)
    for offset, placed in zip((bias.float(), None), map(harness.place, orders), strict=True):
        layer = harness.backend.conv2d(weight.float(), offset)
        harness.compare(layer(placed), expected if offset is None else expected + bias[:, None, None])


def _leaky_residual(harness: Harness, slope: float, addends: int, length: int) -> None:
    weight, x = harness.random(19, 5, 3), harness.random(2, 5, length)
    others = [harness.random(2, 19, length if number else 1) for number in range(addends)]
    expected = sum(others, convolved(F.pad(torch.maximum(x, x * slope), (2, 2)), weight, 2))
    convolve = harness.backend.conv1d(weight.float(), None, padding=2, dilation=2)
    layer = harness.backend.leaky_residual(convolve, slope)
    for placed in _both_orders(harness, x):
        harness.compare(layer(placed, *map(harness.place, others)), expected)


def _conv_transpose1d(harness: Harness, taps: int, stride: int, padding: int, length: int) -> None:
    weight, bias, x = harness.random(5, 6, taps), harness.random(6), harness.random(2, 5, length)
    spread = (length - 1) * stride + 1
    whole = x.new_zeros(2, 6, spread + taps - 1) + bias[:, None]
    for number, tap in enumerate(weight.unbind(2)):
        whole[:, :, number : number + spread : stride] += tap.T @ x
    layer = harness.backend.conv_transpose1d(weight.float(), bias.float(), stride=stride, padding=padding)
    for placed in _both_orders(harness, x):
        harness.compare(layer(placed), whole[:, :, padding : whole.shape[2] - padding])


def _depthwise_conv1d(harness: Harness, taps: int, stride: int, length: int) -> None:
    weight, bias, x = harness.random(19, taps), harness.random(19), harness.random(2, length, 19)
    expected = (x.unfold(1, taps, stride) * weight).sum(3)
    for offset, placed in zip((bias.float(), None), _both_orders(harness, x), strict=True):
        layer = harness.backend.depthwise_conv1d(weight.float(), offset, stride=stride)
        harness.compare(layer(placed), expected if offset is None else expected + bias)


def _snake(harness: Harness, length: int, width: int) -> None:
    x = harness.random(2, length, width)
    rate, gain = (harness.rounded(harness.random(width, scale=0.3).exp()) for _ in range(2))
    layer = harness.backend.snake(rate.float(), gain.float())
    for placed in _both_orders(harness, x):
        harness.compare(layer(placed), x + gain * (1 - (2 * rate * x).cos()) / 2)
        harness.compare(placed, x)  # A residual connection reads it again.


def _elu(harness: Harness, length: int, width: int) -> None:
    x = harness.random(2, length, width, scale=3)
    for placed in _both_orders(harness, x):
        harness.compare(harness.backend.elu(placed), torch.where(x > 0, x, x.exp() - 1))


def _layer_norm(harness: Harness, length: int, width: int) -> None:
    weight, bias = harness.random(2, width)
    x = harness.rounded(harness.random(2, length, width, scale=0.1) + 1)
    centred = x - x.mean(2, keepdim=True)
    expected = centred / (centred.square().mean(2, keepdim=True) + 0.01).sqrt() * weight + bias
    layer = harness.backend.layer_norm(weight.float(), bias.float(), 0.01)
    for placed in _both_orders(harness, x):
        harness.compare(layer(placed), expected)


def _repeat_ends(harness: Harness, length: int, before: int, after: int) -> None:
    x = harness.random(2, length, 5)
    expected = x[:, torch.arange(-before, length + after).clamp(0, length - 1)]
    for placed in _both_orders(harness, x):
        harness.compare(harness.backend.repeat_ends(placed, before, after), expected)


CHECKS = [
    *checks(
        "conv1d",
        _conv1d,
        "{} taps, dilation {}, padding {}, {} rows",
        *((1, 1, 0, 1), (3, 1, 1, 2), (4, 2, 0, 15), (2, 1, 0, 17), (7, 12, 36, 301), (3, 5, 5, 2050)),
    ),
    *checks(
        "conv_transpose1d",
        _conv_transpose1d,
        "{} taps, stride {}, padding {}, {} rows",
        *((16, 8, 4, 1), (7, 3, 0, 15), (2, 2, 0, 16), (11, 5, 3, 17), (10, 5, 5, 2), (8, 4, 2, 2050)),
    ),
    *checks(
        "depthwise_conv1d",
        _depthwise_conv1d,
        "{} taps, stride {}, {} rows",
        *((7, 1, 7), (6, 1, 16), (12, 2, 17), (12, 2, 2050)),
    ),
    *checks("conv2d", _conv2d, "{} by {} taps, {} by {} pixels", (1, 1, 1, 1), (3, 3, 2, 17), (3, 1, 33, 6)),
    *checks(
        "leaky_residual",
        _leaky_residual,
        "slope {}, {} added, {} rows",
        (0.1, 0, 1),
        (1, 1, 17),
        (0.5, 3, 301),
    ),
    *checks("snake", _snake, "{} rows of {}", (1, 1), (17, 24), (2050, 3)),
    *checks("elu", _elu, "{} rows of {}", (1, 1), (17, 23)),
    *checks("layer_norm", _layer_norm, "{} rows of {}", (1, 2), (17, 23), (40, 768)),
    *checks("repeat_ends", _repeat_ends, "{} rows, {} before, {} after", (1, 3, 3), (17, 5, 6)),
]
