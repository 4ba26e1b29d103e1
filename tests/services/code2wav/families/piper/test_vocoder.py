"""The reference throughout is ONNX Runtime on the voice's own graph."""

import asyncio
import functools

import grpc
import numpy as np
import pytest
import torch

from tests.support.code2wav_calls import frames_named, open_call, vocode
from tests.support.piper import HIGH, MEDIUM, SPEAKERS, Reference, channel_to, edited_voice, loaded, trio
from tutti import tensors
from tutti.catalogue import resolve
from tutti.errors import SetupError
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Sampling
from tutti.v1.talker_pb2 import TalkRequest, TalkStart
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame
from tutti_code2wav.families.piper.vocoder import PiperVocoder
from tutti_code2wav.service import Code2Wav
from tutti_runtime.backends import select_backend
from tutti_talker.service import Talker

# It ends in a comma, after which the talker adds no pause.
TEXT = "Peter's yellow umbrella,"
HOP = 256


@pytest.fixture(scope="module")
def trio_path(tmp_path_factory):
    return trio(tmp_path_factory.mktemp("voices"))


@pytest.fixture(scope="module")
def original(trio_path):
    reference = functools.cache(Reference)

    @functools.cache
    def say(voice, text=TEXT):
        name, _, speaker = voice.partition("/")
        return reference(trio_path if speaker else name).say(text, SPEAKERS.get(speaker))

    return say


@pytest.fixture(scope="module")
def stage(trio_path):
    return loaded(Code2Wav, MEDIUM, HIGH, trio_path, max_num_seqs=8)


@pytest.fixture
async def stub(stage):
    async with channel_to(stage) as channel:
        yield Code2WavServiceStub(channel)


frames_of = functools.partial(frames_named, "piper.latent")


def assert_same(samples, expected):
    np.testing.assert_allclose(samples, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("voice", "rate"), [(MEDIUM, 22050), (HIGH, 22050), ("trio/bob", 16000)])
async def test_streamed_equals_whole(stub, original, voice, rate):
    latent, expected = original(voice)
    sound = await vocode(stub, frames_of(latent), voice)
    assert_same(sound.samples, expected)
    sizes = [len(chunk) for chunk in sound.chunks]
    assert len(sizes) > 2 and sizes[0] < sizes[1]
    assert [audio.position for audio in sound.audio] == [0, *np.cumsum(sizes)[:-1]]
    assert sound.sample_rate == rate
    assert (sound.done.tokens, sound.done.finish_reason) == (len(latent), FINISH_REASON_STOP)


