"""Checks of the operations that treat each row alone."""

import torch
from torch import Tensor

from tutti_runtime.doctor.conformance.harness import Probe, checks

_ROWS = (1, 15, 16, 17)
# Large enough that leaving it out shows.
_EPS = 0.1


def _embedding(probe: Probe, rows: int, width: int) -> None:
    table, ids = probe.random(rows, width), torch.randint(rows, (2, 17), generator=probe.generator)
    ids[0, :2] = torch.tensor([0, rows - 1])
    probe.compare(probe.backend.embedding(table.float())(probe.place(ids)), table[ids])


def _linear(probe: Probe, rows: int, inputs: int, outputs: int) -> None:
    x, bias = probe.random(2, rows, inputs), probe.random(outputs)
    for stored in (torch.float32, torch.bfloat16, torch.float16):
        weight = probe.random(outputs, inputs, scale=inputs**-0.5).to(stored)
        product = x @ probe.rounded(weight).T
        probe.compare(probe.backend.linear(weight, bias.float())(probe.place(x)), product + bias)
        probe.compare(probe.backend.linear(weight)(probe.place(x)[:, 0]), product[:, 0])


def _large_weights(probe: Probe) -> None:
    """A back end that packs its weights into float16 must not do so with these."""
    weight = torch.eye(16, dtype=torch.float64) * 2.0 ** (15 if probe.backend.dtype == torch.float16 else 20)
    probe.compare(probe.backend.linear(weight.bfloat16())(probe.place(torch.eye(16))), weight)


def _grouped_linear(probe: Probe, inputs: int, outputs: int) -> None:
    weights = probe.random(6, outputs, inputs, scale=inputs**-0.5).bfloat16()
    layer = probe.backend.grouped_linear(weights)
    for counts in ([0, 1, 0, 200, 7, 0], [15, 16, 17, 1, 0, 1], [0, 0, 0, 0, 0, 1]):
        x, ends = probe.random(sum(counts), inputs), torch.tensor(counts).cumsum(0, dtype=torch.int32)
        pairs = zip(x.split(counts), probe.rounded(weights), strict=True)
        probe.compare(layer(probe.place(x), probe.place(ends)), torch.cat([a @ b.T for a, b in pairs]))


def _experts(probe: Probe, count: int, per_token: int, hidden: int, inner: int, rows: int) -> None:
    gate_up = probe.random(count, 2 * inner, hidden, scale=hidden**-0.5)
    down = probe.random(count, hidden, inner, scale=inner**-0.5)
    x = probe.random(rows, hidden)
    # No two of a row's logits are close, since devices break ties differently.
    logits = torch.rand(rows, count, generator=probe.generator).argsort().double() / 4
    shares = logits.softmax(1) * (logits >= (count - per_token) / 4)
    gate, up = (x @ gate_up.mT).chunk(2, dim=2)
    mixed = ((gate * gate.sigmoid() * up) @ down.mT * shares.T[:, :, None]).sum(0)
    for normalized in (False, True):
        layer = probe.backend.experts(gate_up.float(), down.float(), per_token, normalized)
        expected = mixed / shares.sum(1, keepdim=True) if normalized else mixed
        probe.compare(layer(probe.place(x), probe.place(logits)), expected)


def _normed(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + _EPS).sqrt() * weight


def _rms_norm(probe: Probe, width: int) -> None:
    weight = probe.random(width)
    # The squares of the larger values pass the range of float16.
    for rows, scale in zip(_ROWS, (1, 300, 1, 0.1), strict=True):
        x = probe.random(rows, 3, width, scale=scale)
        for part in (0, slice(0, 2)):  # Whole rows, and some of each row's heads.
            found = probe.backend.rms_norm(probe.place(x)[:, part], probe.place(weight), _EPS)
            probe.compare(found, _normed(x[:, part], weight))


def _add_rms_norm(probe: Probe, width: int) -> None:
    weight = probe.random(width)
    for rows, scale in zip(_ROWS, (1, 300, 1, 0.1), strict=True):
        x, residual = probe.random(rows, width), probe.random(rows, width, scale=scale)
        normed, total = probe.backend.add_rms_norm(
            probe.place(x), probe.place(residual), probe.place(weight), _EPS
        )
        probe.compare(total, x + residual)
        probe.compare(normed, _normed(x + residual, weight))


def _swiglu(probe: Probe, width: int) -> None:
    extremes = probe.rounded(torch.linspace(-200, 200, width)[None])
    for gate in (*(probe.random(rows, width, scale=3) for rows in _ROWS), extremes):
        up = probe.random(*gate.shape)
        found = probe.backend.swiglu(probe.place(torch.cat((gate, up), 1)))
        probe.compare(found, gate / (1 + (-gate).exp()) * up)


def _rotate(probe: Probe, heads: int, kv_heads: int, size: int) -> None:
    for rows in _ROWS:
        qkv, angles = probe.random(rows, heads + 2 * kv_heads, size), probe.random(rows, 1, size // 2)
        cos, sin = probe.rounded(angles.cos()), probe.rounded(angles.sin())
        turned = torch.complex(*qkv.chunk(2, -1)) * torch.complex(cos, sin)
        expected = torch.cat((turned.real, turned.imag), -1)
        q, k, v = probe.place(qkv).split([heads, kv_heads, kv_heads], 1)
        q, k = probe.backend.rotate(q, k, probe.place(cos.repeat(1, 1, 2)), probe.place(sin.repeat(1, 1, 2)))
        probe.compare(q, expected[:, :heads])
        probe.compare(k, expected[:, heads:-kv_heads])
        probe.compare(v, qkv[:, -kv_heads:])  # It shares their memory, and must be left alone.


CHECKS = [
    *checks("embedding", _embedding, "{}x{}", (2, 1), (211, 40)),
    *checks(
        "linear",
        _linear,
        "{} rows, {} to {}",
        *((1, 1, 1), (1, 64, 97), (15, 33, 16), (16, 32, 1), (17, 128, 48), (200, 700, 130), (2050, 16, 32)),
    ),
    *checks("linear", _large_weights, "large weights", ()),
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
    *checks("swiglu", _swiglu, "width {}", (2,), (24,), (101,), (128,)),
    *checks("rotate", _rotate, "{}/{}x{}", (5, 1, 4), (5, 1, 10), (1, 1, 64), (8, 4, 96), (7, 1, 128)),
]
