"""Who may hear sound, and what the stages are told: on a simulated clock, and then over real sockets."""

import asyncio
import contextlib
import logging
import random

import numpy as np
import pytest

from tests.gateway.api.realtime.client import connect
from tests.gateway.scripted import ACCEPTED, DONE, QUESTION, SPOKEN, Stage, chain, events, gateway, until
from tutti import tensors
from tutti.client import AsyncClient
from tutti.errors import DeadlineError
from tutti.v1.code2wav_pb2 import VocodeResponse
from tutti.v1.gateway_pb2 import SpeakRequest
from tutti.v1.stage_pb2 import SpeechLoad, StageInfo
from tutti_gateway.pipeline.call import Call
from tutti_gateway.speech_admission import SpeechAdmission
from tutti_runtime.stage.scheduling.priorities import Priorities, Tier
from tutti_runtime.stage.scheduling.speech_meter import SpeechMeter

SPEECH = "/v1/audio/speech"
LONG_SOUND = VocodeResponse(audio={"samples": tensors.encode(np.zeros(20 * 16_000, np.float32))})


class FakeReplica:
    def __init__(self, world, machine="a", role="code2wav", **speech):
        self.role = role
        self.address, self.info = f"replica-{len(world.replicas)}", StageInfo(device="cpu")
        self.speech = SpeechLoad(machine=machine, **{"rate": 3, "single_rate": 3} | speech)
        self.open_requests, self.request_count = (), 0
        self.priorities, self.last_report = Priorities(lambda: world.now), None
        world.replicas.append(self)

    def report(self, report):
        self.last_report = report
        self.priorities.update(report)


class Reply:
    """The relay's part, and a client that plays what it gets. It also stands in for a stage's clock."""

    def __init__(self, world, replicas, is_live=True):
        self.world, self.call = world, Call()
        self.call.is_live = self.call.speaks_live = is_live
        self._running = world.open.enter_context(contextlib.ExitStack())
        self._running.enter_context(world.admission.running(self.call, "replies", lambda x, _: x.wait()))
        self.listener, self._player = self.call.listener, None
        self.priority, self.created_at, self.speech_seconds = self.call.priority, world.now, 0
        self.due, self.underruns = world.now, 0
        if is_live:
            self.listener.set_replicas(replicas)

    async def make(self, seconds):
        self.speech_seconds += seconds
        if self.listener:
            self.listener.add_sound(seconds)
            if not self._player or self._player.done():
                self._player = asyncio.create_task(self._play())
        await self.world.settle()
        return self

    async def _play(self):
        listener = self.listener
        await listener.wait_to_play()
        self.underruns += bool(listener.sent_seconds) and self.world.now > self._dry_at
        listener.send(listener.held_seconds)
        self._dry_at = listener.dry_at

    async def end(self):
        if self.listener:
            self.listener.set_replicas(())
        await self.world.settle()
        self._running.close()
        await self.world.settle()

    @property
    def plays(self):
        return self.listener.is_playing


class World:
    def __init__(self):
        self.now, self.replicas, self.open = 100.0, [], contextlib.ExitStack()
        self.admission = SpeechAdmission(self, lambda: None, lambda: self.now)

    async def settle(self):
        for _ in range(4):
            await asyncio.sleep(0)

    async def advance(self, seconds):
        self.now += seconds
        self.admission.review()
        await self.settle()


@pytest.fixture
async def world():
    with (made := World()).open:
        yield made


@pytest.mark.parametrize(("role", "lead"), [("code2wav", 2.5), ("thinker", 4.5)])
async def test_alone_the_first_sound_passes_at_once_and_beside_others_it_needs_a_lead(world, role, lead):
    stage = [FakeReplica(world, role=role, rate=30, longest_step_seconds=1)]
    first = await Reply(world, stage).make(0.1)
    assert first.plays
    await first.make(60)
    second = await Reply(world, stage).make(lead - 0.1)
    assert not second.plays
    assert (await second.make(0.2)).plays


async def test_newcomers_wait_in_order_for_room_unless_their_reply_is_whole(world):
    stage = [FakeReplica(world)]
    replies = [await Reply(world, stage).make(60) for _ in range(5)]
    assert [reply.plays for reply in replies] == [True, True, False, False, False]
    assert world.admission.has_backlog("replies")
    assert not world.admission.has_spare_time("replies")
    await replies[4].end()
    await replies[0].end()
    assert [reply.plays for reply in replies[2:]] == [True, False, True]


