"""/v1/realtime through OpenAI's SDK, with scripted stages and the real voice-activity model."""

import asyncio
import base64
import contextlib
import io
import json
import wave

import numpy as np
import pytest
import websockets

from tests.gateway.api.realtime.client import MANUAL, TRANSCRIBED, connect, kinds, silence, sound_of, speech
from tests.gateway.scripted import ACCEPTED, DONE, Stage, for_ever, gateway, think, until
from tutti import tensors
from tutti.errors import InvalidRequestError, TuttiError
from tutti.v1.code2wav_pb2 import Samples, VocodeResponse
from tutti.v1.prompt_pb2 import Recording, Segment, ToolCall, TranscriptDone
from tutti.v1.stage_pb2 import (
    FINISH_REASON_LENGTH,
    MODALITY_AUDIO,
    MODALITY_IMAGE,
    MODALITY_TEXT,
    StageDone,
)
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import Accepted, HearResponse, TextDelta, ThinkResponse
from tutti_gateway import admission
from tutti_gateway.api.realtime import conversation
from tutti_gateway.api.realtime.audio.formats import Decoder, Encoder
from tutti_gateway.api.realtime.audio.playback_position import PlaybackPosition
from tutti_gateway.api.realtime.turns import input_buffer
from tutti_gateway.security import connections

QUESTION = "What is the capital of France?"
STORY = "one two three four five six seven eight nine ten"


class Thinker(Stage):
    """Transcribes each recording as the next of `words`. With `asr_model=""` it takes audio directly."""

    def __init__(self, script=think, words=(), **info):
        inputs = [MODALITY_TEXT, MODALITY_AUDIO, MODALITY_IMAGE]
        super().__init__("thinker", self._either, **{"inputs": inputs, "asr_model": "toy-asr", **info})
        self._think, self._words = script, iter(words)
        self.recordings = []

    async def _either(self, requests, write):
        if not isinstance(self.starts[-1], Recording):
            return await self._think(requests, write)
        words = next(self._words, "Hi")
        self.recordings.append(b"".join([request.media_piece async for request in requests]))
        if isinstance(words, Exception):
            raise words
        await write(HearResponse(segment=Segment(text=words)))
        return await write(HearResponse(done=TranscriptDone(stage=DONE)))

    @property
    def replies(self):
        return [start for start in self.starts if not isinstance(start, Recording)]

    def prompt(self):
        messages = self.replies[-1].prompt.messages
        return [(message.role, "".join(part.text for part in message.parts)) for message in messages]


def says(text, ends=True):
    async def script(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text=text)))
        await write(ThinkResponse(frame=Frame(text=text)))
        await (write(ThinkResponse(done=DONE)) if ends else for_ever())

    return script


def lasts(seconds):
    async def script(requests, write):
        await write(ACCEPTED["code2wav"])
        async for _ in requests:
            tone = np.sin(np.arange(16_000 * seconds, dtype=np.float32) * 2 * np.pi * 400 / 16_000) / 2
            await write(VocodeResponse(audio=Samples(samples=tensors.encode(tone))))
        await write(VocodeResponse(done=DONE))

    return script


@contextlib.asynccontextmanager
async def session(thinker=None, code2wav=None, **settings):
    stages = thinker or Thinker(), Stage("talker", voices=["ann", "bob"]), Stage("code2wav", code2wav)
    async with gateway(*stages, **settings) as apis, connect(apis.http.base_url) as client:
        client.apis, client.stages, (client.thinker, client.talker, _) = apis, stages, stages
        yield client


def open_calls(client):
    return [stage.open_calls for stage in client.stages]


def pcm_of(file):
    with wave.open(io.BytesIO(file)) as sound:
        assert sound.getframerate() == 24_000
        return sound.readframes(sound.getnframes())


