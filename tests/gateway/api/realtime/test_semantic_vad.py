"""`semantic_vad`, with the real Smart Turn and recordings of a person."""

import logging
import runpy
import threading

import numpy as np
import pytest

from tests.gateway.api.realtime.client import silence, speech
from tests.gateway.api.realtime.test_session import QUESTION, session
from tests.gateway.api.realtime.test_turns import pcm_at_24k
from tests.gateway.scripted import until
from tests.support import asterisk, smart_turn
from tutti import hub
from tutti_gateway.api.realtime.turns.input_buffer import InputAudioBuffer
from tutti_gateway.api.realtime.turns.smart_turn import features
from tutti_gateway.api.realtime.turns.turn_model import TurnModel
from tutti_gateway.api.schemas.realtime import TurnDetection

SEMANTIC = {"audio": {"input": {"turn_detection": {"type": "semantic_vad"}}}}
STOPPED = "input_audio_buffer.speech_stopped"


def recording(name):
    try:
        return pcm_at_24k(asterisk.prompt(name)[1])
    except asterisk.UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("length", [1, 20_001, 128_000, 150_000])
def test_the_features_are_those_of_the_makers(length):
    reference = runpy.run_path(str(smart_turn.reference_file()))["compute_whisper_log_mel_features"]
    samples = np.resize(np.frombuffer(speech(QUESTION, 16_000), "<i2") / np.float32(32768), length)
    last_seconds = np.concatenate((np.zeros(128_000, np.float32), samples))[-128_000:]
    np.testing.assert_allclose(features(samples), reference(last_seconds), atol=1e-4)


async def test_a_finished_sentence_ends_its_turn_soon_and_an_unfinished_one_waits():
    whole = recording("conf-onlyperson")  # "You are currently the only person in this conference."
    start = whole[: 48 * 1500]
    async with session(turn_model=str(smart_turn.model_file())) as client:
        shown = await client.update(**SEMANTIC)
        assert shown.audio.input.turn_detection.eagerness == "auto"
        await client.append(start + silence(1000))
        assert [event.type for event in await client.settled()] == ["input_audio_buffer.speech_started"]
        await client.connection.input_audio_buffer.clear()
        await client.append(whole + silence(200))
        assert not hasattr(await client.next(STOPPED), "warnings")
        assert (await client.next("response.done")).response.status == "completed"


@pytest.mark.parametrize(
    ("completeness", "silences"), [(0.99, [224, 256, 256, 576]), (0.01, [576, 2016, 2016, 4000])]
)
def test_eagerness_sets_the_silence(completeness, silences):
    def silence_ms(eagerness):
        buffer = InputAudioBuffer(
            TurnDetection(type="semantic_vad", eagerness=eagerness), lambda _: completeness
        )
        buffer.add(speech(QUESTION)[: 48 * 32 * 30])
        while not buffer.pause:
            buffer.add(silence(32))
        return 32 + next(ms for ms in range(32, 9000, 32) if buffer.add(silence(32)))

    assert [*map(silence_ms, ("high", "medium", "auto", "low"))] == silences


def test_a_change_to_server_vad_holds_for_a_pause_that_was_judged():
    buffer = InputAudioBuffer(TurnDetection(type="semantic_vad"), lambda _: 0.01)
    assert len(buffer.add(speech(QUESTION)[: 48 * 32 * 30] + silence(400))) == 1
    buffer.set_turn_detection(TurnDetection())
    assert buffer.add(silence(400))


async def test_a_transcription_session_keeps_more_of_the_silence_after_the_last_word():
    ends = {}
    for kind in ("realtime", "transcription"):
        async with session(turn_model="none") as client:
            await client.update(type=kind, **SEMANTIC)
            await client.append(speech(QUESTION) + silence(800), size=1 << 20)
            stopped = await client.next(STOPPED)
            ends[kind] = stopped.audio_end_ms
            assert stopped.warnings[0]["code"] == "turn_model_unavailable"
    assert ends["transcription"] - ends["realtime"] == 128


@pytest.mark.parametrize(("content", "cause"), [(None, "no file"), (b"text", "is not Smart Turn")])
async def test_without_the_model_silence_decides_with_a_warning(tmp_path, caplog, content, cause):
    file = tmp_path / "model.onnx"
    if content:
        file.write_bytes(content)
    with caplog.at_level(logging.WARNING):
        async with session(turn_model=str(file)) as client:
            await client.update(**SEMANTIC)
            await client.append(speech(QUESTION) + silence(800))
            assert (await client.next(STOPPED)).warnings[0]["code"] == "turn_model_unavailable"
            assert (await client.next("response.done")).response.status == "completed"
            await until(lambda: cause in caplog.text)


async def test_no_turn_waits_for_the_download(monkeypatch):
    arrived, file = threading.Event(), smart_turn.model_file()
    monkeypatch.setattr(hub.ModelFiles, "get", lambda *_: arrived.wait(60) and file)
    model = TurnModel("example/not-cached")
    model.prepare()
    assert model.probability(silence(100)) is None
    arrived.set()
    await until(lambda: model.probability(silence(100)) is not None)
