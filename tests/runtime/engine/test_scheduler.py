"""The scheduler on plain integers. A list stands in for the cache: each slot holds the prefix it encodes."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tutti_runtime.engine.block_pool import SCRATCH_BLOCK, BlockPool
from tutti_runtime.engine.scheduler import Scheduler, Sequence
from tutti_runtime.stage.scheduling.priorities import Tier

SIZE = 4


class Job(Sequence):
    def __init__(self, keys, more=0, due=0.0):
        super().__init__()
        self.keys, self.more, self._due, self.paused = list(keys), more, due, False

    @property
    def runnable(self):
        return super().runnable and not self.paused

    @property
    def due(self):
        return self._due


class Machine:
    def __init__(self, blocks, max_sequences=8, max_rows=64):
        self.pool = BlockPool(blocks + 1)
        self.scheduler = Scheduler(self.pool, SIZE, max_sequences, max_rows)
        self.limits = max_sequences, max_rows
        self.cache = {}

    def add(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)

    def step(self):
        spans = self.scheduler.schedule()
        assert len(spans) <= self.limits[0]
        assert sum(map(len, spans)) <= self.limits[1]
        for span in spans:
            self.compute(span)
        for span in spans:
            self.scheduler.commit(span)
            self.advance(span.sequence)
        held = Counter(block for job in self.scheduler.sequences for block in job.blocks)
        assert SCRATCH_BLOCK not in held
        assert self.pool.free == self.pool.total - len(held)
        assert all(self.pool.ref_count(block) == count for block, count in held.items())
        return [span.sequence for span in spans]

    def run_to_rest(self):
        assert not all(self.step() for _ in range(5000))

    def compute(self, span):
        job = span.sequence
        for row in range(span.stop):
            slot, prefix = (job.blocks[row // SIZE], row % SIZE), job.keys[: row + 1]
            if row >= span.start:
                assert self.pool.ref_count(slot[0]) == 1
                self.cache[slot] = prefix
            assert self.cache[slot] == prefix

    def advance(self, job):
        if job.computed == len(job.keys):
            if job.more:
                job.more -= 1
                job.keys.append(job.more % 2)
            else:
                self.scheduler.remove(job)


jobs = st.builds(
    Job, st.lists(st.integers(0, 1), min_size=1, max_size=14), st.integers(0, 10), st.integers(0, 2)
)
events = st.lists(
    st.one_of(jobs, st.tuples(st.sampled_from(["pause", "cancel", "rewind", "step"]), st.integers(0, 9))),
    max_size=40,
)


@settings(max_examples=400)
@given(events, st.integers(6, 12), st.integers(1, 4), st.integers(1, 20))
def test_no_block_is_lost_or_wrongly_shared_and_nothing_starves(events, blocks, max_sequences, max_rows):
    machine = Machine(blocks, max_sequences, max_rows)
    live = machine.scheduler.sequences
    for event in events:
        if isinstance(event, Job):
            machine.add(event)
        elif live and event[0] == "pause":
            live[event[1] % len(live)].paused ^= True
        elif live and event[0] == "cancel":
            machine.scheduler.remove(live[event[1] % len(live)])
        elif live and event[0] == "rewind":
            # As when a stop string takes rows back, and others come in their place.
            job = live[event[1] % len(live)]
            job.keys[event[1] // 2 :] = [2] * min(1, len(job.keys) - event[1] // 2)
            machine.scheduler.release(job)
        machine.step()
    machine.run_to_rest()
    assert all(job.paused for job in live)
    for job in live:
        job.paused = False
    machine.run_to_rest()
    assert (live, machine.pool.free) == ([], blocks)


@settings(max_examples=100)
@given(jobs, st.lists(jobs, min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 20), st.booleans())
def test_an_endless_stream_of_new_requests_starves_no_one(
    large, kinds, max_sequences, max_rows, has_deadlines
):
    """The job comes to a busy machine, and needs all of its cache. Deadlines count from arrival."""
    machine = Machine(10, max_sequences, max_rows)
    live = machine.scheduler.sequences
    large = Job([3] * (10 * SIZE - large.more), large.more, (5 + 20 * large.due) * has_deadlines)
    for now in range(400):
        if now == 5:
            machine.add(large)
        elif now > 5 and large not in live:
            return
        if len(live) < 8:
            kind = kinds[now % len(kinds)]
            machine.add(Job(kind.keys, kind.more, (now + kind.due) * has_deadlines))
        machine.step()
    raise AssertionError("It is still waiting.")


def test_a_paused_sequence_gives_up_its_blocks_to_a_younger_one():
    machine = Machine(blocks=3)
    old, young = Job(range(10), more=1), Job(range(20, 30))
    machine.add(old)
    machine.step()
    machine.add(young)
    old.paused = True
    assert machine.step() == [young]
    assert (old.blocks, machine.scheduler.preemptions) == ([], 1)


def test_a_younger_sequence_waits_for_an_older_one_that_can_run_however_urgent_it_is():
    machine = Machine(blocks=3)
    old, young = Job(range(10), more=1, due=9), Job(range(20, 30), due=0)
    machine.add(old)
    machine.step()
    machine.add(young)
    assert [machine.step(), machine.step()] == [[old], [young]]
    assert machine.scheduler.preemptions == 0


def test_the_earliest_due_runs_first():
    machine = Machine(blocks=8, max_sequences=1)
    late, soon = Job([1], due=2), Job([2], due=1)
    machine.add(late, soon)
    assert machine.step() == [soon]


def test_equal_blocks_after_different_ones_are_not_shared():
    machine = Machine(blocks=12)
    machine.add(Job([1] * 4 + [5] * 5), Job([2] * 5))
    machine.step()
    machine.add(job := Job([2] * 4 + [5] * 5))
    machine.step()
    assert job.cached == 4


class Ranked(Job):
    def __init__(self, tier, keys, more=0):
        super().__init__(keys, more)
        self.tier = tier

    @property
    def rank(self):
        return self.tier, 0

    @property
    def has_listener(self):
        return self.tier == Tier.LISTENER


def test_work_that_yields_only_joins_a_step_that_runs_anyway():
    machine = Machine(100)
    machine.add(Ranked(Tier.YIELDING, [3]))
    assert (machine.scheduler.schedule(), machine.scheduler.waiting) == ([], 1)
    machine.add(Ranked(Tier.NEWCOMER, [1, 2]))
    assert [len(span) for span in machine.scheduler.schedule()] == [2, 1]


def test_work_does_not_yield_to_a_newcomer_that_waits_for_its_blocks():
    machine = Machine(3)
    older, newcomer = Ranked(Tier.BACKGROUND, [0] * 7, more=3), Ranked(Tier.NEWCOMER, [1] * 6)
    machine.add(older)
    machine.step()
    older.tier = Tier.YIELDING
    machine.add(newcomer)
    assert [machine.step() for _ in range(4)] == [[older], [older], [older], [newcomer]]


def test_a_listeners_step_has_little_of_anothers_prefill_and_no_paused_work():
    machine = Machine(100)
    paused, prompt = Ranked(Tier.PAUSED, [3]), Ranked(Tier.NEWCOMER, [0] * 200)
    machine.add(paused, prompt, Ranked(Tier.LISTENER, [1]))
    assert [len(span) for span in machine.scheduler.schedule()] == [1, 16]
    machine.step()
    machine.step()
    assert (prompt.computed, paused.computed, machine.scheduler.waiting) == (16 + 64, 0, 1)


def test_a_listener_evicts_an_older_sequence_and_is_not_evicted_while_it_waits():
    machine = Machine(3)
    older, listener = Ranked(Tier.BACKGROUND, [0] * 7, more=5), Ranked(Tier.LISTENER, [1] * 6, more=2)
    machine.add(older)
    machine.step()
    machine.add(listener)
    machine.step()
    assert (older.computed, listener.computed) == (0, 6)
    listener.paused = True
    machine.step()
    assert (older.computed, listener.computed) == (0, 6)