async def test_a_written_question_gets_openais_events_in_order_and_the_sound_that_rest_gives():
    async with session() as client:
        asked = await client.write("Hi")
        await client.connection.response.create()
        events = await client.until("response.done")
        body = {"messages": [{"role": "user", "content": "Hi"}], "audio": {"format": "pcm16"}}
        rest = (await client.apis.chat({**body, "modalities": ["audio"]})).json()
    assert list(dict.fromkeys(kinds(events))) == [
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        "response.content_part.added",
        "response.output_audio_transcript.delta",
        "response.output_audio.delta",
        "response.output_audio.done",
        "response.output_audio_transcript.done",
        "response.content_part.done",
        "response.output_item.done",
        "conversation.item.done",
        "response.done",
    ]
    response = events[-1].response
    assert (response.status, response.usage.total_tokens) == ("completed", 5)
    assert response.output[0].content[0].transcript == "Hello there."
    assert events[2].previous_item_id == asked.id
    assert sound_of(events) == base64.b64decode(rest["choices"][0]["message"]["audio"]["data"])


async def test_the_session_sets_each_reply_and_a_response_only_its_own():
    async with session() as client:
        shown = await client.update(
            instructions="Be brief.", max_output_tokens=9, audio={"output": {"voice": "bob", "speed": 1.5}}
        )
        assert await client.update(**shown.model_dump(exclude_unset=True)) == shown
        await client.write("Hi")
        written = await client.respond(instructions="Shout.", output_modalities=["text"], metadata={"a": "b"})
        assert client.thinker.prompt() == [("system", "Shout."), ("user", "Hi")]
        assert (written.output[0].content[0].text, written.metadata) == ("Hello there.", {"a": "b"})
        assert not client.talker.starts
        await client.write("More")
        await client.respond()
    assert [text for _, text in client.thinker.prompt()] == ["Be brief.", "Hi", "Hello there.", "More"]
    assert client.thinker.replies[-1].sampling.max_tokens == 9
    assert (client.talker.starts[0].voice, client.talker.starts[0].speed) == ("bob", 1.5)


async def test_a_transcript_beside_audio_is_unused_and_may_have_any_type():
    part = {"type": "input_audio", "audio": base64.b64encode(silence(100)).decode(), "transcript": {}}
    async with session() as client:
        await client.send("conversation.item.create", item={"role": "user", "content": [part]})
        assert (await client.next(TRANSCRIBED)).transcript == "Hi"


async def test_a_session_that_is_sent_back_keeps_its_tools_in_the_same_key_order():
    tool = {"parameters": {"b": None, "a": 1}, "name": "now"}
    async with session() as client:
        await client.send("session.update", session={"tools": [tool]})
        shown = json.loads(await client.connection.recv_bytes())["session"]
        await client.send("session.update", session=shown)
        assert json.loads(await client.connection.recv_bytes())["session"] == shown
        await client.write("Hi")
        await client.respond()
    assert client.thinker.replies[-1].prompt.tools == [json.dumps({"type": "function", "function": tool})]


async def test_items_are_placed_and_deleted_and_an_out_of_band_reply_leaves_none():
    async with session() as client:
        first, second = await client.write("A"), await client.write("B")
        await client.write("C", "assistant", previous_item_id=first.id)
        await client.write("S", "system", previous_item_id="root")
        await client.respond(conversation="none", input=[{"type": "item_reference", "id": second.id}])
        assert client.thinker.prompt() == [("user", "B")]
        await client.connection.conversation.item.delete(item_id=first.id)
        picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "low"}
        await client.send("conversation.item.create", item={"role": "user", "content": [picture]})
        await client.respond()
    assert client.thinker.prompt() == [("system", "S"), ("assistant", "C"), ("user", "B"), ("user", "")]
    media = client.thinker.replies[-1].prompt.messages[-1].parts[0].media
    assert (media.modality, media.size, media.options.max_pixels) == (MODALITY_IMAGE, 3, 512 * 512)


