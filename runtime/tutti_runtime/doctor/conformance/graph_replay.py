"""Checks that a captured step, given new inputs, does what it does eagerly."""

import functools

import torch
from torch import Tensor

from tutti_runtime.backends.base import Kv, Plan
from tutti_runtime.doctor.conformance.attention import Sequences
from tutti_runtime.doctor.conformance.codec_ops import convolved
from tutti_runtime.doctor.conformance.harness import Probe, checks


def _decode_step(probe: Probe, heads: int, kv_heads: int, size: int) -> None:
    """The batch shrinks and grows again, and the longest sequence passes the edge of a block."""
    backend = probe.backend
    prefill = (2 * backend.block_size - 3, 15, 2)
    steps = [(1, 1, 1), (1, 1, 1), (0, 1, 0), (1, 1, 1), (1, 1, 1), (1, 1, 1), (0, 0, 1), (0, 1, 1)]
    sequences = Sequences(probe, [prefill, *steps], heads, kv_heads, size)

    def step(kv: Kv, inputs: dict[str, Tensor], plan: Plan) -> Tensor:
        q, k, v = inputs["rows"].split(sequences.heads, 1)
        backend.write_kv(kv, k, v, plan)
        return backend.attend(q, kv, plan)

    eager, second = (functools.partial(step, sequences.used_cache()) for _ in range(2))
    layout, rows, _ = sequences.step(prefill)
    for run in (eager, second):
        run({"rows": probe.place(rows)}, backend.plan(layout))
    captured = backend.capture(second)
    for new in steps:
        count = sum(new)
        layout, rows, expected = sequences.step(new, padding=backend.bucket(count) - count)
        found, again = (run({"rows": probe.place(rows)}, backend.plan(layout)) for run in (captured, eager))
        probe.compare(found[:count], again[:count].cpu())
        probe.compare(found[:count], expected)


def _vocoder_chunk(probe: Probe) -> None:
    """State goes in and comes out as tuples, and a number on the host decides a shape."""
    weight = probe.random(6, 5, 3)
    convolve = probe.backend.conv1d(weight.float(), None)

    def chunk(x: Tensor, kept: tuple[Tensor, ...], first: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        x = torch.cat((*kept, x), dim=2)
        return convolve(x)[:, :, first:], (x[:, :, -2:],)

    captured = probe.backend.capture(chunk)
    for length, first in ((16, 0), (16, 0), (17, 0), (16, 3), (16, 0), (17, 0), (16, 3)):
        x, before = probe.random(2, 5, length), probe.random(2, 5, 2)
        found, (after,) = captured(probe.place(x), (probe.place(before),), first)
        probe.compare(found, convolved(torch.cat((before, x), dim=2), weight)[:, :, first:])
        probe.compare(after, x[:, :, -2:])


CHECKS = [
    *checks("capture", _decode_step, "decode step, {}/{}x{}", (4, 2, 128), (2, 1, 24)),
    *checks("capture", _vocoder_chunk, "vocoder chunk", ()),
]
