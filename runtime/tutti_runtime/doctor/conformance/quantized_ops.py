"""Checks of the products with quantized weights, in each layout that a reader can give."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tutti_runtime.checkpoints.quantized.weights import (
    Fp8Weight,
    InputRounding,
    IntegerWeight,
    QuantizedWeight,
    in_nibbles,
)
from tutti_runtime.doctor.conformance.decoder_ops import compare_experts
from tutti_runtime.doctor.conformance.harness import TOLERANCES, Harness, checks


@dataclass(frozen=True)
class _Layout:
    # None for FP8.
    bits: int | None
    # None for one scale for each output.
    group: int | None
    scales: torch.dtype = torch.float16
    has_offsets: bool = False
    has_negative_scales: bool = False
    is_reordered: bool = False
    input_rounding: InputRounding | None = None


LAYOUTS = {
    "int4": _Layout(4, 32, has_negative_scales=True),
    "W4A16": _Layout(4, 128, torch.bfloat16),
    "AWQ": _Layout(4, 128, has_offsets=True),
    "GPTQ in activation order": _Layout(4, 32, is_reordered=True),
    "4 bits by channel": _Layout(4, None, has_offsets=True),
    "Q5_K": _Layout(5, 32, torch.float32, has_offsets=True),
    "Q6_K": _Layout(6, 16, torch.float32, has_negative_scales=True),
    "Q8_0": _Layout(8, 32),
    "W8A16": _Layout(8, None, torch.float32, has_offsets=True),
    "dynamic W8A8": _Layout(8, None, torch.float32, input_rounding=InputRounding()),
    "static W8A8": _Layout(8, None, torch.float32, input_rounding=InputRounding(1 / 24, 5.0)),
    "FP8 weights": _Layout(None, None, torch.bfloat16),
    "FP8 by channel": _Layout(None, None, torch.float32, input_rounding=InputRounding()),
    "block FP8": _Layout(None, 128, torch.float32, input_rounding=InputRounding()),
}


def random_weight(harness: Harness, name: str, outputs: int, inputs: int) -> tuple[QuantizedWeight, Tensor]:
    """A random weight, and its values in float64."""
    layout, generator = LAYOUTS[name], harness.generator
    group = min(layout.group or inputs, inputs)
    groups, shape = torch.arange(inputs) // group, (outputs, -(-inputs // group))
    if layout.bits is None:
        stored = (
            (torch.randn(outputs, inputs, generator=generator) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        )
        values, levels = stored.view(torch.uint8), stored.double()
        build: Any = Fp8Weight
    else:
        values = torch.randint(1 << layout.bits, (outputs, inputs), generator=generator, dtype=torch.uint8)
        levels = values.double() - (1 << layout.bits - 1)
        values = in_nibbles(values) if layout.bits == 4 else values
        build = functools.partial(IntegerWeight, bits=layout.bits)
    scales = (0.5 + torch.rand(shape, generator=generator)) / (levels.std() * inputs**0.5)
    if layout.has_negative_scales:
        scales *= torch.randint(2, shape, generator=generator) * 2 - 1
    scales = scales.to(layout.scales)
    offsets = (
        torch.randint(-3, 4, shape, generator=generator) * scales.float() if layout.has_offsets else None
    )
    plain = levels * scales.double()[:, groups] + (0 if offsets is None else offsets.double()[:, groups])
    order = torch.randperm(inputs, generator=generator) if layout.is_reordered else None
    fields = {"scales": scales, "offsets": offsets, "order": order, "input_rounding": layout.input_rounding}
    weight = build(values=values, inputs=inputs, group=group, **fields)
    return weight, plain if order is None else plain[:, order.argsort()]


def _precision(harness: Harness, name: str) -> str:
    layout, own = LAYOUTS[name], harness.backend.quantized_precision
    allowed = own if layout.input_rounding is None else "fp8" if layout.bits is None else "int8"
    return max(own, allowed, key=TOLERANCES.__getitem__)


def _embedding(harness: Harness, name: str, rows: int, width: int) -> None:
    table, plain = random_weight(harness, name, rows, width)
    ids = torch.tensor([[0, rows - 1, 3], [3, 1, rows // 2]])
    harness.compare(harness.backend.quantized_embedding(table)(harness.place(ids)), plain[ids])


def _linear(harness: Harness, name: str, inputs: int, outputs: int) -> None:
    (weight, plain), bias = random_weight(harness, name, outputs, inputs), harness.random(outputs)
    precision, build = _precision(harness, name), harness.backend.quantized_linear
    biased, unbiased = build(weight, bias.float()), build(weight)
    for layer, added, rows in ((unbiased, 0, (1,)), (biased, bias, (5,)), (biased, bias, (2, 35))):
        x = harness.random(*rows, inputs)
        harness.compare(layer(harness.place(x)), x @ plain.T + added, precision)


def _joined_linear(harness: Harness, first: str, second: str) -> None:
    backend, x = harness.backend, harness.random(3, 256)
    pairs = random_weight(harness, first, 64, 256), random_weight(harness, second, 32, 256)
    weights, plains = [weight for weight, _ in pairs], [plain for _, plain in pairs]
    last = harness.random(32, 256, scale=1 / 16)
    layer = backend.joined_linear([*map(backend.quantized_linear, weights), backend.linear(last.float())])
    precision = max(_precision(harness, first), backend.precision, key=TOLERANCES.__getitem__)
    harness.compare(layer(harness.place(x)), x @ torch.cat((*plains, last)).T, precision)


def _expert_weights(
    harness: Harness, name: str, count: int, outputs: int, inputs: int
) -> tuple[Sequence[QuantizedWeight], Tensor]:
    weights, plains = zip(*(random_weight(harness, name, outputs, inputs) for _ in range(count)), strict=True)
    return weights, torch.stack(plains)


def _grouped_linear(harness: Harness, name: str, inputs: int, outputs: int) -> None:
    weights, plains = _expert_weights(harness, name, 4, outputs, inputs)
    layer = harness.backend.quantized_grouped_linear(weights)
    for counts in ([0, 1, 40, 0], [2, 0, 0, 17]):
        x, ends = harness.random(sum(counts), inputs), torch.tensor(counts).cumsum(0, dtype=torch.int32)
        expected = torch.cat([rows @ plain.T for rows, plain in zip(x.split(counts), plains, strict=True)])
        harness.compare(layer(harness.place(x), harness.place(ends)), expected, _precision(harness, name))


def _experts(harness: Harness, name: str, hidden: int, inner: int, rows: int) -> None:
    gate_up, plain_gate_up = _expert_weights(harness, name, 4, 2 * inner, hidden)
    down, plain_down = _expert_weights(harness, name, 4, hidden, inner)
    build = functools.partial(harness.backend.quantized_experts, gate_up, down)
    compare_experts(harness, build, plain_gate_up, plain_down, 2, rows, _precision(harness, name))


CHECKS = [
    *checks(
        "quantized_embedding", _embedding, "{}, {}x{}", ("int4", 50, 64), ("Q6_K", 9, 32), ("AWQ", 7, 200)
    ),
    *checks(
        "quantized_linear",
        _linear,
        "{}, {} to {}",
        *((name, 256, 64) for name in LAYOUTS),
        # The last group is short, and the outputs fill no whole tile.
        *(("int4", 40, 9), ("AWQ", 320, 40), ("GPTQ in activation order", 72, 24), ("block FP8", 192, 130)),
    ),
    *checks("joined_linear", _joined_linear, "{} and {}", ("int4", "Q6_K"), ("dynamic W8A8", "W8A16")),
    *checks(
        "quantized_grouped_linear",
        _grouped_linear,
        "{}, {} to {}",
        *(("W4A16", 256, 32), ("GPTQ in activation order", 64, 32), ("block FP8", 256, 32)),
    ),
    *checks(
        "quantized_experts",
        _experts,
        "{}, {} by {}, {} rows",
        *(("int4", 64, 32, 1), ("AWQ", 256, 128, 17), ("dynamic W8A8", 64, 32, 5)),
    ),
]
