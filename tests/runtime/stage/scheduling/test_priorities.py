import asyncio
from types import SimpleNamespace

import pytest

from tests.runtime.stage.scheduling.test_deadline_worker import Bench
from tutti.v1.stage_pb2 import PrioritizeRequest
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.scheduling.priorities import Priorities, Tier, priorities
from tutti_runtime.stage.scheduling.speech_meter import SpeechMeter


class Timed(Priorities):
    def __init__(self):
        self.now = 101.0
        super().__init__(lambda: self.now)

    def tier(self, priority, speech_seconds=0):
        return self.rank(call(priority, speech_seconds), 0)[0]


def call(priority, speech_seconds=0, created_at=0):
    return SimpleNamespace(priority=priority, speech_seconds=speech_seconds, created_at=created_at, due=0)


def report(gateway="g", pause=False, **buffered):
    listeners = {
        name: {"sent_seconds": 10, "buffered_seconds": seconds, "ample_seconds": 5}
        for name, seconds in buffered.items()
    }
    return PrioritizeRequest(gateway=gateway, listeners=listeners, pause_others=pause)


def test_listeners_of_all_gateways_go_first_and_the_driest_of_them():
    ranked = Timed()
    ranked.update(report(dry=1, ahead=9))
    ranked.update(report("other", moist=2, made_ahead=1))
    calls = [
        call("dry"),
        call("moist"),
        call("first", 3, created_at=1),
        call("second", created_at=2),
        call("ahead"),
        call("made_ahead", 20),
        call("background"),
    ]
    ranks = [ranked.rank(x, 0) for x in calls]
    assert ranks == sorted(set(ranks))
    assert ranked.listeners_by_gateway() == {"g": 2, "other": 2}
    ranked.now += 4.5
    assert ranked.tier("ahead") == Tier.LISTENER
    ranked.now += 1
    assert (ranked.tier("dry"), ranked.listeners_by_gateway()) == (Tier.NEWCOMER, {})


def test_a_pause_spares_the_listeners_that_are_due_and_ends_with_its_gateway():
    ranked = Timed()
    ranked.update(report(pause=True, dry=0))
    ranked.update(report("other", ahead=9))
    tiers = [ranked.tier(name) for name in ("dry", "ahead", "new", "background", "")]
    assert tiers == [Tier.LISTENER, Tier.YIELDING, *[Tier.PAUSED] * 3]
    ranked.now += 1.5
    assert (ranked.tier("new"), ranked.tier("ahead")) == (Tier.NEWCOMER, Tier.AHEAD)


def test_work_that_is_not_due_yields_to_a_newcomer_until_its_gateway_falls_silent():
    ranked = Timed()
    ranked.update(report(dry=1, ahead=9))
    ranked.update(PrioritizeRequest(gateway="other", newcomer_lead_seconds=2))

    def tiers():
        return [*map(ranked.tier, ("dry", "ahead", "background")), *(ranked.tier("new", x) for x in (1, 3))]

    assert tiers() == [Tier.LISTENER, Tier.YIELDING, Tier.YIELDING, Tier.NEWCOMER, Tier.AHEAD]
    ranked.now += 1.5
    assert tiers() == [Tier.LISTENER, Tier.AHEAD, Tier.BACKGROUND, Tier.NEWCOMER, Tier.NEWCOMER]


@pytest.mark.parametrize("cause", [{"pause_others": True}, {"newcomer_lead_seconds": 1}], ids=str)
def test_a_talker_does_not_yield_while_its_listener_may_run_dry_for_want_of_a_whole_chunk(cause):
    def tier(buffered, undecoded):
        ranked, listener = Timed(), {"sent_seconds": 10, "buffered_seconds": buffered, "ample_seconds": 1.5}
        ranked.update(PrioritizeRequest(listeners={"x": listener}, **cause))
        return ranked.tier("x", 10 + undecoded)

    assert [tier(0, 1.9), tier(0.7, 1.9), tier(1.4, 1.9), tier(0, 8)] == [Tier.AHEAD] * 2 + [
        Tier.YIELDING
    ] * 2


@pytest.mark.parametrize("pause", [False, True])
def test_background_work_is_not_starved(pause):
    ranked, tiers = Timed(), []
    for _ in range(600):
        ranked.update(report(pause=pause))
        tiers.append(ranked.tier("background"))
        ranked.now += 0.1
    assert 0 < tiers.count(Tier.BACKGROUND_TURN) < 90
    assert (tiers.count(Tier.PAUSED) > 500) == pause


async def test_a_worker_keeps_other_jobs_back_during_a_pause():
    bench, clocks = Bench(), {name: Clock() for name in ("background", "new", "dry")}
    tasks = await bench.queue()
    for name, clock in clocks.items():
        clock.priority = name
        tasks.append(asyncio.create_task(bench.worker.run(name, clock)))
    await asyncio.sleep(0)
    try:
        priorities.update(report(pause=True, dry=0))
        bench.gate.set()
        await tasks[-1]
        assert bench.batches[0] == ["dry"]
    finally:
        priorities.update(report())
    assert await bench.finish(tasks) == ["BACKGROUND", "NEW", "DRY"]


def test_the_rate_follows_the_machine_and_forgets_the_warm_up():
    meter = SpeechMeter()
    meter.add(60, 1, 1)
    meter.add(0.1, 1, 1)
    meter.end_warm_up()
    assert (meter.read().rate, meter.read().longest_step_seconds) == (10, 0)
    meter.add(2, 0, 1)
    assert (meter.read().rate, meter.read().longest_step_seconds) == (10, 2)
    for _ in range(100):
        meter.add(0.5, 2, 4)
    load = meter.read()
    assert (load.rate, load.single_rate, load.longest_step_seconds) == pytest.approx((4, 10, 0.5))