async def test_each_replica_has_its_own_room_which_other_gateways_and_speed_use_up(world):
    shared, free = FakeReplica(world, listeners={"another": 2}), FakeReplica(world)
    shared.request_count = 2
    assert not (await Reply(world, [shared]).make(60)).plays
    assert (await Reply(world, [free]).make(60)).plays
    fast = Reply(world, [free])
    fast.listener.speed = 2
    assert not (await fast.make(60)).plays
    assert (await Reply(world, [free]).make(60)).plays


async def test_a_nearly_dry_listener_pauses_its_own_machine_until_it_has_sound_again(world):
    own, beside, elsewhere = FakeReplica(world), FakeReplica(world), FakeReplica(world, "b")
    listener = await Reply(world, [own]).make(0.1)
    near, far = Reply(world, [beside]), Reply(world, [elsewhere])
    await world.settle()
    await near.make(9)
    await far.make(9)
    assert [own.last_report.pause_others, beside.last_report.pause_others] == [True, True]
    assert not elsewhere.last_report.pause_others
    assert (near.plays, far.plays) == (False, True)
    await listener.make(1)
    assert (near.plays, own.last_report.pause_others, beside.last_report.pause_others) == (True, False, False)


async def test_a_listener_that_is_ahead_yields_to_a_newcomer_that_has_room_but_not_for_long(world):
    own, elsewhere = FakeReplica(world), FakeReplica(world, "b")
    listener, far = await Reply(world, [own]).make(60), await Reply(world, [elsewhere]).make(60)

    def tier(replica=own, reply=listener):
        return replica.priorities.rank(reply, 0)[0]

    slow = Reply(world, [own])
    await world.settle()
    assert (tier(), tier(elsewhere, far)) == (Tier.YIELDING, Tier.AHEAD)
    await world.advance(11)
    assert tier() == Tier.AHEAD
    await slow.make(60)
    without_room = Reply(world, [own])
    await world.settle()
    assert tier() == Tier.AHEAD
    await slow.end()
    assert tier() == Tier.YIELDING
    await without_room.make(60)
    assert tier() == Tier.AHEAD


async def test_while_a_newcomer_waits_a_listener_keeps_little_more_than_a_safe_lead(world):
    stage = FakeReplica(world)
    listener = await Reply(world, [stage]).make(2)
    Reply(world, [stage])
    await world.settle()
    assert stage.priorities.rank(listener, 0)[0] == Tier.YIELDING
    await world.advance(1.1)
    assert stage.priorities.rank(listener, 0)[0] == Tier.LISTENER


async def test_a_listener_that_stalls_gives_up_its_room_and_must_be_admitted_again(world):
    stage = [FakeReplica(world, rate=2)]
    stalled, newcomer = [await Reply(world, stage).make(9) for _ in range(2)]
    stalled.listener.client_is_stalled = lambda: True
    await world.advance(10)
    assert not newcomer.plays
    await world.advance(2)
    assert list(stage[0].last_report.listeners) == [newcomer.priority]
    assert not (await stalled.make(9)).plays


async def test_a_listener_that_its_stages_leave_silent_keeps_its_room_and_stops_pausing_others(world):
    stage = [FakeReplica(world, rate=2)]
    silent, newcomer = [await Reply(world, stage).make(9) for _ in range(2)]
    await world.advance(10)
    assert stage[0].last_report.pause_others
    await world.advance(2)
    assert (silent.plays, newcomer.plays, stage[0].last_report.pause_others) == (True, False, False)
    await silent.end()
    assert newcomer.plays


async def test_text_that_pauses_is_heard_without_a_lead_and_pauses_nobody(world):
    stage = [FakeReplica(world)]
    Reply(world, stage, is_live=False)
    reply = Reply(world, stage)
    reply.listener.text_may_pause = True
    assert not (await reply.make(0.1)).plays
    await world.advance(0.4)
    assert (reply.plays, stage[0].last_report.pause_others) == (True, False)


async def test_a_stage_that_is_slower_than_real_time_still_serves_and_pauses_nobody(world):
    stage = [FakeReplica(world, rate=0.5, single_rate=0.5)]
    Reply(world, stage, is_live=False)
    reply = await Reply(world, stage).make(0.6)
    await world.advance(1)
    assert (reply.plays, stage[0].last_report.pause_others) == (True, False)


