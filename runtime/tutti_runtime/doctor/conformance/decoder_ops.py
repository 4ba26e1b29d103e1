"""Checks of the decoder's operations other than attention."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tutti_runtime.doctor.conformance.harness import Harness, checks

_ROWS = (1, 15, 16, 17)
# Large enough that a kernel that ignores it fails.
_EPS = 0.1


def _embedding(harness: Harness, rows: int, width: int) -> None:
    table, ids = harness.random(rows, width), torch.randint(rows, (2, 17), generator=harness.generator)
    ids[0, :2] = torch.tensor([0, rows - 1])
    harness.compare(harness.backend.embedding(table.float())(harness.place(ids)), table[ids])


def _linear(harness: Harness, rows: int, inputs: int, outputs: int) -> None:
    x, bias = harness.random(2, rows, inputs), harness.random(outputs)
    for stored in (torch.float32, torch.bfloat16, torch.float16):
        weight = harness.random(outputs, inputs, scale=inputs**-0.5).to(stored)
        product = x @ harness.rounded(weight).T
        harness.compare(harness.backend.linear(weight, bias.float())(harness.place(x)), product + bias)
        harness.compare(harness.backend.linear(weight)(harness.place(x)[:, 0]), product[:, 0])


def _encoder_linear(harness: Harness, rows: int, inputs: int, outputs: int) -> None:
    x, bias, added = harness.random(rows, inputs), harness.random(outputs), harness.random(rows, outputs)
    weight = harness.random(outputs, inputs, scale=inputs**-0.5).bfloat16()
    y = x @ harness.rounded(weight).T + bias
    gelu = y * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2
    for has_gelu, expected in ((False, y), (True, gelu)):
        layer = harness.backend.encoder_linear(weight, bias.float(), gelu=has_gelu)
        harness.compare(layer(harness.place(x)), expected)
        harness.compare(layer(harness.place(x), harness.place(added)), expected + added)


def _gelu(harness: Harness) -> None:
    """Only float32's tolerance is tight enough to tell the tanh form from it."""
    x = harness.random(3, 40, scale=2)
    harness.compare(harness.backend.gelu(harness.place(x)), x * (1 + torch.erf(x / 2**0.5)) / 2)


def _large_weights(harness: Harness) -> None:
    """A back end that packs its weights into float16 must not do so with these."""
    exponent = 15 if harness.backend.dtype == torch.float16 else 20
    weight = torch.eye(16, dtype=torch.float64) * 2.0**exponent
    harness.compare(harness.backend.linear(weight.bfloat16())(harness.place(torch.eye(16))), weight)


def _grouped_linear(harness: Harness, inputs: int, outputs: int) -> None:
    weights = harness.random(6, outputs, inputs, scale=inputs**-0.5).bfloat16()
    layer = harness.backend.grouped_linear(weights)
    for counts in ([0, 1, 0, 200, 7, 0], [15, 16, 17, 1, 0, 1], [0, 0, 0, 0, 0, 1]):
        x, ends = harness.random(sum(counts), inputs), torch.tensor(counts).cumsum(0, dtype=torch.int32)
        pairs = zip(x.split(counts), harness.rounded(weights), strict=True)
        harness.compare(layer(harness.place(x), harness.place(ends)), torch.cat([a @ b.T for a, b in pairs]))


def _experts(harness: Harness, count: int, per_token: int, hidden: int, inner: int, rows: int) -> None:
    gate_up = harness.random(count, 2 * inner, hidden, scale=hidden**-0.5)
    down = harness.random(count, hidden, inner, scale=inner**-0.5)
    build = functools.partial(harness.backend.experts, gate_up.float(), down.float())
    compare_experts(harness, build, gate_up, down, per_token, rows)


def compare_experts(
    harness: Harness,
    build: Callable[[int, bool], Callable[[Tensor, Tensor], Tensor]],
    gate_up: Tensor,
    down: Tensor,
    per_token: int,
    rows: int,
    precision: str | None = None,
) -> None:
    """`build` makes the layer that has these weights, from `per_token` and `normalized`."""
    count, hidden, _ = down.shape
    x = harness.random(rows, hidden)
    # No two of a row's logits are close, since devices break ties differently.
    logits = torch.rand(rows, count, generator=harness.generator).argsort().double() / 4
    shares = logits.softmax(1) * (logits >= (count - per_token) / 4)
    gate, up = (x @ gate_up.mT).chunk(2, dim=2)
    mixed = ((gate * gate.sigmoid() * up) @ down.mT * shares.T[:, :, None]).sum(0)
    for normalized in (False, True):
        layer = build(per_token, normalized)
        expected = mixed / shares.sum(1, keepdim=True) if normalized else mixed
        harness.compare(layer(harness.place(x), harness.place(logits)), expected, precision)


