import asyncio
import contextlib
import itertools
import time

import pytest

from tests.support.engines import LocalThinker
from tests.support.golden import CASE, MINIMIND
from tests.support.graphs import ReplayingBackend
from tutti.v1.stage_pb2 import PrioritizeRequest
from tutti_runtime.engine.loop import StepLoop
from tutti_runtime.engine.request import MAX_UNREAD
from tutti_runtime.engine.scheduler import Span
from tutti_runtime.stage.scheduling.priorities import priorities


@pytest.fixture
def thinker():
    return LocalThinker(MINIMIND, max_num_seqs=1)


async def updates(*changes):
    for change in changes:
        yield change


async def tokens_of(stream):
    return [message.delta.token_id async for message in stream if message.HasField("delta")]


async def test_a_reader_that_stops_holds_up_only_its_own_request(thinker):
    loop = StepLoop(thinker.engine)
    slow = thinker.reply([5, 6, 7], max_tokens=300, ignore_eos=True)
    slow_stream = loop.stream(slow, updates())
    await anext(slow_stream)
    assert await tokens_of(loop.stream(thinker.reply(CASE["prompt_ids"]), updates())) == CASE["text_ids"]
    assert slow.sent == MAX_UNREAD
    assert len(await tokens_of(slow_stream)) == 299


async def test_time_outside_a_step_counts_as_waiting(thinker):
    loop = StepLoop(thinker.engine)
    unread, first, second = (
        thinker.reply([5], max_tokens=n, ignore_eos=True) for n in (MAX_UNREAD + 9, 9, 9)
    )
    for reply in (unread, first, second):
        reply.clock.mark_input()
    stream = loop.stream(unread, updates())
    await anext(stream)
    await asyncio.gather(*(tokens_of(loop.stream(reply, updates())) for reply in (first, second)))
    await tokens_of(stream)
    # The engine runs one at a time, the oldest first.
    first, second, unread = (reply.clock.result for reply in (first, second, unread))
    first_steps, second_steps = (done.total_seconds - done.queue_seconds for done in (first, second))
    assert first.work_seconds >= first_steps
    assert second.queue_wait_seconds > first_steps
    assert unread.output_wait_seconds > first_steps + second_steps


async def test_later_tokens_are_sent_together_and_the_first_alone(thinker, monkeypatch):
    monkeypatch.setattr("tutti_runtime.engine.loop._COALESCE_SECONDS", 600)
    loop, options = StepLoop(thinker.engine), {"max_tokens": 20, "ignore_eos": True}
    expected = await tokens_of(loop.stream(thinker.reply([5, 6, 7], **options), updates()))
    reply = thinker.reply([5, 6, 7], takes_further=True, **options)
    first, rest = [message async for message in loop.stream(reply, updates())]
    *deltas, last = rest.further
    assert [message.delta.token_id for message in (first, rest, *deltas)] == expected
    assert last.done.tokens == len(expected) == 20


async def test_a_token_does_not_wait_through_a_slow_step(thinker, monkeypatch):
    run = thinker.engine.run
    monkeypatch.setattr(thinker.engine, "run", lambda spans: (time.sleep(0.05), run(spans)))
    reply = thinker.reply([5, 6, 7], takes_further=True, max_tokens=6, ignore_eos=True)
    assert len(await tokens_of(StepLoop(thinker.engine).stream(reply, updates()))) == 6


async def test_tokens_are_sent_before_a_prefill_that_ranks_first(thinker, monkeypatch):
    monkeypatch.setattr("tutti_runtime.engine.loop._COALESCE_SECONDS", 600)
    engine, steps = thinker.engine, itertools.count()
    old = thinker.reply([5], takes_further=True, max_tokens=12, ignore_eos=True)
    newcomer = thinker.reply([5, 6, 7], max_tokens=1)
    schedule, run = engine.schedule, engine.run

    def with_newcomer():
        spans = schedule()
        return [Span(newcomer, 0, 3), *spans] if next(steps) == 6 else spans

    monkeypatch.setattr(engine, "schedule", with_newcomer)
    monkeypatch.setattr(engine, "run", lambda spans: run(spans[-1:]))
    assert len([message async for message in StepLoop(engine).stream(old, updates())]) == 3