async def test_a_manual_commit_is_transcribed_once_however_it_was_cut():
    pcm = np.arange(6000, dtype="<i2").tobytes()
    async with session(Thinker(words=["First", "Second"])) as client:
        await client.update(**MANUAL)
        await client.append(silence(200))
        await client.connection.input_audio_buffer.clear()
        for words in ("First", "Second"):
            await client.append(pcm, size=1001)
            await client.connection.input_audio_buffer.commit()
            item_id = (await client.next("input_audio_buffer.committed")).item_id
            done = await client.next(TRANSCRIBED)
            assert (done.item_id, done.transcript) == (item_id, words)
            await client.respond()
    assert [pcm_of(file) for file in client.thinker.recordings] == [pcm, pcm]
    assert client.thinker.prompt() == [("user", "First"), ("assistant", "Hello there."), ("user", "Second")]


async def test_a_model_with_an_audio_encoder_gets_the_audio_and_transcribes_only_if_asked():
    async with session(Thinker(asr_model="")) as client:
        await client.append(speech(QUESTION) + silence(800))
        await client.next("response.done")
        assert client.thinker.replies[-1].prompt.messages[0].parts[0].media.modality == MODALITY_AUDIO
        assert not client.thinker.recordings
        await client.update(audio={"input": {"transcription": {"model": "whisper-1", "language": "fr"}}})
        await client.append(speech(QUESTION) + silence(800))
        assert "response.output_audio.delta" in kinds(await client.until(TRANSCRIBED))
    assert client.thinker.starts[-1].language == "fr"


