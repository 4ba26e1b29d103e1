"""What may start a turn or hold a slot, with scripted stages and the real voice-activity model."""

import base64

import numpy as np
import pytest

from tests.gateway.api.realtime.client import MANUAL, TRANSCRIBED, connect, kinds, silence, sound_of, speech
from tests.gateway.api.realtime.test_session import QUESTION, STORY, Thinker, lasts, open_calls, says, session
from tests.gateway.scripted import ACCEPTED, DONE, until
from tests.gateway.scripted import QUESTION as CHAT
from tests.support import asterisk, clips
from tutti.sound import BYTES_PER_MS
from tutti.v1.prompt_pb2 import Recording, Segment, TranscriptDone
from tutti.v1.stage_pb2 import Notice
from tutti.v1.talker_pb2 import TalkResponse, WordTime, WordTimes
from tutti.v1.thinker_pb2 import HearResponse
from tutti_gateway.api.realtime.audio.voice_activity import WINDOW_MS, VoiceActivity
from tutti_gateway.api.realtime.turns.input_buffer import InputAudioBuffer
from tutti_gateway.api.realtime.turns.user_turns import AFTER_FALSE_INTERRUPTION, AFTER_IDLE_TIMEOUT
from tutti_gateway.api.schemas.realtime import TurnDetection

# Silero's probabilities for two notes of a jazz recording.
NOTES = [
    0.03,
    0.89,
    0.89,
    0.96,
    0.96,
    0.93,
    0.78,
    0.63,
    0.55,
    0.35,
    0.25,
    *[0.15] * 9,
    0.65,
    0.85,
    0.93,
    0.85,
]


async def test_clients_that_mute_in_a_pause_give_up_their_slots_and_can_go_on():
    async with (
        session(code2wav=lasts(30), max_concurrent_requests=2, max_queued_requests=0) as first,
        connect(first.apis.http.base_url) as second,
    ):
        queue = first.apis.gateway.admission.replies
        for count, client in enumerate((first, second), 1):
            await client.append(speech(QUESTION) + silence(350), size=1 << 20)
            await until(lambda count=count: len(first.thinker.replies) == count)
        await until(lambda: not queue.running)
        assert (await first.apis.chat(CHAT)).status_code == 200
        await first.append(silence(600))
        assert (await first.next("response.done")).response.status == "completed"


@pytest.mark.parametrize(("during_reply", "starts"), [(False, 1), (True, 0)])
def test_a_doubtful_sound_starts_a_turn_only_between_replies(monkeypatch, during_reply, starts):
    notes = iter(NOTES)
    monkeypatch.setattr(VoiceActivity, "probabilities", lambda *_: [next(notes)])
    buffer = InputAudioBuffer(TurnDetection())
    assert len(buffer.add(bytes(len(NOTES) * WINDOW_MS * BYTES_PER_MS), during_reply)) == starts


def test_a_turn_does_not_change_how_the_next_sound_is_scored(monkeypatch):
    score, window, scores = VoiceActivity.probabilities, WINDOW_MS * BYTES_PER_MS, []
    monkeypatch.setattr(VoiceActivity, "probabilities", lambda *x: scores.extend(p := score(*x)) or p)

    def scores_after(windows):
        buffer = InputAudioBuffer(TurnDetection())
        buffer.add(speech(QUESTION)[: windows * window])
        while not buffer.add(bytes(window)):
            pass
        scores.clear()
        buffer.add(speech(QUESTION)[: 8 * window])
        return list(scores)

    assert scores_after(20) == scores_after(40) != []