def _normed(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + _EPS).sqrt() * weight


def _rms_norm(harness: Harness, width: int) -> None:
    weight = harness.random(width)
    # The squares of the larger values overflow float16.
    for rows, scale in zip(_ROWS, (1, 300, 1, 0.1), strict=True):
        x = harness.random(rows, 3, width, scale=scale)
        for part in (0, slice(0, 2)):  # Whole rows, and some of each row's heads.
            found = harness.backend.rms_norm(harness.place(x)[:, part], harness.place(weight), _EPS)
            harness.compare(found, _normed(x[:, part], weight))


def _add_rms_norm(harness: Harness, width: int) -> None:
    weight = harness.random(width)
    for rows, scale in zip(_ROWS, (1, 300, 1, 0.1), strict=True):
        x, residual = harness.random(rows, width), harness.random(rows, width, scale=scale)
        inputs = harness.place(x), harness.place(residual), harness.place(weight)
        normed, total = harness.backend.add_rms_norm(*inputs, _EPS)
        harness.compare(total, x + residual)
        harness.compare(normed, _normed(x + residual, weight))


def _swiglu(harness: Harness, width: int) -> None:
    extremes = harness.rounded(torch.linspace(-200, 200, width)[None])
    for gate in (*(harness.random(rows, width, scale=3) for rows in _ROWS), extremes):
        up = harness.random(*gate.shape)
        found = harness.backend.swiglu(harness.place(torch.cat((gate, up), 1)))
        harness.compare(found, gate / (1 + (-gate).exp()) * up)


def _rotate(harness: Harness, heads: int, kv_heads: int, size: int) -> None:
    for rows in _ROWS:
        qkv, angles = harness.random(rows, heads + 2 * kv_heads, size), harness.random(rows, 1, size // 2)
        cos, sin = harness.rounded(angles.cos()), harness.rounded(angles.sin())
        turned = torch.complex(*qkv.chunk(2, -1)) * torch.complex(cos, sin)
        expected = torch.cat((turned.real, turned.imag), -1)
        q, k, v = harness.place(qkv).split([heads, kv_heads, kv_heads], 1)
        tables = harness.place(cos.repeat(1, 1, 2)), harness.place(sin.repeat(1, 1, 2))
        q, k = harness.backend.rotate(q, k, *tables)
        harness.compare(q, expected[:, :heads])
        harness.compare(k, expected[:, heads:-kv_heads])
        harness.compare(v, qkv[:, -kv_heads:])  # It shares their memory, and must be left alone.


CHECKS = [
    *checks("embedding", _embedding, "{}x{}", (2, 1), (211, 40)),
    *checks(
        "linear",
        _linear,
        "{} rows, {} to {}",
        *((1, 1, 1), (1, 64, 97), (15, 33, 16), (16, 32, 1), (17, 128, 48), (200, 700, 130), (2050, 16, 32)),
    ),
    *checks("linear", _large_weights, "large weights", ()),
    *checks("encoder_linear", _encoder_linear, "{} rows, {} to {}", (1, 8, 9), (49, 33, 16), (300, 588, 130)),
    *checks("grouped_linear", _grouped_linear, "{} to {}", (5, 3), (64, 32), (300, 260)),
    *checks(
        "experts",
        _experts,
        "{} experts, {} chosen, {} by {}, {} rows",
        *(
            (4, 1, 32, 64, 1),
            (4, 2, 24, 20, 15),
            (8, 2, 64, 16, 16),
            (32, 6, 32, 32, 17),
            (4, 2, 16, 16, 2050),
        ),
    ),
    *checks("rms_norm", _rms_norm, "width {}", (2,), (24,), (101,), (128,)),
    *checks("add_rms_norm", _add_rms_norm, "width {}", (2,), (24,), (101,), (896,)),
    *checks("gelu", _gelu, "the exact form", ()),
    *checks("swiglu", _swiglu, "width {}", (2,), (24,), (101,), (128,)),
    *checks("rotate", _rotate, "{}/{}x{}", (5, 1, 4), (5, 1, 10), (1, 1, 64), (8, 4, 96), (7, 1, 128)),
]