async def simulate(world, rate, lengths, batch, measures=True):
    """One core runs a vocoder and, at random, other work for newcomers. Its speed is noisy."""
    stage, meter, draw = FakeReplica(world), SpeechMeter(), random.Random(0)
    meter.add(1, rate, 1)
    meter.end_warm_up()
    left = {Reply(world, [stage], is_live=False): 20 for _ in range(batch)}
    listeners = [Reply(world, [stage]) for _ in lengths]
    left |= zip(listeners, lengths, strict=True)
    while left:
        stage.speech = meter.read() if measures else SpeechLoad()
        ranks = {reply: stage.priorities.rank(reply, reply.due) for reply in left}
        reply = min(ranks, key=ranks.get)
        assert ranks[reply][0] < Tier.YIELDING, "the core is idle"
        seconds = draw.uniform(0.5, 1.5) / rate
        if not reply.speech_seconds:
            seconds += draw.uniform(0, 0.3)  # Its prefill.
        meter.add(seconds, 1, 1)
        await world.advance(seconds)
        await reply.make(1)
        reply.due += 1
        left[reply] -= 1
        if not left[reply]:
            del left[reply]
            await reply.end()
    assert [reply.listener.sent_seconds for reply in listeners] == lengths
    return sum(reply.underruns > 0 for reply in listeners)


@pytest.mark.parametrize(("rate", "batch"), [(10, 0), (10, 8), (2, 2)])
async def test_under_overload_no_listener_runs_dry_and_all_work_gets_done(world, rate, batch):
    lengths = random.Random(1).choices([3, 10, 40], k=2 * rate + 4)
    assert await simulate(world, rate, lengths, batch) == 0


async def test_such_a_load_stutters_on_stages_that_measure_nothing(world):
    assert await simulate(world, 2, [40] * 8, 0, measures=False) > 0


class Vocoder(Stage):
    """It has room for one listener. Each call gives 20 s of sound, and ends when `finish` is released."""

    def __init__(self, rate=2):
        super().__init__("code2wav", self._script)
        self.load.speech.CopyFrom(SpeechLoad(rate=rate, single_rate=rate))
        self.finish = asyncio.Semaphore(0)

    async def _script(self, requests, write):
        await write(ACCEPTED["code2wav"])
        await write(LONG_SOUND)
        await self.finish.acquire()
        await write(VocodeResponse(done=DONE))


@contextlib.asynccontextmanager
async def one_listener(rate=2, **settings):
    vocoder = Vocoder(rate)
    async with gateway(*chain()[:2], vocoder, **settings) as apis, apis.stream(SPOKEN) as response:
        apis.vocoder, apis.speech = vocoder, apis.gateway.admission.speech
        reading = asyncio.create_task(response.aread())
        await until(lambda: vocoder.reports)
        yield apis
        vocoder.finish.release()
        await reading


async def chat(apis):
    async with apis.stream(SPOKEN) as response:
        return [event async for event in events(response)][-1] == "[DONE]"


async def speech(apis):
    response = await apis.http.post(SPEECH, json={"input": "Hi", "response_format": "pcm"})
    return response.raise_for_status().content


async def test_every_streaming_api_waits_for_room_and_is_then_served():
    async def over_grpc(apis):
        return any([event.audio async for event in apis.grpc.Speak(SpeakRequest(text="Hi"))])

    async def realtime(apis):
        async with connect(apis.http.base_url) as client:
            await client.write("Hi")
            return (await client.respond()).status == "completed"

    for ask in (chat, speech, over_grpc, realtime):
        async with one_listener() as apis:
            newcomer = asyncio.create_task(ask(apis))
            await until(lambda: apis.speech.waiting("replies"))
            metrics = await apis.metrics()
            assert [metrics[f"tutti_speech_{x}", "replies"] for x in ("capacity", "listeners", "held")] == [
                1
            ] * 3
            first, second = (x["tutti-priority"] for x in apis.vocoder.metadata)
            assert list(apis.vocoder.reports[-1].listeners) == [first]
            apis.vocoder.finish.release()
            await until(lambda: second in apis.vocoder.reports[-1].listeners)  # noqa: B023
            apis.vocoder.finish.release()
            assert await newcomer
            await until(lambda: not apis.vocoder.reports[-1].listeners)