def pcm_at_24k(samples):
    resampled = np.interp(np.arange(len(samples) * 3 // 2) / 1.5, np.arange(len(samples)), samples)
    return (resampled * 32767).astype("<i2").tobytes()


async def test_music_lets_a_reply_go_on_and_one_word_stops_it():
    try:
        tune, (_, word) = asterisk.music(3, name="reno_project-system"), asterisk.prompt("vm-no")
    except asterisk.UnavailableError as error:
        pytest.skip(str(error))
    music = silence(500) + pcm_at_24k(tune) + silence(500)
    assert InputAudioBuffer(TurnDetection()).add(music), "This music should pass for speech at first."
    async with session(Thinker(says("Well", ends=False)), lasts(1)) as client:
        await client.write("Tell a story")
        await client.connection.response.create()
        await client.next("response.output_audio.delta")
        await client.append(music)
        assert "input_audio_buffer.speech_started" not in kinds(await client.settled())
        assert open_calls(client) == [1, 1, 1]
        await client.append(pcm_at_24k(word))
        assert (await client.next("response.done")).response.status_details.reason == "turn_detected"


@pytest.mark.parametrize("commits", [False, True])
async def test_a_reply_goes_on_after_an_interruption_without_words(commits):
    async with session(Thinker(says(STORY), words=["", ""]), lasts(30)) as client:
        await client.update(**MANUAL if commits else {})
        await client.write("Count")
        item_id = (await client.respond()).output[0].id
        await client.append(speech(QUESTION), size=1 << 20)
        await client.send("conversation.item.truncate", item_id=item_id, audio_end_ms=6000)
        await client.append(silence(800))
        if commits:
            await client.connection.input_audio_buffer.commit()
            await client.connection.response.create()
        assert sound_of(await client.until("response.done"))
    assert client.thinker.prompt()[1:] == [("assistant", "one two"), ("user", AFTER_FALSE_INTERRUPTION)]


async def test_a_sound_without_words_does_not_restart_a_reply_that_the_client_stopped():
    async with session(Thinker(says(STORY), words=[""]), lasts(30)) as client:
        await client.write("Count")
        item_id = (await client.respond()).output[0].id
        await client.send("conversation.item.truncate", item_id=item_id, audio_end_ms=6000)
        await client.append(speech(QUESTION) + silence(800), size=1 << 20)
        assert (await client.next("response.done")).response.status_details.error.code == "no_speech"


async def test_the_history_is_cut_at_the_talkers_word_times():
    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        async for request in requests:
            times = [(3, 0, 0.2), (7, 0.2, 3), (13, 3, 3.2)]
            words = [WordTime(text_end=end, start_seconds=a, end_seconds=b) for end, a, b in times]
            await write(TalkResponse(words=WordTimes(words=words)))
            await write(TalkResponse(frame=request.frame))
        await write(TalkResponse(done=DONE))

    async with session(Thinker(says("one two three")), lasts(4)) as client:
        client.talker.script = talk
        await client.write("Count")
        item_id = (await client.respond()).output[0].id
        for ms, heard in ((3150, "one two three"), (1700, "one two"), (1500, "one"), (150, "one"), (50, "")):
            await client.send("conversation.item.truncate", item_id=item_id, audio_end_ms=ms)
            await client.send("conversation.item.retrieve", item_id=item_id)
            assert (await client.next("conversation.item.retrieved")).item.content[0].transcript == heard


async def test_the_idle_timeout_starts_a_reply_and_does_not_run_while_one_plays():
    triggered = "input_audio_buffer.timeout_triggered"
    async with session(Thinker(says(STORY), words=[""]), lasts(30)) as client:
        await client.update(audio={"input": {"turn_detection": {"idle_timeout_ms": 1024}}})
        await client.append(silence(1000))
        assert not await client.settled()
        await client.append(silence(100))
        timeout, committed, *events = await client.until("response.done")
        assert (timeout.type, timeout.audio_start_ms, timeout.audio_end_ms) == (triggered, 0, 1024)
        assert (committed.item_id, bool(sound_of(events))) == (timeout.item_id, True)
        assert client.thinker.prompt() == [("user", AFTER_IDLE_TIMEOUT)]
        await client.append(silence(3000))
        assert triggered not in kinds(await client.settled())
        await client.send(
            "conversation.item.truncate", item_id=events[-1].response.output[0].id, audio_end_ms=0
        )
        await client.append(silence(1100))
        assert 4050 < (await client.next(triggered)).audio_start_ms <= 4100


async def test_one_long_append_gives_one_idle_timeout():
    async with session(Thinker(says(STORY), words=[""]), lasts(30)) as client:
        await client.update(audio={"input": {"turn_detection": {"idle_timeout_ms": 100}}})
        await client.append(silence(2000), size=1 << 20)
        assert kinds(await client.settled()).count("input_audio_buffer.timeout_triggered") == 1


async def test_a_file_as_an_items_audio_is_read_as_a_file_with_its_warnings():
    file, thinker, received = clips.encode(np.zeros(8000), 8000, "flac"), Thinker(), []
    others = thinker.script

    async def script(requests, write):
        if not isinstance(thinker.starts[-1], Recording):
            return await others(requests, write)
        received.extend([request.media_piece async for request in requests])
        await write(HearResponse(segment=Segment(text="Hi")))
        done = TranscriptDone(stage=DONE, duration_seconds=1, notices=[Notice(code="media_truncated")])
        return await write(HearResponse(done=done))

    thinker.script = script
    async with session(thinker) as client:
        part = {"type": "input_audio", "audio": base64.b64encode(file).decode()}
        await client.send(
            "conversation.item.create", item={"type": "message", "role": "user", "content": [part]}
        )
        heard = await client.next(TRANSCRIBED)
        assert (received, heard.usage.seconds) == ([file], 1)
        assert heard.warnings[0]["code"] == (await client.respond()).warnings[0]["code"] == "media_truncated"
