"""A live turn's way through scripted thinkers."""

import asyncio
import contextlib

from tests.gateway.scripted import Stage, gateway, think, until
from tutti.v1.gateway_pb2 import ChatStart
from tutti.v1.prompt_pb2 import Recording, Segment, TranscriptDone
from tutti.v1.thinker_pb2 import HearResponse, PartialTranscript
from tutti_gateway.pipeline.call import Call
from tutti_gateway.routing.cache_affinity import CacheKeys

SECOND = bytes(48_000)


class Listener(Stage):
    """It answers each piece of a live turn with the next of its partials, and a recording with " three."."""

    def __init__(self, *partials, hears_live=True):
        super().__init__(
            "thinker",
            think,
            inputs=["MODALITY_TEXT", "MODALITY_AUDIO"],
            asr_model="toy",
            hears_live=hears_live,
        )
        self.partials, self.lives, self.recordings, self.heard = list(partials), [], [], 0
        self.busy = []

    async def Hear(self, requests, context):
        async for request in requests:
            if request.HasField("live"):
                self.lives.append(request.live)
            elif request.HasField("start"):
                self.recordings.append(request.start)
                await context.write(HearResponse(segment=Segment(text=" three.", end_seconds=1)))
                await context.write(HearResponse(done=TranscriptDone(duration_seconds=1)))
            elif request.HasField("sound"):
                if self.partials:
                    await context.write(HearResponse(partial=PartialTranscript(**self.partials.pop(0))))
                self.busy.append(request.sound.is_busy)
                self.heard += len(request.sound.pcm)


@contextlib.asynccontextmanager
async def listening(*thinkers):
    async with gateway(*thinkers) as served:
        await served.health_is(200)
        turn, deltas = served.gateway.listen(Recording(language="en")), []
        task = asyncio.create_task(turn.run(Call, deltas.append, ChatStart()))
        yield served.gateway, turn, deltas
        task.cancel()


async def transcript(turn, pcm):
    async with turn.transcribe(pcm, Call()) as events:
        *parts, last = [event async for event in events]
    return "".join(part.segment.text for part in parts), last.done.duration_seconds


async def test_the_transcript_and_the_reply_go_to_the_replica_that_heard():
    thinkers = [Listener({"text": "One two"}, {"text": "One two thr"}) for _ in range(2)]
    async with listening(*thinkers) as (served, turn, deltas):
        for count in (1, 2):
            turn.push(SECOND)
            await until(lambda count=count: sum(x.heard for x in thinkers) == count * len(SECOND))
        await until(lambda: deltas)
        await transcript(turn, 2 * SECOND)
        call = Call()
        call.cache_keys = CacheKeys(wanted=[turn.cache_key])
        async with served.chat(
            ChatStart(prompt={"messages": [{"role": "user", "parts": [{"text": "Hi"}]}]}), call
        ) as events:
            _ = [event async for event in events]
    idle, heard = sorted(thinkers, key=lambda x: x.heard)
    assert (idle.lives, idle.recordings, idle.starts) == ([], [], [])
    assert [(x.draft, x.language) for x in heard.recordings] == [("One two thr", "en")]
    assert len(heard.starts) == 1
    assert [*deltas, turn.last_delta("One two three.")] == ["One", " two three."]


async def test_after_a_thinker_dies_another_hears_only_what_is_not_settled():
    thinkers = [Listener({"text": "One two", "settled_ms": 2000, "language": "en"}) for _ in range(2)]
    async with listening(*thinkers) as (_, turn, deltas):
        turn.push(3 * SECOND)
        await until(lambda: deltas)
        second, first = sorted(thinkers, key=lambda x: x.heard)
        second.partials = []
        await first.stop()
        await until(lambda: second.heard)
        assert await transcript(turn, 3 * SECOND) == ("One two three.", 3)
        # A pause that began before the settled part's end.
        assert await transcript(turn, SECOND) == (" three.", 1)
    assert (second.heard, second.lives[0].transcription.previous_language) == (len(SECOND), "en")
    assert [(x.media.size // len(SECOND), x.previous_language) for x in second.recordings] == [
        (1, "en"),
        (1, ""),
    ]
    assert second.recordings[0].previous_text == second.lives[0].transcription.previous_text == "One two"
    assert [*deltas, turn.last_delta("One two three.")] == ["One two", " three."]


async def test_the_thinker_is_told_when_speech_needs_the_machine():
    async with listening(thinker := Listener()) as (served, turn, _):
        for count, has_time in enumerate([True, False], 1):
            served.admission.has_spare_time = lambda _, has_time=has_time: has_time
            turn.push(SECOND)
            await until(lambda count=count: len(thinker.busy) == count)
    assert thinker.busy == [False, True]


async def test_a_thinker_of_an_earlier_version_gets_only_the_whole_turn():
    async with listening(thinker := Listener(hears_live=False)) as (_, turn, _):
        turn.push(SECOND)
        assert await transcript(turn, SECOND) == (" three.", 1)
    assert (thinker.lives, thinker.heard) == ([], 0)