async def test_past_a_backlog_speech_gets_429_and_the_rest_still_runs():
    async with one_listener(max_queued_requests=0, max_queue_seconds=1) as apis:
        body = {"input": "Hi", "response_format": "pcm"}
        held = asyncio.create_task(apis.http.post(SPEECH, json=body))
        await until(lambda: apis.speech.waiting("replies"))
        refused, text = await asyncio.gather(apis.http.post(SPEECH, json=body), apis.chat(QUESTION))
        assert text.is_success
        for response, flag in ((refused, "--max-queued-requests"), (await held, "--max-queue-seconds")):
            assert (response.status_code, int(response.headers["retry-after"]) > 0) == (429, True)
            assert all(words in response.text for words in ("listeners", flag))


@pytest.mark.parametrize(("ask", "rate"), [(chat, 2), (speech, 0.5)])
async def test_a_chat_that_has_begun_and_speech_on_a_slow_model_wait_and_are_not_refused(ask, rate):
    async with one_listener(rate, max_queue_seconds=0.01) as apis:
        newcomer = asyncio.create_task(ask(apis))
        await until(lambda: apis.speech.waiting("replies") or newcomer.done())
        await asyncio.sleep(0.1)
        assert not newcomer.done()
        apis.vocoder.finish.release()
        apis.vocoder.finish.release()
        assert await newcomer


async def test_a_held_chat_ends_at_its_deadline():
    async with one_listener() as apis:
        call = Call(seconds=0)
        call.speaks_live = call.is_live = True
        async with apis.gateway.admission.replies.slot(call):
            call.listener.set_replicas(apis.gateway.stages.replicas)
            with pytest.raises(DeadlineError, match="other listeners"):
                await call.listener.wait_to_play(has_sent_text=True)


async def test_a_client_that_stops_reading_gives_up_its_room(monkeypatch):
    monkeypatch.setattr("tutti_gateway.speech_admission._SILENT_SECONDS", -1)

    async def endless(requests, write):
        await write(ACCEPTED["code2wav"])
        while True:
            await write(LONG_SOUND)

    async with gateway(*chain()[:2], Stage("code2wav", endless)) as apis:
        call = Call()
        async with apis.gateway.speak(SpeakRequest(text="Hi"), call) as unread:
            await anext(unread)
            await until(lambda: not call.listener.is_playing)


async def test_a_whole_reply_over_grpc_is_not_held():
    async with (
        one_listener() as apis,
        AsyncClient(f"127.0.0.1:{apis.gateway.settings.grpc_port}") as client,
    ):
        whole = asyncio.create_task(client.speak("Hi"))
        await until(lambda: len(apis.vocoder.starts) == 2)
        apis.vocoder.finish.release()
        apis.vocoder.finish.release()
        assert (await whole).audio
        assert apis.vocoder.metadata[1]["tutti-priority"] == "background"


async def test_whole_replies_are_background_work_and_live_ones_go_first_in_the_queue():
    async with one_listener(max_concurrent_requests=1) as apis:
        queue, asked = apis.gateway.admission.replies, []
        for path, body in (
            ("/v1/chat/completions", SPOKEN),
            (SPEECH, {"input": "Hi", "response_format": "wav"}),
            (SPEECH, {"input": "Hi", "response_format": "pcm"}),
        ):
            asked.append(asyncio.create_task(apis.http.post(path, json=body)))
            await until(lambda: len(queue.waiting) == len(asked))
        for _ in range(4):
            apis.vocoder.finish.release()
        assert all(response.is_success for response in await asyncio.gather(*asked))
    assert [x["tutti-priority"] == "background" for x in apis.vocoder.metadata] == [False, False, True, True]


@pytest.mark.parametrize("rate", [0, 0.4, 1.1])
async def test_a_stage_that_is_slower_than_real_time_is_named_at_the_start(rate, caplog):
    stages = chain()
    stages[2].load.speech.single_rate = rate
    async with gateway(*stages) as apis:
        assert (await apis.chat(SPOKEN)).is_success
    warnings = [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]
    assert [("code2wav" in x, "0.4 s of speech" in x) for x in warnings] == [(True, True)] * (rate == 0.4)


async def test_a_slow_stage_that_loads_at_first_use_is_named_once_it_has_loaded(caplog):
    stages = chain()
    stages[2].info.unloaded, stages[2].load.speech.single_rate = True, 0.1
    async with gateway(*stages) as apis:
        stages[2].info.unloaded, stages[2].load.speech.single_rate = False, 0.4
        for _ in range(3):
            await apis.gateway.stages.refresh()
    (warning,) = (x.getMessage() for x in caplog.records if x.levelno == logging.WARNING)
    assert "0.4 s of speech" in warning
