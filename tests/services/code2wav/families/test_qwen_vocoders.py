"""The reference throughout is transformers on the whole reply's codes."""

import asyncio
import functools
import json
import shutil

import grpc
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.code2wav_calls import frames_named, vocode
from tests.support.piper import channel_to, loaded
from tests.support.qwen import reference_model, tiny
from tests.support.reference_vocoders import STREAMED_ERROR, reference_mel, reference_waveform, relative_error
from tutti.catalogue import Model
from tutti.errors import SetupError
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti.v1.stage_pb2 import FINISH_REASON_STOP, Sampling
from tutti_code2wav.families.qwen2_5_omni.vocoder import Qwen25OmniVocoder
from tutti_code2wav.families.qwen3_omni import Qwen3OmniVocoder
from tutti_code2wav.service import Code2Wav
from tutti_code2wav.streaming.code_stream import CodeJob
from tutti_code2wav.streaming.windows import Window
from tutti_runtime.backends import Backend, select_backend
from tutti_runtime.families.qwen_omni.tensor_names import QWEN2_5_CODES, QWEN3_CODES

QWEN2_5, QWEN3 = "qwen2_5_omni", "qwen3_omni_moe"
FAMILY = {QWEN2_5: Qwen25OmniVocoder, QWEN3: Qwen3OmniVocoder}
NAME = {QWEN2_5: QWEN2_5_CODES, QWEN3: QWEN3_CODES}
WIDTH, CODE_COUNT = {QWEN2_5: 1, QWEN3: 4}, {QWEN2_5: 81, QWEN3: 64}
# Three chunks or more, the last of them partly filled. Qwen3-Omni's is past its attention window.
FRAMES = {QWEN2_5: 77, QWEN3: 21}
# Unlike the tiny defaults: the published BigVGAN's blocks, which reach furthest, and shared key heads.
WIDER = {
    QWEN2_5: {
        "token2wav_config": {
            "bigvgan_config": {
                "resblock_kernel_sizes": [3, 7, 11],
                "resblock_dilation_sizes": [[1, 3, 5]] * 3,
            }
        }
    },
    QWEN3: {"code2wav_config": {"num_key_value_heads": 1, "attention_bias": True, "rope_theta": 500}},
}

both = pytest.mark.parametrize("kind", FAMILY)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def codes_of(kind, frames=None, seed=0):
    shape = (FRAMES[kind] if frames is None else frames, WIDTH[kind])
    return np.random.default_rng(seed).integers(CODE_COUNT[kind], size=shape, dtype=np.int32)


def load(kind, folder=None, plain=False):
    settings = StageSettings(device="cpu", threads=1)
    backend = Backend("cpu", settings) if plain else select_backend(settings)
    return FAMILY[kind](Model(str(folder or tiny(kind)), kind), backend, settings)


family = functools.cache(load)


def chunks_of(vocoder, codes, voice="Chelsie", seed=0):
    stream = vocoder.open(VocodeStart(voice=voice, sampling=Sampling(seed=seed)))
    yield from stream.push({vocoder.info.takes[0].name: torch.tensor(codes)})
    yield from stream.end_segment()


def streamed(vocoder, *arguments):
    return torch.cat([vocoder.decode([chunk.job])[0] for chunk in chunks_of(vocoder, *arguments)]).numpy()


def assert_same(samples, expected):
    assert samples.shape == expected.shape
    np.testing.assert_allclose(samples, expected, rtol=0, atol=2e-5)


@functools.cache
def stage_of(kind):
    return loaded(Code2Wav, model=str(tiny(kind)), max_num_seqs=8)


@pytest.fixture
async def say(kind):
    async with channel_to(stage_of(kind)) as channel:

        def say(*segments, size=1, seed=0, **options):
            frames = frames_named(NAME[kind], *segments, size=size)
            return vocode(Code2WavServiceStub(channel), frames, seed=seed, **options)

        yield say


@pytest.mark.parametrize(("overrides", "plain"), [({}, False), (WIDER[QWEN3], True)])
def test_qwen3_streams_exactly(overrides, plain):
    codes = codes_of(QWEN3, 69)
    expected = reference_waveform(QWEN3, codes, model=reference_model(QWEN3, **overrides))
    assert len(expected) == 1920 * 69 - 555 and expected.std() > 0.01
    assert_same(streamed(load(QWEN3, tiny(QWEN3, **overrides), plain), codes), expected)


