"""The reference throughout is transformers' Mimi on the whole reply's codes."""

import asyncio
import functools
import json
import shutil

import grpc
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import MimiModel

from tests.support.code2wav_calls import frames_named, vocode
from tests.support.golden import MINIMIND
from tests.support.mimi import FRAME_SAMPLES, reference_waveform, tiny_mimi
from tests.support.piper import channel_to, loaded
from tutti.catalogue import Model
from tutti.errors import SetupError
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti_code2wav.families.minimind_o import MimiVocoder
from tutti_code2wav.service import Code2Wav
from tutti_runtime.backends import Backend, select_backend

MODEL = Model(str(MINIMIND), "minimind-o")
PUBLISHED = StageSettings().codec_model
# The published window, and choices that the published config could have made.
WIDER = {"sliding_window": 250, "num_residual_layers": 2, "num_semantic_quantizers": 2, "rope_theta": 500.0}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def codes_of(frames, seed=0):
    return np.random.default_rng(seed).integers(2048, size=(frames, 8), dtype=np.int32)


def load(folder=None, plain=False):
    settings = StageSettings(device="cpu", threads=1, codec_model=str(folder or tiny_mimi()))
    return MimiVocoder(MODEL, Backend("cpu", settings) if plain else select_backend(settings), settings)


def chunks_of(vocoder, codes):
    stream = vocoder.open(VocodeStart())
    yield from stream.push({"mimi.codes": torch.tensor(codes)})
    yield from stream.end_segment()


def assert_same(samples, expected):
    assert samples.shape == expected.shape
    np.testing.assert_allclose(samples, expected, rtol=0, atol=1e-5)


@functools.cache
def stage():
    return loaded(Code2Wav, model=MODEL.checkpoint, codec_model=str(tiny_mimi()), max_num_seqs=8)


@pytest.fixture
async def say():
    async with channel_to(stage()) as channel:

        def say(*segments, size=1, **options):
            return vocode(
                Code2WavServiceStub(channel), frames_named("mimi.codes", *segments, size=size), **options
            )

        yield say


@pytest.mark.parametrize(("changes", "frames", "plain"), [({}, 42, False), (WIDER, 150, True)])
def test_streaming_equals_whole_decoding_past_the_attention_window(changes, frames, plain):
    folder, codes = tiny_mimi(**changes), codes_of(frames)
    vocoder, expected = load(folder, plain), reference_waveform(codes, folder)
    assert len(expected) == frames * FRAME_SAMPLES and expected.std() > 0.01
    sound = [vocoder.decode([chunk.job])[0] for chunk in chunks_of(vocoder, codes)]
    assert_same(torch.cat(sound).numpy(), expected.clip(-1, 1))


def test_the_published_weights_stream_as_transformers_decodes_them_whole():
    """The codes are those of a sung sweep. With 130 frames they outlast the attention window."""
    model, seconds = MimiModel.from_pretrained(PUBLISHED), torch.arange(10 * FRAME_SAMPLES) / 24_000
    sweep = 0.3 * torch.sin(2 * torch.pi * (150 + 200 * seconds) * seconds)
    codes = model.encode(sweep[None, None], num_quantizers=8).audio_codes.repeat(1, 1, 13)
    expected, vocoder = model.decode(codes).audio_values.flatten(), load(PUBLISHED)
    assert expected.std() > 0.05 and vocoder.info.sample_rate == 24_000
    sound = [vocoder.decode([chunk.job])[0] for chunk in chunks_of(vocoder, codes[0].T.numpy())]
    torch.testing.assert_close(torch.cat(sound), expected.clamp(-1, 1), rtol=0, atol=1e-4)


def test_a_batch_of_requests_at_different_positions_gives_each_its_own_sound():
    """One more request joins in each round, and each round decodes one chunk of every request."""
    vocoder, replies = load(), [codes_of(frames, frames) for frames in (60, 45, 34, 17, 4, 1)]
    streams, sounds = [chunks_of(vocoder, codes) for codes in replies], [[] for _ in replies]
    mixed = 0
    for joined in range(1, 12):
        batches = {}
        for stream, sound in zip(streams[:joined], sounds, strict=False):
            if chunk := next(stream, None):
                batches.setdefault(chunk.group, []).append((chunk.job, sound))
        for batch in batches.values():
            jobs = [job for job, _ in batch]
            mixed += len({job.before.frames for job in jobs}) > 1
            vocoder.decode(jobs[:1])  # As when a batch fails and is run again.
            for (_, sound), samples in zip(batch, vocoder.decode(jobs), strict=True):
                sound.append(samples)
    assert mixed > 1
    for sound, codes in zip(sounds, replies, strict=True):
        assert_same(torch.cat(sound).numpy(), reference_waveform(codes))


def test_the_work_and_the_state_of_a_chunk_do_not_grow():
    vocoder, costs = load(plain=True), []
    for chunk in chunks_of(vocoder, codes_of(63)):
        with FlopCounterMode(display=False) as counter:
            vocoder.decode([chunk.job])
        held = chunk.job.after.past.untyped_storage().nbytes()
        costs.append((counter.get_total_flops(), held))
    assert costs[-3] == costs[-1] and all(costs[-1])


async def test_eight_calls_share_steps(say):
    replies = [codes_of(20 - 2 * number, number) for number in range(8)]
    steps = stage().current_load().steps
    sounds = await asyncio.gather(*(say(codes, size=5) for codes in replies))
    assert stage().current_load().steps - steps < sum(len(sound.chunks) for sound in sounds)
    for sound, codes in zip(sounds, replies, strict=True):
        assert_same(sound.samples, reference_waveform(codes))


async def test_the_first_frame_is_decoded_at_once_whatever_the_framing_and_a_call_resumes(say):
    codes = codes_of(12)
    whole = await say(codes)
    assert (whole.sample_rate, whole.done.tokens, len(whole.chunks[0])) == (24_000, 12, FRAME_SAMPLES)
    assert (await say(codes, size=1000)).audio == whole.audio
    assert np.array_equal((await say(codes, resume=4000)).samples, whole.samples[4000:])
    assert (await say()).audio == []


async def test_the_talkers_own_ids_are_refused(say):
    with pytest.raises(grpc.aio.AioRpcError, match="holds the code 2048,"):
        await say(np.full((1, 8), 2048, np.int32))


@pytest.mark.parametrize("change", [{"model_type": "encodec"}, {"use_causal_conv": False}])
def test_a_codec_that_cannot_be_streamed_is_refused(change, tmp_path):
    config = json.loads((tiny_mimi() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(SetupError, match=f"has the {next(iter(change))} .* --codec-model"):
        load(tmp_path)


def test_a_weight_of_the_decoder_that_would_be_ignored_is_refused(tmp_path):
    path = shutil.copytree(tiny_mimi(), tmp_path / "mimi") / "model.safetensors"
    weights = load_file(tiny_mimi() / path.name)
    save_file(weights | {"decoder.layers.0.conv.extra": torch.ones(1)}, path)
    with pytest.raises(SetupError, match="unexpected weights"):
        load(path.parent)
