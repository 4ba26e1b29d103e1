"""Chooses the rows of each step. It touches no tensor.

A sequence has no fixed slot in the batch: each step takes the most urgent of those that can run.
One that waits, for rows from upstream or for a slow reader, therefore holds only cache blocks, and those
can be preempted. That is why stages cannot deadlock each other.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar

from tutti_runtime.engine.block_pool import BlockPool, block_hash
from tutti_runtime.stage.scheduling.priorities import Rank, Tier

# Less urgent tiers get at most this share of a step's rows, since the most urgent waits for all of them.
_SHARED_PREFILL = 0.25


class Sequence:
    def __init__(self) -> None:
        # The prefix-cache key of each known row. Equal prefixes of keys must give equal states.
        self.keys: list[int] = []
        self.computed = 0
        self.blocks: list[int] = []
        # The hash of each of its full, computed blocks.
        self.names: list[bytes] = []
        # Rows that the prefix cache supplied at its first step.
        self.cached: int | None = None

    @property
    def runnable(self) -> bool:
        return self.computed < len(self.keys)

    @property
    def due(self) -> float:
        """Its priority within its tier: the lowest value runs first, and the oldest sequence wins a tie."""
        return 0.0

    @property
    def rank(self) -> Rank:
        return Tier.NEWCOMER, self.due

    @property
    def has_listener(self) -> bool:
        return False


S = TypeVar("S", bound=Sequence)


@dataclass
class Span(Generic[S]):
    sequence: S
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


class Scheduler(Generic[S]):
    def __init__(self, pool: BlockPool, block_size: int, max_sequences: int, max_rows: int) -> None:
        self.pool = pool
        self.sequences: list[S] = []  # Oldest first.
        self.preemptions = self.waiting = self.prefix_queries = self.prefix_hits = 0
        self._block_size = block_size
        self._max_sequences = max_sequences
        self._max_rows = max_rows

    def add(self, sequence: S) -> None:
        self.sequences.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence in self.sequences:
            self.sequences.remove(sequence)
            self.release(sequence)

    def release(self, sequence: S) -> None:
        """Frees its blocks. If it runs again it starts over, with whatever the prefix cache still has."""
        self.pool.release(reversed(sequence.blocks))  # So that the end of a prefix is evicted first.
        sequence.blocks, sequence.names, sequence.computed = [], [], 0

    def schedule(self) -> list[Span[S]]:
        spans: list[Span[S]] = []
        rows = self._max_rows
        ranks = {s: s.rank for s in self.sequences if s.runnable}
        for place, sequence in enumerate(sorted(ranks, key=ranks.__getitem__)):
            tier = ranks[sequence][0]
            if spans and tier != ranks[spans[0].sequence][0]:
                rows = min(rows, math.ceil(self._max_rows * _SHARED_PREFILL))
            # A more urgent one either makes this step run anyway, or waits for the blocks that others hold.
            must_wait = tier == Tier.PAUSED or (tier == Tier.YIELDING and not place)
            if not rows or len(spans) == self._max_sequences or must_wait:
                break
            if self._reserve(sequence, spans):
                stop = min(len(sequence.keys), sequence.computed + rows)
                spans.append(Span(sequence, sequence.computed, stop))
                rows -= stop - sequence.computed
        self.waiting = len(ranks) - len(spans)
        return spans

    def commit(self, span: Span[S]) -> None:
        """Records that the span's rows are now in the cache."""
        sequence = span.sequence
        sequence.computed = span.stop
        for index in range(len(sequence.names), span.stop // self._block_size):
            sequence.names.append(self._next_hash(sequence, sequence.names))
            self.pool.publish(sequence.blocks[index], sequence.names[index])

    def make_room(self, sequence: S, rows: int) -> int:
        """Gives it blocks for up to `rows` drafted rows, and says for how many. It preempts nobody."""
        while (
            room := len(sequence.blocks) * self._block_size - len(sequence.keys)
        ) < rows and self.pool.free:
            sequence.blocks.append(self.pool.take())
        return min(room, rows)

    def _reserve(self, sequence: S, chosen: list[Span[S]]) -> bool:
        """Gives it blocks for all of its known rows, or leaves everything as it was."""
        needed = -(-len(sequence.keys) // self._block_size) - len(sequence.blocks)
        if needed <= 0:
            return True
        hashes, hits = ([], []) if sequence.blocks else self._cached_prefix(sequence)
        victims = self._victims(sequence, chosen, needed - len(hits), hits)
        if victims is None:
            return False
        for victim in victims:
            self.release(victim)
        self.preemptions += len(victims)
        for block in hits:
            self.pool.share(block)
        if hits:
            sequence.names, sequence.computed = hashes, len(hits) * self._block_size
        if sequence.cached is None:
            sequence.cached = sequence.computed
            self.prefix_queries += len(sequence.keys)
            self.prefix_hits += sequence.computed
        sequence.blocks += hits + [self.pool.take() for _ in range(needed - len(hits))]
        return True

    def _cached_prefix(self, sequence: S) -> tuple[list[bytes], list[int]]:
        hashes: list[bytes] = []
        hits: list[int] = []
        # The last row is always computed, since the next choice needs its logits.
        while (len(hits) + 1) * self._block_size < len(sequence.keys):
            digest = self._next_hash(sequence, hashes)
            if (block := self.pool.find(digest)) is None:
                break
            hashes.append(digest)
            hits.append(block)
        return hashes, hits

    def _next_hash(self, sequence: S, hashes: list[bytes]) -> bytes:
        start = len(hashes) * self._block_size
        return block_hash(hashes[-1] if hashes else b"", sequence.keys[start : start + self._block_size])

    def _victims(self, sequence: S, chosen: list[Span[S]], wanted: int, hits: list[int]) -> list[S] | None:
        """The sequences to preempt to free `wanted` blocks besides `hits`. None if that is impossible."""
        missing = wanted - self.pool.free + sum(not self.pool.ref_count(block) for block in hits)
        if missing <= 0:
            return []
        protected = {sequence, *(span.sequence for span in chosen)}
        # Those with a listener count as older than all others, and only such a one may evict them.
        by_age = sorted(self.sequences, key=lambda s: not s.has_listener)
        if not sequence.has_listener:
            protected.update(s for s in by_age if s.has_listener)
        younger = set(by_age[by_age.index(sequence) :])
        others = [s for s in reversed(by_age) if s.blocks and s not in protected]
        # Age decides, not urgency, so two sequences that can both run never take turns evicting each other.
        candidates = [s for s in others if not s.runnable]
        candidates += [s for s in others if s.runnable and s in younger]
        released: Counter[int] = Counter()
        kept = set(hits)
        for count, victim in enumerate(candidates, 1):
            released.update(victim.blocks)
            missing -= sum(released[b] == self.pool.ref_count(b) and b not in kept for b in victim.blocks)
            if missing <= 0:
                return candidates[:count]
        return None
