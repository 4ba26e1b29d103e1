"""Checks of attention, with and without the paged KV cache."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tutti_runtime.backends.base import Kv, Layout
from tutti_runtime.doctor.conformance.harness import Harness, checks

# Each step gives each sequence this many new rows. With 0, the sequence is not in that step.
Steps = Sequence[Sequence[int]]


class Sequences:
    """Seeded queries, keys and values, in shuffled cache blocks. Block 0 is left for padding."""

    def __init__(self, harness: Harness, steps: Steps, heads: int, kv_heads: int, size: int) -> None:
        self._harness, self._block = harness, harness.backend.block_size
        self.heads, self._size = [heads, kv_heads, kv_heads], size
        self._rows = [self._random_qkv(sum(counts)) for counts in zip(*steps, strict=True)]
        self._blocks = 1 + sum(-(-len(rows) // self._block) for rows in self._rows)
        free = iter((1 + torch.randperm(self._blocks - 1, generator=harness.generator)).tolist())
        self._tables = [[next(free) for _ in range(0, len(rows), self._block)] for rows in self._rows]
        self._known = [0] * len(self._rows)

    def _random_qkv(self, count: int) -> Tensor:
        """Each query is close to its own key and the next, so an off-by-one mask shows at any length."""
        q, k, v = self._harness.random(count, sum(self.heads), self._size).split(self.heads, 1)
        bias = (k + k.roll(-1, 0)).repeat_interleave(self.heads[0] // self.heads[1], 1)
        return self._harness.rounded(torch.cat((q + bias * 5 / self._size**0.5, k, v), 1))

    def used_cache(self) -> Kv:
        """Full of NaN: what earlier requests left in it must not matter."""
        backend, count = self._harness.backend, self._blocks * self._block
        kv = backend.new_kv(self._blocks, self.heads[1], self._size)
        stale = self._harness.place(torch.full((count, self.heads[1], self._size), torch.nan))
        layout = Layout([count], [count], [list(range(self._blocks))], list(range(count)))
        backend.write_kv(kv, stale, stale, backend.plan(layout))
        return kv

    def step(self, new: Sequence[int], padding: int = 0) -> tuple[Layout, Tensor, Tensor]:
        """The layout, the new rows [T, H + 2 G, D], and attention's result for all but the padding."""
        order = sorted((n for n, count in enumerate(new) if count), key=lambda n: new[n] > 1)
        spans = {n: range(self._known[n], self._known[n] + new[n]) for n in order}
        self._known = [known + count for known, count in zip(self._known, new, strict=True)]
        block = self._block
        slots = [self._tables[n][row // block] * block + row % block for n in order for row in spans[n]]
        layout = Layout(
            new=[new[n] for n in order] + [1] * padding,
            total=[spans[n].stop for n in order] + [1] * padding,
            tables=[self._tables[n][: -(-spans[n].stop // block)] for n in order] + [[0]] * padding,
            slots=slots + [0] * padding,
        )
        rows = [self._rows[n][span.start : span.stop] for n, span in spans.items()]
        rows.append(torch.zeros(padding, sum(self.heads), self._size))
        return layout, torch.cat(rows), torch.cat([self._attend(n, span) for n, span in spans.items()])

    def _attend(self, number: int, span: range) -> Tensor:
        q, k, v = self._rows[number][: span.stop].transpose(0, 1).split(self.heads)
        mask = torch.arange(span.stop) <= torch.tensor(span)[:, None]
        shared = self.heads[0] // self.heads[1]
        # A head at a time, since the scores of a long sequence are large.
        each = [_attention(x[span.start :], k[n // shared], v[n // shared], mask) for n, x in enumerate(q)]
        return torch.cat(each, 1)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    scores: Tensor = q @ k.mT / q.shape[-1] ** 0.5
    return (scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).softmax(-1) @ v


def _paged(harness: Harness, steps: Steps, heads: int, kv_heads: int, size: int) -> None:
    backend, sequences = harness.backend, Sequences(harness, steps, heads, kv_heads, size)
    kv = sequences.used_cache()
    for new in steps:
        layout, rows, expected = sequences.step(new)
        plan, (q, k, v) = backend.plan(layout), harness.place(rows).split(sequences.heads, 1)
        backend.write_kv(kv, k, v, plan)
        harness.compare(backend.attend(q, kv, plan), expected)


def _short_steps(harness: Harness, heads: int, kv_heads: int, size: int) -> None:
    """Prefill alone and beside decoding, decoding across a block boundary, and chunks that follow others."""
    edge = harness.backend.block_size
    steps = [(0, 15, 16, 17, 0), (1, 1, 1, 1, edge - 1), (1, 1, 1, 1, 1), (0, 0, 0, 0, 1), (1, 2, 1, 30, 37)]
    _paged(harness, [*steps, (0, 0, 15, 0, 0)], heads, kv_heads, size)


def _long_steps(harness: Harness, length: int, heads: int, kv_heads: int, size: int) -> None:
    """Past 2,048 rows, the size of some chips' masks: in one prefill, in chunks, and by decoding."""
    _paged(harness, [(17, length, 0), (0, 1, 2040), (1, 37, 17), (1, 1, 1)], heads, kv_heads, size)


def _attend_all(harness: Harness, queries: int, keys: int, size: int) -> None:
    q, k, v = (harness.random(2, rows, 3, size).transpose(1, 2) for rows in (queries, keys, keys))
    placed = [harness.place(x.transpose(1, 2)).transpose(1, 2) for x in (q, k, v)]
    harness.compare(harness.backend.attend_all(*placed), _attention(q, k, v, None))
    for batch, rows in itertools.product((1, 2), (1, queries)):
        mask = torch.rand(batch, 1, rows, keys, generator=harness.generator) < 0.5
        mask[..., keys // 2] = True
        found = harness.backend.attend_all(placed[0], placed[1], placed[2], harness.place(mask))
        harness.compare(found, _attention(q, k, v, mask))


def _attend_to(harness: Harness, keys: int, size: int) -> None:
    k, v = harness.random(2, 2, 3, keys, size)
    attend = harness.backend.attend_to(harness.place(k), harness.place(v))
    for queries in (1, 4, 31):
        q = harness.random(2, 3, queries, size)
        harness.compare(attend(harness.place(q)), _attention(q, k, v, None))


def _counted_keys(harness: Harness, keys: int, size: int) -> None:
    k, v = harness.random(2, 1, 3, keys, size)
    placed = harness.place(k), harness.place(v)
    counted = harness.backend.counted_keys(*placed)
    for queries in (1, 53):
        q, counts = harness.random(1, 3, queries, size), torch.arange(queries, queries + keys) % 4 * 3
        expected = _attention(q, k.repeat_interleave(counts, 2), v.repeat_interleave(counts, 2), None)
        harness.compare(counted(counts)(harness.place(q)), expected)
        harness.compare(harness.backend.attend_counted(harness.place(q), *placed, counts), expected)


CHECKS = [
    *checks("attend", _short_steps, "{}/{}x{}", (9, 3, 64), (8, 4, 4), (7, 1, 24), (8, 4, 96), (7, 1, 128)),
    *checks("attend", _long_steps, "{} rows, {}/{}x{}", (2050, 2, 1, 64)),
    *checks(
        "attend_all",
        _attend_all,
        "{} rows over {}, size {}",
        *((1, 1, 16), (15, 15, 80), (16, 87, 64), (17, 17, 72), (24, 48, 8), (150, 70, 40), (3, 2050, 64)),
    ),
    *checks("attend_to", _attend_to, "{} rows, size {}", (1, 16), (87, 64), (33, 72), (2050, 64)),
    *checks("counted_keys", _counted_keys, "{} rows, size {}", (1, 16), (33, 72), (290, 64)),
]