@pytest.mark.parametrize(("voice", "plain"), [("Chelsie", False), ("Ethan", True)])
def test_qwen2_5_in_one_chunk_equals_transformers(voice, plain):
    vocoder, codes = family(QWEN2_5, plain=plain), codes_of(QWEN2_5)
    start = next(chunks_of(vocoder, codes, voice, seed=5)).job.before
    job = CodeJob(Window(torch.tensor(codes).long(), 0, len(codes)), start)
    (samples,) = vocoder.decode([job])
    expected = reference_waveform(QWEN2_5, codes, voice, seed=5)
    assert expected.std() > 0.01
    assert relative_error(job.after.mel.rows, reference_mel(codes, voice, seed=5)) < 1e-5
    assert_same(samples.numpy(), expected)


def test_qwen2_5_streams_close_to_the_whole_and_bigvgan_streams_exactly():
    model, vocoder = (
        reference_model(QWEN2_5, **WIDER[QWEN2_5]),
        load(QWEN2_5, tiny(QWEN2_5, **WIDER[QWEN2_5])),
    )
    codes, mel, sound = codes_of(QWEN2_5, 125), [], []
    for chunk in chunks_of(vocoder, codes):
        sound += vocoder.decode([chunk.job])
        mel.append(chunk.job.after.mel.rows[chunk.job.before.frames - chunk.job.after.frames :])
    assert len(sound[0]) == 12 * 240
    mel, sound, bigvgan = torch.cat(mel), torch.cat(sound), model.token2wav.code2wav_bigvgan_model
    assert_same(sound, bigvgan(mel.T[None]))
    whole = reference_mel(codes, model=model)
    assert relative_error(mel, whole) < 1e-3
    assert relative_error(sound, bigvgan(whole.T[None])) < STREAMED_ERROR


@both
def test_a_batch_of_requests_at_different_positions_gives_each_its_own_sound(kind):
    """Two more requests join in each round, and each round decodes one chunk of every request."""
    vocoder = family(kind)
    lengths = {QWEN2_5: [61, 77, 30, 50, 49, 35, 26, 60], QWEN3: [47, 62, 43, 13, 7, 5, 2, 1]}[kind]
    cases = [(codes_of(kind, frames, n), ("Chelsie", "Ethan")[n % 2], n) for n, frames in enumerate(lengths)]
    streams, sounds = [chunks_of(vocoder, *case) for case in cases], [[] for _ in cases]
    mixed = 0
    for joined in range(2, 30, 2):
        batches = {}
        for stream, sound in zip(streams[:joined], sounds, strict=False):
            if chunk := next(stream, None):
                batches.setdefault(chunk.group, []).append((chunk.job, sound))
        for batch in batches.values():
            jobs = [job for job, _ in batch]
            if len({job.before.frames for job in jobs}) > 1:
                mixed += 1
                vocoder.decode(jobs[:1])  # As when a batch fails and is run again.
            for (_, sound), samples in zip(batch, vocoder.decode(jobs), strict=True):
                sound.append(samples)
    assert mixed
    for sound, case in zip(sounds, cases, strict=True):
        assert_same(torch.cat(sound).numpy(), streamed(vocoder, *case))


@both
async def test_eight_calls_share_steps(kind, say):
    replies = [codes_of(kind, FRAMES[kind] - 2 * number, number) for number in range(8)]
    steps = stage_of(kind).current_load().steps
    sounds = await asyncio.gather(*(say(codes, size=5, seed=seed) for seed, codes in enumerate(replies)))
    assert stage_of(kind).current_load().steps - steps < sum(len(sound.chunks) for sound in sounds)
    for seed, (sound, codes) in enumerate(zip(sounds, replies, strict=True)):
        assert_same(sound.samples, streamed(family(kind), codes, "Chelsie", seed))