async def test_speech_makes_a_turn_and_noise_does_not():
    noise = np.random.default_rng(0).normal(0, 3000, 48_000).astype("<i2").tobytes()
    said = noise + silence(1000) + speech(QUESTION) + silence(1000)
    async with session() as client:
        await client.append(said)
        events = await client.until("response.done")
    started, stopped, committed = events[:3]
    assert kinds(events[:3]) == [
        f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")
    ]
    assert started.item_id == stopped.item_id == committed.item_id
    assert 2600 < started.audio_start_ms < 2950
    assert abs(stopped.audio_end_ms - 3000 - len(speech(QUESTION)) // 48) < 400
    assert (
        pcm_of(client.thinker.recordings[-1]) == said[started.audio_start_ms * 48 : stopped.audio_end_ms * 48]
    )
    assert events[-1].response.status == "completed"


async def test_the_reply_is_made_during_the_closing_silence_and_held_until_it_ends():
    async with session(Thinker(words=["Paris?"])) as client:
        await client.update(audio={"input": {"turn_detection": {"silence_duration_ms": 2000}}})
        await client.append(speech(QUESTION) + silence(600), size=1 << 20)
        await until(lambda: client.talker.starts and open_calls(client) == [0, 0, 0])
        assert kinds(await client.settled()) == ["input_audio_buffer.speech_started"]
        await client.append(silence(2000))
        assert sound_of(await client.until("response.done"))
    assert len(client.thinker.recordings) == len(client.thinker.replies) == 1
    assert client.thinker.prompt() == [("user", "Paris?")]


async def test_early_work_is_cancelled_when_the_speaker_goes_on_or_the_history_changes():
    async with session(Thinker(says("Well", ends=False), words=["Half", "Whole"])) as client:
        await client.update(audio={"input": {"turn_detection": {"silence_duration_ms": 2000}}})
        await client.append(speech(QUESTION) + silence(600), size=1 << 20)
        await until(lambda: open_calls(client) == [1, 1, 1])
        await client.append(speech(QUESTION)[:48_000], size=1 << 20)
        await until(lambda: open_calls(client) == [0, 0, 0])
        await client.append(silence(600), size=1 << 20)
        await until(lambda: open_calls(client) == [1, 1, 1])
        await client.write("A note", "system")
        await client.append(silence(2000))
        await client.next("response.output_audio.delta")
    assert kinds(client.seen).count("response.created") == 1
    assert client.thinker.prompt() == [("system", "A note"), ("user", "Whole")]
    assert len(client.thinker.recordings[1]) > len(client.thinker.recordings[0]) + 48_000


@pytest.mark.parametrize("is_done", [False, True])
async def test_barge_in_cancels_every_stage_and_keeps_only_what_was_heard(is_done):
    # No listener gets to the end of a first word as long as this.
    async with session(Thinker(says("a" * 5000 + " b", ends=is_done)), lasts(30)) as client:
        await client.write("Tell a story")
        await client.connection.response.create()
        await client.next("response.done" if is_done else "response.output_audio.delta")
        await client.append(speech(QUESTION)[:48_000])
        cut = await client.next("conversation.item.truncated")
        await until(lambda: open_calls(client) == [0, 0, 0])
        done = next(event.response for event in client.seen if event.type == "response.done")
        assert cut.item_id == done.output[0].id
        assert is_done or (done.status, done.status_details.reason) == ("cancelled", "turn_detected")
        await client.append(silence(1000))
        assert "response.output_audio.delta" not in kinds(await client.until("response.created"))
        await client.next("response.output_audio.delta")
    assert client.thinker.prompt() == [("user", "Tell a story"), ("user", "Hi")]


async def test_a_turn_that_may_not_interrupt_is_answered_afterwards():
    async with session(Thinker(says("Well", ends=False)), lasts(1)) as client:
        await client.update(audio={"input": {"turn_detection": {"interrupt_response": False}}})
        await client.write("Go")
        await client.connection.response.create()
        await client.next("response.output_audio.delta")
        await client.append(speech(QUESTION) + silence(1000))
        assert "response.done" not in kinds(await client.until(TRANSCRIBED))
        await client.connection.response.cancel()
        assert (await client.next("response.done")).response.status_details.reason == "client_cancelled"
        await client.next("response.output_audio.delta")
    assert client.thinker.prompt() == [("user", "Go"), ("assistant", "Well"), ("user", "Hi")]


@pytest.mark.parametrize("second", ["audio", "text"])
async def test_barge_in_cuts_each_reply_that_the_client_has_yet_to_play(second):
    async with session(Thinker(says("a" * 5000 + " b")), lasts(30)) as client:
        await client.write("Tell a story")
        first = await client.respond()
        behind = await client.respond(output_modalities=[second])
        await client.append(speech(QUESTION)[:48_000])
        cuts = {x.item_id: x.audio_end_ms for x in await client.settled() if x.type.endswith("truncated")}
    assert 0 < cuts.pop(first.output[0].id) < 30_000
    assert cuts == ({behind.output[0].id: 0} if second == "audio" else {})


async def test_a_reply_does_not_wait_behind_sound_that_the_client_has_stopped():
    async with session(Thinker(says("Well")), lasts(30)) as client:
        await client.write("Go")
        item_id = (await client.respond()).output[0].id
        await client.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=5)
        item_id = (await client.respond()).output[0].id
        await client.append(speech(QUESTION)[:48_000])
        cut = await client.next("conversation.item.truncated")
    assert (cut.item_id, cut.audio_end_ms > 0) == (item_id, True)


@pytest.mark.parametrize(
    ("edit", "fields", "left"),
    [("truncate", {"audio_end_ms": 300}, [("assistant", "one")]), ("delete", {}, [])],
)
async def test_a_turn_that_waited_is_answered_from_the_history_as_the_client_left_it(edit, fields, left):
    async with session(Thinker(says(STORY, ends=False)), lasts(4)) as client:
        await client.update(audio={"input": {"turn_detection": {"interrupt_response": False}}})
        await client.write("Count")
        await client.connection.response.create()
        item_id = (await client.next("response.output_audio.delta")).item_id
        await client.append(speech(QUESTION) + silence(1000), size=1 << 20)
        await client.next(TRANSCRIBED)
        await client.send(f"conversation.item.{edit}", item_id=item_id, **fields)
        await until(lambda: len(client.thinker.replies) == 2)
    assert client.thinker.prompt() == [("user", "Count"), *left, ("user", "Hi")]


