"""What may start a turn or hold a slot, with scripted stages and the real voice-activity model."""

import base64

import numpy as np
import pytest

from tests.gateway.api.realtime.client import TRANSCRIBED, connect, kinds, silence, speech
from tests.gateway.api.realtime.test_session import QUESTION, Thinker, lasts, open_calls, says, session
from tests.gateway.scripted import DONE, until
from tests.gateway.scripted import QUESTION as CHAT
from tests.support import asterisk, clips
from tutti.v1.prompt_pb2 import Recording, Segment, TranscriptDone
from tutti.v1.stage_pb2 import Notice
from tutti.v1.thinker_pb2 import HearResponse
from tutti_gateway.api.realtime.audio.formats import BYTES_PER_MS
from tutti_gateway.api.realtime.audio.input_buffer import InputAudioBuffer
from tutti_gateway.api.realtime.audio.voice_activity import WINDOW_MS, VoiceActivity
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