@both
async def test_chunks_grow_ignore_framing_and_resume(kind, say):
    codes = codes_of(kind)
    whole = await say(codes)
    assert (whole.sample_rate, whole.done.tokens) == (24_000, len(codes))
    assert len(whole.chunks[0]) < len(whole.chunks[1]) < max(map(len, whole.chunks))
    assert (await say(codes, size=1000)).audio == whole.audio
    position = whole.audio[1].position + 77
    rest = await say(codes, resume=position)
    assert rest.audio[0].position == position and np.array_equal(rest.samples, whole.samples[position:])


@both
async def test_the_shortest_replies_and_a_second_segment(kind, say):
    silence = await say()
    assert (silence.audio, silence.done.finish_reason) == ([], FINISH_REASON_STOP)
    segments = [codes_of(kind, frames, frames) for frames in (1, 2)]
    expected = [reference_waveform(kind, codes) for codes in segments]
    assert_same((await say(segments[1])).samples, expected[1])
    assert_same((await say(*segments)).samples, np.concatenate(expected))


@both
async def test_a_code_out_of_range_is_refused(kind, say):
    codes = codes_of(kind, 2)
    for wrong in (-1, CODE_COUNT[kind]):
        codes[1, -1] = wrong
        with pytest.raises(grpc.aio.AioRpcError, match=f"holds the code {wrong},") as failure:
            await say(codes)
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("kind", [QWEN2_5])
async def test_the_voice_and_the_seed_belong_to_the_request(kind, say):
    assert list(stage_of(kind).info.voices) == ["Chelsie", "Ethan"]
    codes = codes_of(kind, 9)
    sound = await say(codes, voice="ethan", seed=2**53)
    assert_same(sound.samples, reference_waveform(kind, codes, "Ethan", 2**53))
    for other in (await say(codes, seed=2**53), await say(codes, voice="ethan")):
        assert relative_error(other.samples, sound.samples) > 10 * STREAMED_ERROR


@both
@pytest.mark.slow
def test_the_work_and_the_state_of_a_chunk_stop_growing(kind):
    vocoder, costs = family(kind, plain=True), []
    for number, chunk in enumerate(chunks_of(vocoder, codes_of(kind, {QWEN2_5: 445, QWEN3: 95}[kind]))):
        if number not in {QWEN2_5: (4, 6), QWEN3: (8, 11)}[kind]:
            vocoder.decode([chunk.job])
            continue
        with FlopCounterMode(display=False) as counter:
            vocoder.decode([chunk.job])
        held = chunk.job.after.past.untyped_storage().nbytes()
        costs.append((counter.get_total_flops(), held))
    assert costs[0] == costs[1] and all(costs[0])


@both
def test_only_its_own_shard_is_read_and_all_of_it(kind, tmp_path):
    folder = shutil.copytree(tiny(kind), tmp_path / kind)
    path = folder / "model.safetensors.index.json"
    shards = json.loads(path.read_text())["weight_map"]
    own = next(name for name in shards if "2wav." in name)
    for shard in set(shards.values()) - {shards[own]}:
        (folder / shard).unlink()
    load(kind, folder)
    path.write_text(json.dumps({"weight_map": shards | {f"{own}_extra": shards[own]}}))
    with pytest.raises(SetupError, match="unexpected weights"):
        load(kind, folder)


def test_the_published_config_keys_are_read_and_damaged_voices_are_named(tmp_path):
    folder = shutil.copytree(tiny(QWEN2_5), tmp_path / QWEN2_5)
    config = json.loads((folder / "config.json").read_text())
    dit = config["token2wav_config"]["dit_config"]
    dit.update(dim=dit.pop("hidden_size"), depth=dit.pop("num_hidden_layers"))
    dit.update(heads=dit.pop("num_attention_heads"))
    (folder / "config.json").write_text(json.dumps(config))
    load(QWEN2_5, folder)
    (folder / "spk_dict.pt").write_text("version https://git-lfs.github.com/spec/v1")
    for other in ({}, [], {"Ann": {"cond": torch.ones(1, 3), "ref_mel": torch.ones(1, 9, 3)}}, None):
        with pytest.raises(SetupError, match=r"spk_dict\.pt cannot be read as voices"):
            load(QWEN2_5, folder)
        torch.save(other, folder / "spk_dict.pt")