async def test_truncate_cuts_the_words_with_the_sound():
    async with session(Thinker(says(STORY)), lasts(4)) as client:
        await client.write("Count")
        item_id = (await client.respond()).output[0].id
        await client.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=5000)
        assert "only 4000 ms" in (await client.next("error")).error.message
        await client.connection.conversation.item.truncate(
            item_id=item_id, content_index=0, audio_end_ms=2000
        )
        await client.write("Go on")
        await client.respond()
    assert client.thinker.prompt()[1] == ("assistant", "one two three four five")


@pytest.mark.parametrize(
    ("text", "heard"), [(STORY, "one two three"), ("今天天气很好我们去公园", "今天天气很")]
)
def test_a_reply_that_was_cut_off_is_taken_to_have_the_usual_pace(text, heard):
    spoken = PlaybackPosition(speed=1)
    spoken.text = text
    assert spoken.words_within(1) == heard


async def test_a_client_that_leaves_frees_every_stage():
    stages = Thinker(says("Well", ends=False)), Stage("talker"), Stage("code2wav")
    async with gateway(*stages) as apis:
        async with connect(apis.http.base_url) as client:
            await client.write("Hi")
            await client.connection.response.create()
            await client.next("response.output_audio.delta")
        await until(lambda: not any(x.open_calls for x in (*stages, apis.gateway.shutdown)))
        assert (await apis.metrics())["tutti_requests_total", "realtime", "cancelled", "chat"] == 1


