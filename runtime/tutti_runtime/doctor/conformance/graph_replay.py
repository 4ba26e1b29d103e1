"""Checks that a captured graph, given new inputs, computes the same as eager mode."""

import functools

import torch
from torch import Tensor

from tutti_runtime.backends.base import Kv, Plan
from tutti_runtime.doctor.conformance.attention import Sequences
from tutti_runtime.doctor.conformance.codec_ops import convolved
from tutti_runtime.doctor.conformance.harness import Harness, checks


def _decode_step(harness: Harness, heads: int, kv_heads: int, size: int) -> None:
    """The batch shrinks and grows again, and the longest sequence crosses a block boundary."""
    backend = harness.backend
    prefill = (2 * backend.block_size - 3, 15, 2)
    steps = [(1, 1, 1), (1, 1, 1), (0, 1, 0), (1, 1, 1), (1, 1, 1), (1, 1, 1), (0, 0, 1), (0, 1, 1)]
    sequences = Sequences(harness, [prefill, *steps], heads, kv_heads, size)

    def step(kv: Kv, inputs: dict[str, Tensor], plan: Plan) -> Tensor:
        q, k, v = inputs["rows"].split(sequences.heads, 1)
        backend.write_kv(kv, k, v, plan)
        return backend.attend(q, kv, plan)

    eager, second = (functools.partial(step, sequences.used_cache()) for _ in range(2))
    layout, rows, _ = sequences.step(prefill)
    for run in (eager, second):
        run({"rows": harness.place(rows)}, backend.plan(layout))
    captured = backend.capture(second)
    for new in steps:
        count = sum(new)
        layout, rows, expected = sequences.step(new, padding=backend.bucket(count) - count)
        found, again = (run({"rows": harness.place(rows)}, backend.plan(layout)) for run in (captured, eager))
        harness.compare(found[:count], again[:count].cpu())
        harness.compare(found[:count], expected)


def _vocoder_chunk(harness: Harness) -> None:
    """State goes in and comes out as tuples, and a number on the host decides a shape."""
    weight = harness.random(6, 5, 3)
    convolve = harness.backend.conv1d(weight.float(), None)

    def chunk(x: Tensor, kept: tuple[Tensor, ...], first: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        x = torch.cat((*kept, x), dim=2)
        return convolve(x)[:, :, first:], (x[:, :, -2:],)

    captured = harness.backend.capture(chunk)
    for length, first in ((16, 0), (16, 0), (17, 0), (16, 3), (16, 0), (17, 0), (16, 3)):
        x, before = harness.random(2, 5, length), harness.random(2, 5, 2)
        found, (after,) = captured(harness.place(x), (harness.place(before),), first)
        harness.compare(found, convolved(torch.cat((before, x), dim=2), weight)[:, :, first:])
        harness.compare(after, x[:, :, -2:])


CHECKS = [
    *checks("capture", _decode_step, "decode step, {}/{}x{}", (4, 2, 128), (2, 1, 24)),
    *checks("capture", _vocoder_chunk, "vocoder chunk", ()),
]
