"""Sessions of type `transcription`, and transcripts while the user speaks, with scripted stages."""

import asyncio
import contextlib

import pytest

from tests.gateway.api.realtime.client import MANUAL, TRANSCRIBED, connect, kinds, silence, speech
from tests.gateway.api.realtime.test_session import QUESTION, Thinker, pcm_of, session
from tests.gateway.scripted import gateway, until
from tutti.v1.prompt_pb2 import Recording
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti.v1.thinker_pb2 import HearResponse, PartialTranscript
from tutti_gateway.api.realtime.turns import transcripts

DELTA = "conversation.item.input_audio_transcription.delta"
INTENT = {"extra_query": {"intent": "transcription"}}


class LiveThinker(Thinker):
    """Answers each piece of a turn's sound with the same partial transcript."""

    def __init__(self, partial=" What is the", **options):
        super().__init__(hears_live=True, **options)
        self.partial, self.live_starts, self.sound = partial, [], b""
        self.may_transcribe = asyncio.Event()
        self.may_transcribe.set()

    async def Hear(self, requests, context):
        first = await anext(requests := aiter(requests))
        if not first.HasField("live"):
            await self.may_transcribe.wait()
            return await self._call(_after(first, requests), context)
        self.live_starts.append(first.live)
        self.open_calls += 1
        try:
            async for request in requests:
                self.sound += request.sound.pcm
                for _ in range(2):
                    await context.write(HearResponse(partial=PartialTranscript(text=self.partial)))
        finally:
            self.open_calls -= 1


async def _after(first, requests):
    yield first
    async for request in requests:
        yield request


@contextlib.asynccontextmanager
async def transcription(thinker, **options):
    async with gateway(thinker) as apis, connect(apis.http.base_url, **options) as client:
        yield client


def deltas(events):
    return [event.delta for event in events if event.type == DELTA]


@pytest.mark.parametrize("kind", ["realtime", "transcription"])
@pytest.mark.parametrize("commits", [False, True])
async def test_words_come_while_the_user_speaks_and_add_up_to_the_transcript(kind, commits):
    async with session(thinker := LiveThinker(words=[" What is the capital?"])) as client:
        await client.update(type=kind, **MANUAL if commits else {})
        await client.append(speech(QUESTION)[:48_000], size=48_000)
        first = await client.next(DELTA)
        assert "input_audio_buffer.committed" not in kinds(client.seen)
        await client.append(speech(QUESTION)[48_000:] + silence(800), size=1 << 20)
        if commits:
            await client.connection.input_audio_buffer.commit()
        done = await client.next(TRANSCRIBED)
        await until(lambda: not thinker.open_calls)
        await client.settled()
    assert deltas(client.seen) == ["What is", " the capital?"]
    assert (done.item_id, done.transcript) == (first.item_id, "What is the capital?")
    assert pcm_of(thinker.recordings[0])[:40_000] == thinker.sound[:40_000]
    assert ("response.created" in kinds(client.seen)) == (kind == "realtime" and not commits)


async def test_the_words_of_a_turn_wait_for_the_transcript_of_the_one_before():
    async with transcription(thinker := LiveThinker(words=["One"]), **INTENT) as client:
        await client.update(type="transcription", **MANUAL)
        thinker.may_transcribe.clear()
        await client.append(silence(100))
        await client.connection.input_audio_buffer.commit()
        await client.append(silence(200), size=1 << 20)
        await until(lambda: len(thinker.sound) >= len(silence(200)))
        second = [x for x in await client.settled() if x.type == DELTA]
        thinker.may_transcribe.set()
        done = await client.next(TRANSCRIBED)
        assert all(x.item_id == done.item_id for x in second)
        assert (await client.next(DELTA)).item_id != done.item_id


async def test_a_language_that_is_set_in_mid_turn_holds_for_that_turn():
    async with transcription(thinker := LiveThinker(), **INTENT) as client:
        await client.update(type="transcription", **MANUAL)
        await client.append(silence(200))
        await client.next(DELTA)
        await client.update(type="transcription", audio={"input": {"transcription": {"languages": ["fr"]}}})
        await client.connection.input_audio_buffer.commit()
        await client.next(TRANSCRIBED)
    assert thinker.starts[-1].language == "fr"


async def test_a_whisper_that_is_served_alone_gives_a_transcription_session():
    whisper = Thinker(words=["", "Hello"], inputs=[MODALITY_AUDIO], asr_model="", stands_alone=True)
    async with transcription(whisper) as client:
        assert client.seen[0].session.type == "transcription"
        for refused, fields in (
            ("response.create", {}),
            ("session.update", {"session": {"type": "realtime"}}),
        ):
            await client.send(refused, **fields)
            assert "transcribes" in (await client.next("error")).error.message
        await client.append(2 * (speech(QUESTION) + silence(800)), size=1 << 20)
        await client.connection.input_audio_buffer.clear()
        assert {(await client.next(TRANSCRIBED)).transcript for _ in range(2)} == {"", "Hello"}
    assert all(isinstance(start, Recording) for start in whisper.starts)


@pytest.mark.parametrize(
    ("kind", "model", "detects"),
    [
        ("transcription", "gpt-live-transcribe", False),
        ("transcription", "gpt-4o-transcribe", True),
        ("realtime", "gpt-live-transcribe", True),
    ],
)
async def test_naming_one_of_openais_live_models_leaves_the_commits_to_the_client(kind, model, detects):
    async with session() as client:
        shown = await client.update(type=kind, audio={"input": {"transcription": {"model": model}}})
    assert (shown.audio.input.turn_detection is not None) == detects


async def test_a_transcription_session_never_fills_its_history(monkeypatch):
    monkeypatch.setattr(transcripts, "_KEPT_ITEMS", 1)
    monkeypatch.setattr("tutti_gateway.api.realtime.conversation.MAX_ITEMS", 3)
    async with transcription(Thinker(asr_model=""), **INTENT) as client:
        assert client.seen[0].session.type == "transcription"
        await client.update(type="transcription", **MANUAL)
        for _ in range(5):
            await client.append(silence(100))
            await client.connection.input_audio_buffer.commit()
            assert (await client.next(TRANSCRIBED)).transcript == "Hi"


async def test_keywords_go_before_the_prompt_and_only_those_that_do_not_fit_get_a_warning():
    async with transcription(thinker := LiveThinker(), **INTENT) as client:
        for keywords, warned in ((["Tutti", "gRPC"], 0), (["Tutti", "gRPC", "x" * 600], 1)):
            hints = {"transcription": {"prompt": "A talk.", "keywords": keywords}, "turn_detection": None}
            shown = await client.update(type="transcription", audio={"input": hints})
            assert shown.audio.input.transcription.model_fields_set == {"model", "language", "prompt"}
            assert len(getattr(client.seen[-1], "warnings", ())) == warned
        await client.append(silence(200))
        await client.next(DELTA)
        await client.connection.input_audio_buffer.commit()
        await client.next(TRANSCRIBED)
    assert thinker.starts[-1].prompt == thinker.live_starts[0].transcription.prompt == "Tutti, gRPC. A talk."