async def test_closing_a_stream_frees_its_blocks(thinker):
    loop = StepLoop(thinker.engine)
    left = thinker.reply([5, 6, 7], max_tokens=300, ignore_eos=True)
    async with contextlib.aclosing(loop.stream(left, updates())) as stream:
        await anext(stream)
        assert thinker.engine.load().blocks_used > 0
    await tokens_of(loop.stream(thinker.reply([1], max_tokens=1), updates()))
    load = thinker.engine.load()
    assert (load.sequences, load.blocks_used) == (0, 0)


async def test_a_failure_in_an_update_or_a_step_ends_that_request_alone(thinker):
    loop = StepLoop(thinker.engine)
    results = await asyncio.gather(
        tokens_of(loop.stream(thinker.reply([5], ignore_eos=True), updates(lambda: 1 / 0))),
        tokens_of(loop.stream(thinker.reply([999_999]), updates())),
        tokens_of(loop.stream(thinker.reply(CASE["prompt_ids"]), updates())),
        return_exceptions=True,
    )
    assert [type(result) for result in results[:2]] == [ZeroDivisionError, IndexError]
    assert results[2] == CASE["text_ids"]
    assert thinker.engine.load().blocks_used == 0


@pytest.mark.parametrize("method", ["inputs", "draws", "choose", "write"])
async def test_a_request_that_fails_in_a_batch_harms_no_other(method):
    thinker = LocalThinker(MINIMIND)
    loop, replies = StepLoop(thinker.engine), [thinker.reply(CASE["prompt_ids"]) for _ in range(3)]
    faulty, original = replies[1], getattr(replies[1], method)

    def fail_in_a_batch(*arguments):
        if faulty.sampling_state.count > 1 and all(reply.computed for reply in replies):
            raise MemoryError
        return original(*arguments)

    setattr(faulty, method, fail_in_a_batch)
    streams = (tokens_of(loop.stream(reply, updates())) for reply in replies)
    first, failure, last = await asyncio.gather(*streams, return_exceptions=True)
    assert (first, type(failure), last) == (CASE["text_ids"], MemoryError, CASE["text_ids"])
    assert thinker.engine.load().blocks_used == 0


async def test_a_batch_that_is_too_large_for_memory_gets_through_one_by_one(monkeypatch):
    thinker, refused = LocalThinker(MINIMIND), []
    run = thinker.engine.run

    def run_one(spans):
        if len(spans) > 1:
            refused.append(spans)
            raise RuntimeError("CUDA out of memory.")
        run(spans)

    monkeypatch.setattr(thinker.engine, "run", run_one)
    loop = StepLoop(thinker.engine)
    streams = (tokens_of(loop.stream(thinker.reply(CASE["prompt_ids"]), updates())) for _ in range(3))
    assert await asyncio.gather(*streams) == [CASE["text_ids"]] * 3
    assert refused


async def test_a_paused_request_runs_once_the_pause_is_over(thinker):
    priorities.update(PrioritizeRequest(pause_others=True))
    began = time.monotonic()
    stream = StepLoop(thinker.engine).stream(thinker.reply(CASE["prompt_ids"]), updates())
    assert await tokens_of(stream) == CASE["text_ids"]
    assert (
        time.monotonic() - began > 0.9
    )  # The request for it lapses. A busy machine cannot break this bound.


async def test_on_a_card_the_first_token_is_sent_at_once_and_others_during_the_next_step(monkeypatch):
    monkeypatch.setattr("tutti_runtime.engine.loop._COALESCE_SECONDS", 0)
    thinker, events = LocalThinker(MINIMIND, ReplayingBackend()), []
    runner, loop = thinker.engine._runner, StepLoop(thinker.engine)
    for owner, name in [(runner, "launch"), (runner, "read"), (loop, "_send")]:
        method = getattr(owner, name)
        setattr(owner, name, lambda *given, name=name, method=method: events.append(name) or method(*given))
    reply = thinker.reply([5, 6], max_tokens=3, ignore_eos=True)
    assert len(await tokens_of(loop.stream(reply, updates()))) == 3
    expected = ["read", "_send", "launch", "read", "launch", "_send", "read"]
    assert events[events.index("read") :][:7] == expected