async def test_both_halves_equal_the_whole_graph_and_sentences_end_in_a_pause(stub, original, trio_path):
    async with channel_to(loaded(Talker, MEDIUM, trio_path)) as channel:

        async def speak(voice, text):
            start = TalkStart(voice=voice, sampling=Sampling(temperature=0))
            requests = [TalkRequest(start=start), TalkRequest(frame=Frame(text=text))]
            call = TalkerServiceStub(channel).Talk(iter(requests))
            responses = [response async for response in call]
            frames = [response.frame for response in responses if response.HasField("frame")]
            sound = await vocode(stub, frames, voice)
            assert sound.done.tokens == responses[-1].done.tokens > 0, (voice, responses[-1], sound.done)
            return sound.samples

        for voice in (MEDIUM, "trio/bob"):
            assert_same(await speak(voice, f"{TEXT} "), original(voice)[1])
        sentence = np.abs(await speak(MEDIUM, "It is raining."))
    assert sentence[-22050 // 4 :].max() < 0.02 and 0.2 < sentence.max() < 1


async def test_chunks_do_not_depend_on_how_latent_frames_were_split(stub, original):
    (first, first_sound), (second, second_sound) = original(MEDIUM), original(MEDIUM, "Go.")
    whole = await vocode(stub, frames_of(first, second))
    assert_same(whole.samples, np.concatenate([first_sound, second_sound]))
    for size in (1, 7):
        assert (await vocode(stub, frames_of(first, second, size=size))).audio == whole.audio


async def test_latent_frames_left_at_the_end_of_input_are_decoded(stub, original):
    latent, expected = original(MEDIUM, "Go.")
    sound = await vocode(stub, [Frame(tensors={"piper.latent": tensors.encode(latent)})])
    assert_same(sound.samples, expected)


async def test_eight_requests_at_once_each_get_their_own_sound(stub, stage, original):
    cases = [(voice, text) for voice in (MEDIUM, "trio/ann") for text in (TEXT, "Go.", "Not now.", "A")]
    inputs = [(frames_of(original(voice, text)[0]), voice) for voice, text in cases]
    steps = stage.current_load().steps
    sounds = await asyncio.gather(*(vocode(stub, *arguments) for arguments in inputs))
    for sound, case in zip(sounds, cases, strict=True):
        assert_same(sound.samples, original(*case)[1])
    assert stage.current_load().steps - steps < sum(len(sound.chunks) for sound in sounds)


def test_one_batch_holds_any_windows_of_any_speakers(original, trio_path):
    settings = StageSettings(voice=(str(trio_path),), device="cpu", threads=1)
    vocoder = PiperVocoder(resolve("piper"), select_backend(settings), settings)
    jobs, expected = [], []
    for voice, text in [("trio/bob", TEXT), ("trio/ann", "Go."), ("trio/cy", "A")]:
        latent, samples = original(voice, text)
        stream = vocoder.open(VocodeStart(voice=voice))
        jobs += [chunk.job for chunk in stream.push({"piper.latent": torch.tensor(latent)})]
        jobs += [chunk.job for chunk in stream.end_segment()]
        expected.append(samples)
    assert_same(torch.cat(vocoder.decode(jobs)), np.concatenate(expected))


async def test_resuming_gives_the_rest_and_skips_the_work_before(stub, stage, original):
    frames = list(frames_of(original(MEDIUM)[0]))
    whole = await vocode(stub, frames)
    for position in (whole.audio[1].position, whole.audio[2].position + 77, len(whole.samples)):
        steps = stage.current_load().steps
        sound = await vocode(stub, frames, resume=position)
        assert np.array_equal(sound.samples, whole.samples[position:])
        assert all(audio.position == position for audio in sound.audio[:1])
        assert stage.current_load().steps - steps == len(sound.chunks)


async def test_max_tokens_caps_the_latent_frames(stub, original):
    latent, _ = original(MEDIUM, "Go.")
    for limit, reason in [(1, FINISH_REASON_LENGTH), (len(latent), FINISH_REASON_STOP)]:
        sound = await vocode(stub, frames_of(latent, size=9), max_tokens=limit)
        assert (len(sound.samples), sound.done.tokens, sound.done.finish_reason) == (
            limit * HOP,
            limit,
            reason,
        )


async def test_sampling_is_reported_or_refused(stub):
    sound = await vocode(stub, [], temperature=0.5, top_p=0.9, top_k=0, seed=1)
    assert [(notice.code, notice.message.split(": ")[1]) for notice in sound.notices] == [
        ("no_effect", "temperature, top_p.")
    ]
    assert (sound.audio, sound.done.finish_reason) == ([], FINISH_REASON_STOP)
    with pytest.raises(grpc.aio.AioRpcError, match="cannot honour stop"):
        await vocode(stub, [], stop=["x"])


async def test_a_request_that_overflows_fails_alone(stub, original):
    latent, expected = original(MEDIUM, "Go.")
    inputs = [latent, np.full_like(latent, 3e38), latent]
    calls = (vocode(stub, frames_of(each)) for each in inputs)
    first, failure, last = await asyncio.gather(*calls, return_exceptions=True)
    assert "overflowed" in failure.details()
    assert_same(first.samples, expected)
    assert_same(last.samples, expected)


async def test_a_closed_stream_leaves_no_work(stub, stage):
    steps = stage.current_load().steps
    call = open_call(stub, frames_of(np.zeros((4000, 192), "f4")))
    while not (await call.read()).HasField("audio"):
        pass
    call.cancel()
    while (load := stage.describe().load).streams or load.sequences:
        await asyncio.sleep(0.01)
    assert 0 < load.steps - steps < 25


def test_an_unknown_operation_is_refused(tmp_path):
    def edit(model):
        next(node for node in reversed(model.graph.node) if node.op_type == "Tanh").op_type = "Softsign"

    with pytest.raises(SetupError, match=r"voice odd cannot be used.*Softsign"):
        loaded(Code2Wav, edited_voice(tmp_path, "odd", edit))


@pytest.mark.parametrize(("voice", "error"), [("trio/bob", 0.003), (HIGH, 0.01)])
async def test_with_int8_both_halves_stay_close_to_the_whole_graph(original, trio_path, voice, error):
    """`error` is the limit in int16. bfloat16 may have ten times as much."""
    model = HIGH if voice == HIGH else trio_path
    latent, samples = original(voice)
    start = TalkStart(voice=voice, sampling=Sampling(temperature=0))
    requests = [TalkRequest(start=start), TalkRequest(frame=Frame(text=f"{TEXT} "))]
    async with channel_to(loaded(Talker, model, quantization="int8")) as channel:
        responses = [x async for x in TalkerServiceStub(channel).Talk(iter(requests))]
    found = [tensors.decode(x.frame.tensors["piper.latent"]) for x in responses if x.HasField("frame")]
    assert np.linalg.norm(np.concatenate(found) - latent) < 0.001 * np.linalg.norm(latent)
    vocoder = loaded(Code2Wav, model, quantization="int8", max_num_seqs=8)
    async with channel_to(vocoder) as channel:
        calls = (vocode(Code2WavServiceStub(channel), frames_of(x), voice) for x in (latent, latent[:40]))
        sound, _ = await asyncio.gather(*calls)
        alone = await vocode(Code2WavServiceStub(channel), frames_of(latent), voice)
    is_int16 = vocoder.info.dtype == "int16"
    assert np.linalg.norm(sound.samples - samples) < (1 if is_int16 else 10) * error * np.linalg.norm(samples)
    assert not is_int16 or sound.audio == alone.audio


def test_bfloat16_is_not_called_unused_where_it_selects_int16(caplog):
    vocoder = loaded(Code2Wav, MEDIUM, dtype="bfloat16")
    assert ("--dtype has no effect" in caplog.text) == (vocoder.info.dtype == "float32")