@pytest.mark.parametrize(
    ("name", "zero", "loudest"), [("audio/pcmu", 0xFF, 0x80), ("audio/pcma", 0xD5, 0xAA)]
)
async def test_g711_both_ways(name, zero, loudest):
    assert Encoder(name).encode(silence(100))[:9] == bytes([zero]) * 9
    assert np.frombuffer(Decoder(name).decode(bytes([loudest]) * 800), "<i2")[1000] > 32_000
    async with session(Thinker(says("Yes")), lasts(1)) as client:
        await client.update(audio={way: {"format": {"type": name}} for way in ("input", "output")})
        await client.append(Encoder(name).encode(speech(QUESTION) + silence(1000)), size=160)
        sound = sound_of(await client.until("response.done"))
    assert len(sound) == 8000
    assert np.abs(np.fft.rfft(np.frombuffer(Decoder(name).decode(sound), "<i2"), 24_000)).argmax() == 400


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
async def test_pcm_at_another_rate_both_ways(rate):
    tone = (np.sin(np.arange(rate // 10) * 2 * np.pi * 1000 / rate) * 9000).astype("<i2").tobytes()
    async with session(Thinker(says("Yes")), lasts(1)) as client:
        given = {"format": {"type": "audio/pcm", "rate": rate}}
        # The SDK's types allow only 24,000, so the session that is shown is read without them.
        await client.send(
            "session.update", session={"audio": {"input": given | MANUAL["audio"]["input"], "output": given}}
        )
        assert (
            json.loads(await client.connection.recv_bytes())["session"]["audio"]["output"]["format"]["rate"]
            == rate
        )
        await client.append(tone, size=333)
        await client.connection.input_audio_buffer.commit()
        await client.connection.response.create()
        events = [await client.connection.recv()]
        while events[-1].type not in ("response.done", "error"):
            events.append(await client.connection.recv())
    heard = np.frombuffer(pcm_of(client.thinker.recordings[0]), "<i2")
    assert (len(heard), np.abs(np.fft.rfft(heard, 24_000)).argmax()) == (2400, 1000)
    said = np.frombuffer(sound_of(events), "<i2")
    assert (len(said), np.abs(np.fft.rfft(said)).argmax()) == (rate, 400)


async def test_one_call_is_kept_if_an_older_thinker_writes_two_against_parallel_tool_calls():
    async def calls(requests, write):
        await write(ACCEPTED["thinker"])
        made = [ToolCall(id=name, name="weather", arguments="{}") for name in "ab"]
        await write(ThinkResponse(delta=TextDelta(tool_calls=made)))
        await write(ThinkResponse(done=DONE))

    async with session(Thinker(calls)) as client:
        await client.update(tools=[{"type": "function", "name": "weather"}])
        await client.write("Is it cold?")
        response = await client.respond(parallel_tool_calls=False)
    assert [item.call_id for item in response.output] == ["a"]
    assert "tool_call_dropped" in response.model_dump_json()


async def test_a_tool_is_called_and_its_output_goes_back():
    call = ToolCall(id="call_1", name="weather", arguments='{"city": "Oslo"}')

    async def calls(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(tool_calls=[call])))
        await write(ThinkResponse(done=DONE))

    function = {"name": "weather", "parameters": {"type": "object"}}
    async with session(Thinker(calls)) as client:
        await client.update(tools=[{"type": "function", **function}])
        await client.write("Is it cold?")
        (made,) = (await client.respond()).output
        assert (made.type, made.name, made.arguments) == ("function_call", call.name, call.arguments)
        assert "response.function_call_arguments.done" in kinds(client.seen)
        output = {"type": "function_call_output", "call_id": made.call_id, "output": "-3"}
        await client.connection.conversation.item.create(item=output)
        await client.respond()
    prompt = client.thinker.replies[-1].prompt
    assert json.loads(prompt.tools[0]) == {"type": "function", "function": function}
    assert list(prompt.messages[1].tool_calls) == [call]
    assert (prompt.messages[2].tool_call_id, prompt.messages[2].parts[0].text) == ("call_1", "-3")


async def test_the_oldest_turns_go_when_the_context_is_full():
    async def counts(requests, write):
        if (tokens := 20 * len(thinker.prompt())) >= 100:
            raise InvalidRequestError("Too long.", code="context_length_exceeded")
        await write(ThinkResponse(accepted=Accepted(prompt_tokens=tokens)))
        await write(ThinkResponse(done=StageDone(finish_reason=FINISH_REASON_LENGTH)))

    async with session(thinker := Thinker(counts, max_model_len=100)) as client:
        await client.write("S", "system")
        turns = [await client.write(text) for text in "ABCD"]
        await client.update(truncation="disabled")
        await client.connection.response.create()
        assert (await client.next("error")).error.code == "context_length_exceeded"
        await client.update(truncation="auto")
        assert (await client.respond()).status == "incomplete"
    assert [text for _, text in thinker.prompt()] == ["S", "C", "D"]
    assert [x.item_id for x in client.seen if x.type == "conversation.item.deleted"] == [
        x.id for x in turns[:2]
    ]


def _item(**item):
    return {"type": "conversation.item.create", "item": item}


def _session(**session):
    return {"type": "session.update", "session": {"instructions": "Never applied.", **session}}


async def test_each_bad_event_gets_an_error_that_names_it_and_changes_nothing():
    text = [{"type": "input_text", "text": "x"}]
    picture = [{"type": "input_image", "image_url": "file:picture.png"}]
    cases = [
        ({}, "type"),
        ({"type": "output_audio_buffer.clear"}, "type"),
        ({"type": "input_audio_buffer.append", "audio": "*"}, "audio"),
        ({"type": "input_audio_buffer.append", "audio": "A" * (21 << 20)}, "15 MiB"),
        ({"type": "input_audio_buffer.commit"}, "100 ms"),
        ({"type": "response.cancel"}, "in progress"),
        ({"type": "response.create", "response": {"prompt": {"id": "x"}}}, "response.prompt"),
        ({"type": "conversation.item.delete", "item_id": "x"}, "names no item"),
        ({"type": "conversation.item.truncate", "item_id": "mine", "audio_end_ms": 0}, "no speech"),
        (_item(id="mine", role="user", content=text), "taken"),
        (_item(role="user", content=[]), "item.content"),
        (_item(role="user", content=picture), "data: URL"),
        (_item(role="user", content=[{"type": "input_text", "text": "\ud800"}]), "Unicode"),
        (_item(type="function_call", name="f", arguments="["), "item.arguments"),
        (_item(type="function_call_output", call_id="x", output=""), "item.call_id"),
        ({**_item(role="user", content=text), "previous_item_id": "x"}, "previous_item_id"),
        (_session(model="other"), "not served"),
        (_session(temperature=-1), "temperature"),
        (_session(tool_choice={"type": "mcp"}), "session.tool_choice.type"),
        (_session(audio={"output": {"voice": "zed"}}), "session.audio.output.voice"),
        (_session(audio={"input": {"format": {"type": "audio/pcm", "rate": 16}}}), "8000 to 96000"),
        (_session(audio={"input": {"turn_detection": {"type": "push_to_talk"}}}), "server_vad"),
        (_session(audio={"input": {"turn_detection": {"eagerness": "now"}}}), "eagerness"),
        (_session(audio={"input": {"turn_detection": {"idle_timeout_ms": 0}}}), "idle_timeout_ms"),
        (_session(audio={"output": {"format": {"type": "audio/pcmu", "rate": 16_000}}}), "8000"),
        (_session(audio={"input": {"turn_detection": {"threshold": 2}}}), "threshold"),
    ]
    async with session() as client:
        await client.connection.send(_item(id="mine", type="message", role="user", content=text))
        await client.connection.send_raw("{")
        assert (await client.next("error")).error.code == "invalid_json"
        for number, (event, cause) in enumerate(cases):
            await client.connection.send_raw(json.dumps({**event, "event_id": str(number)}))
            (refusal,) = await client.until("error")
            assert (refusal.error.event_id, refusal.error.type) == (str(number), "invalid_request_error")
            assert cause in refusal.error.message
        assert (await client.respond()).status == "completed"
    assert client.thinker.prompt() == [("user", "x")]


async def test_a_turn_that_fails_or_has_no_words_does_not_affect_the_next():
    async with session(Thinker(words=[TuttiError("ASR failed."), "", "Hello"])) as client:
        turn = speech(QUESTION) + silence(1000)
        await client.append(turn, size=1 << 20)
        assert "ASR failed." in (await client.next("error")).error.message
        assert (await client.next("response.done")).response.status == "failed"
        assert "conversation.item.input_audio_transcription.failed" in kinds(client.seen)
        await client.append(turn, size=1 << 20)
        assert (await client.next("response.done")).response.status_details.error.code == "no_speech"
        await client.append(turn, size=1 << 20)
        assert (await client.next("response.done")).response.status == "completed"
    assert client.thinker.prompt() == [("user", "Hello")]


@pytest.mark.parametrize("is_asked", [False, True])
async def test_a_deleted_turn_is_transcribed_no_further_unless_a_reply_waits_for_it(is_asked):
    may_transcribe = asyncio.Event()

    class Slow(Thinker):
        async def _either(self, requests, write):
            await may_transcribe.wait()
            await super()._either(requests, write)

    async with session(Slow()) as client:
        await client.update(**MANUAL)
        await client.append(silence(100))
        await client.connection.input_audio_buffer.commit()
        item = (await client.next("conversation.item.done")).item
        await until(lambda: client.thinker.open_calls)
        if is_asked:
            await client.connection.response.create()
        await client.connection.conversation.item.delete(item_id=item.id)
        await client.next("conversation.item.deleted")
        if is_asked:
            may_transcribe.set()
            assert (await client.next("response.done")).response.status == "completed"
        await until(lambda: not client.thinker.open_calls)
        await client.settled()
    assert TRANSCRIBED not in kinds(client.seen)


async def test_limits(monkeypatch):
    monkeypatch.setattr(input_buffer, "MAX_TURN_MS", 1000)
    monkeypatch.setattr(conversation, "MAX_ITEMS", 1)
    monkeypatch.setattr(connections, "MAX_SESSIONS", 1)
    async with session() as client:
        assert await refusal(client.apis) == (503, "too_many_sessions")
        await client.update(audio={"input": {"turn_detection": {"create_response": False}}})
        await client.append(speech(QUESTION)[: 48 * 1200])
        assert (await client.next("input_audio_buffer.speech_stopped")).audio_end_ms < 1100
        await client.update(**MANUAL)
        await client.append(silence(1100), size=1 << 20)
        assert (await client.next("error")).error.code == "input_audio_buffer_full"
        await client.connection.input_audio_buffer.commit()
        assert (await client.next("error")).error.code == "conversation_too_large"


async def test_long_open_turns_share_a_budget_that_short_ones_never_meet(monkeypatch):
    monkeypatch.setattr(admission, "MAX_OPEN_TURN_BYTES", 4 << 20)

    async def refusals(client, seconds):
        await client.append(silence(1000 * seconds), size=8 << 20)
        await client.send("conversation.item.retrieve", item_id="none")
        found = []
        while (error := (await client.next("error")).error).code != "item_not_found":
            found.append(error.message)
        return found

    async with session(Thinker(words=["Hello."])) as first:
        await first.update(**MANUAL)
        assert not await refusals(first, 80)
        async with connect(first.apis.http.base_url) as second:
            await second.update(**MANUAL)
            assert not await refusals(second, 50)
            assert "limit of 4 MiB" in (await refusals(second, 20))[0]
            await first.connection.input_audio_buffer.commit()
            await first.next("input_audio_buffer.committed")
            assert not await refusals(second, 20)
            assert await refusals(first, 80)
        await until(lambda: not first.apis.gateway.admission.open_turns._held)
        assert not await refusals(first, 80)


def socket(apis, path="/v1/realtime", **options):
    return websockets.connect(f"ws://{apis.http.base_url.netloc.decode()}{path}", proxy=None, **options)


async def refusal(apis, *path, **options):
    with pytest.raises(websockets.InvalidStatus) as caught:
        await socket(apis, *path, **options)
    response = caught.value.response
    return response.status_code, json.loads(response.body)["error"]["code"]


async def test_who_may_connect():
    key = {"additional_headers": {"authorization": "Bearer sesame"}}
    async with gateway(Stage("thinker"), api_key="sesame") as apis:
        assert await refusal(apis) == (401, "invalid_api_key")
        assert await refusal(apis, subprotocols=["openai-insecure-api-key.x"]) == (401, "invalid_api_key")
        assert await refusal(apis, origin="http://other.example", **key) == (403, "cross_origin")
        assert await refusal(apis, origin="null", **key) == (403, "cross_origin")
        assert await refusal(apis, "/v1/realtime?model=other", **key) == (404, "model_not_found")
        assert await refusal(apis, "/health", **key) == (404, "unknown_url")
        assert "WebSocket" in (await apis.http.get("/v1/realtime")).text
        page = {"subprotocols": ["realtime", "openai-insecure-api-key.sesame"]}
        async with socket(apis, origin=str(apis.http.base_url).rstrip("/"), **page) as browser:
            assert browser.subprotocol == "realtime"
        async with connect(apis.http.base_url, "sesame", model="toy-thinker") as client:
            assert client.seen[0].session.output_modalities == ["text"]
            await client.append(silence(100))
            assert (await client.next("error")).error.code == "unsupported_modality"


async def test_a_drain_lets_the_reply_finish_and_then_closes_every_session():
    may_end = asyncio.Event()

    async def slow(requests, write):
        await may_end.wait()
        await think(requests, write)

    async with session(Thinker(slow)) as busy, connect(busy.apis.http.base_url) as idle:
        await busy.write("Hi")
        await busy.connection.response.create()
        await busy.connection.response.create()
        assert (await busy.next("error")).error.code == "conversation_already_has_active_response"
        await until(lambda: open_calls(busy) == [1, 1, 1])
        busy.apis.gateway.shutdown.begin()
        assert (await idle.next("error")).error.code == "draining"
        assert await refusal(busy.apis) == (503, "draining")
        may_end.set()
        assert (await busy.next("response.done")).response.status == "completed"
        assert (await busy.next("error")).error.code == "draining"
        with pytest.raises(websockets.ConnectionClosed, match="1012"):
            await busy.connection.recv()
        await busy.apis.serving
