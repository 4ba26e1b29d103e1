"""Whole models give the CPU's results on the chip. test_simulated.py runs this file, once for each chip.

Other tests hold the CPU against each family's reference. Here the chip is made to take the CPU's choices, so
that a near tie cannot send it another way, and the logits of every step are compared.
"""

import collections
import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
from torch_npu import chip
from transformers import WhisperConfig, WhisperForConditionalGeneration

from tests.support import golden, pictures, qwen_media, smolvlm, talkers
from tests.support.engines import LocalThinker, prompt_processor, run_to_rest
from tests.support.mimi import tiny_mimi
from tests.support.qwen import tiny
from tests.support.tiny import random_prompt, save_tiny
from tutti import catalogue, plugins
from tutti.errors import TuttiError
from tutti.hub import ModelFiles
from tutti.settings import ModelSettings, StageSettings
from tutti.tensors import TOKEN_IDS
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.talker_pb2 import TalkStart
from tutti.v1.thinker_pb2 import FrameRequest
from tutti_runtime.backends import select_backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.engine.core import Engine
from tutti_runtime.stage.frames import Rows, from_wire
from tutti_runtime.tiny.quantized import save_quantized
from tutti_talker.families.minimind_o import talker
from tutti_thinker.asr.model.network import WhisperModel

DEVICE = f"ascend{chip.NAME}"
OMNI = [] if chip.IS_310P else ["qwen2_5_omni", "qwen3_omni_moe"]
# On the norm of the difference, as a share of the norm of the CPU's result.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.06}
# Sharp attention magnifies rounding in a few rows: transformers' own float16 is up to 1.8% off on the Llama.
WORST_IN_FLOAT16 = 0.02
# Steps that cut through prompts and pictures, and a cache of a given size, which skips profiling.
SMALL = {"max_num_batched_tokens": 150, "max_num_seqs": 4, "kv_cache_memory_bytes": 4 << 20}
# float16 rounds less, and so shows more.
DTYPES = ["float16"] + [pytest.param("bfloat16", marks=pytest.mark.slow)] * (not chip.IS_310P)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def backend_on(device, **settings):
    return select_backend(StageSettings(device=device, threads=1, **settings))


def cpu(**settings):
    return backend_on("torch:cpu", **settings)


@contextlib.contextmanager
def counting():
    before, made = chip.calls.copy(), collections.Counter()
    yield made
    made.update(chip.calls - before)


def assert_near(found, expected, dtype, ignored=0):
    """Row by row, ignoring the `ignored` worst. In 16 bits, one row in five may be further off."""
    found, expected = (x.cpu().float().nan_to_num(torch.nan, 0, 0).flatten(1) for x in (found, expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.isfinite().all()
    errors = errors.sort().values[: len(errors) - ignored]
    assert errors.quantile(1 if dtype == torch.float32 else 0.8) < TOLERANCES[dtype], errors
    assert dtype != torch.float16 or errors.max() < WORST_IN_FLOAT16, errors


def watch(request, leader=None):
    """Keeps each step's choices and logits, and takes the leader's choices."""
    request.steps_seen, choose = [], request.choose

    def watched(choices, logits):
        request.steps_seen.append((choices, logits.cpu().clone()))
        choose(list(leader.steps_seen[len(request.steps_seen) - 1][0]) if leader else choices, logits)

    request.choose = watched
    return request


def assert_follows(request, leader, dtype, ignored=0):
    (own, found), (wanted, expected) = (zip(*x.steps_seen, strict=True) for x in (request, leader))
    assert_near(torch.stack(found), torch.stack(expected), dtype, ignored)
    assert len(own) > 3
    if dtype == torch.float16:
        assert np.mean(np.array(own) == np.array(wanted)) > 0.85


def assert_fused(calls):
    names = ["npu_add_rms_norm", "replay"]
    if chip.IS_310P:
        names += ["_npu_reshape_and_cache", "_npu_flash_attention_v3", "_npu_paged_attention"]
    else:
        names += ["npu_scatter_pa_kv_cache", "npu_fused_infer_attention_score.out"]
        assert not calls["_npu_reshape_and_cache"]
    assert all(calls[name] for name in names), calls


# The thinker


def think(thinker, prompts, leaders=None):
    name = thinker.family.states_name
    options = {"max_tokens": 7, "ignore_eos": True, "frames": name and FrameRequest(tensors=[name])}
    replies = [thinker.reply(rows, **options) for rows in prompts]
    return thinker.run(*(watch(reply, leaders and leaders[n]) for n, reply in enumerate(replies)))


def assert_thinks_alike(thinker, on_cpu, prompts, cpu_prompts=None):
    leaders, dtype = think(on_cpu, cpu_prompts or prompts), thinker.backend.dtype
    with counting() as calls:
        replies = think(thinker, prompts, leaders)
    # At a near tie of the router's logits, rounding gives a row to another expert.
    routes = "npu_grouped_matmul" in calls
    for reply, leader in zip(replies, leaders, strict=True):
        assert_follows(reply, leader, dtype, ignored=int(routes))
        if name := thinker.family.states_name:
            found, expected = (
                torch.cat([from_wire(frame.tensors[name]) for frame in x.messages("frame")])
                for x in (reply, leader)
            )
            if routes:
                assert_near(found, expected, dtype, ignored=-(-len(found) // 7))
            else:
                assert_near(found[None], expected[None], dtype)
    assert_fused(calls)
    return calls


def dense(folder, kind, **changes):
    save_tiny(folder, kind, max_position_embeddings=4096, **changes).bfloat16().save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny("qwen2_5_vl") / name, folder)
    return folder


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "head_dim", "device"),
    [
        pytest.param("llama", 10, DEVICE, marks=pytest.mark.slow),
        pytest.param("qwen2", 64, f"{DEVICE}:1", marks=pytest.mark.slow),
        ("qwen3", 128, f"{DEVICE}:0,{DEVICE}:1"),
    ],
)
def test_dense_thinkers(tmp_path, monkeypatch, kind, head_dim, device, dtype):
    monkeypatch.setattr(chip.atb, "serves_all", chip.IS_310P and "," in device)
    folder = dense(tmp_path, kind, head_dim=head_dim)
    thinker = LocalThinker(folder, backend_on(device, dtype=dtype, **SMALL))
    long = random_prompt(253)
    prompts = [random_prompt(length, length) for length in (1, 15, 17)] + [long, [*long[:140], 7]]
    calls = assert_thinks_alike(thinker, LocalThinker(folder, cpu()), prompts)
    assert {name for name in calls if name.startswith("npu:")} == {
        f"npu:{name.partition(':')[2] or 0}" for name in device.split(",")
    }
    assert bool(calls["npu_apply_rotary_pos_emb"]) == (head_dim != 10)
    assert bool(calls["_npu_paged_attention_splitfuse_v2"]) == chip.IS_310P


STATIC, WEIGHT_ONLY = "npu_quantize", "npu_weight_quant_batchmatmul"
EDITIONS = {
    "modelslim-w8a8": STATIC,
    "w8a8-static": STATIC,
    "modelslim-w8a8-dynamic": WEIGHT_ONLY if chip.IS_310P else "npu_dynamic_quant",
    "modelslim-w8a16": WEIGHT_ONLY,
} | ({} if chip.IS_310P else dict.fromkeys(("awq", "gptq", "w4a16"), WEIGHT_ONLY))


def cpu_with_static_rounding():
    """A tiny checkpoint's input scales are made up, so they clip, and the reference must clip too."""
    backend = cpu()
    exact = backend.quantized_linear

    def quantized_linear(weight, bias=None):
        layer, rounding = exact(weight, bias), weight.input_rounding
        if rounding is None or rounding.scale is None:
            return layer
        scale, offset = rounding.scale, rounding.offset
        return lambda x: layer(((x / scale + offset).round().clamp(-128, 127) - offset) * scale)

    backend.quantized_linear = quantized_linear
    return backend


@pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=[pytest.mark.slow] * (x != "modelslim-w8a8")) for x in EDITIONS]
)
def test_quantized_thinkers(tmp_path, layout):
    """Where inputs are rounded to int8, float16 moves some of them to the next level."""
    plain = dense(tmp_path / "plain", "qwen2", head_dim=16, hidden_size=64, intermediate_size=96)
    folder = save_quantized(plain, tmp_path / "quantized", layout)
    prompts = [random_prompt(length, length) for length in (5, 17)]
    leaders = think(LocalThinker(folder, cpu_with_static_rounding()), prompts)
    with counting() as calls:
        replies = think(LocalThinker(folder, backend_on(DEVICE, dtype="float16", **SMALL)), prompts, leaders)
    found, expected = (torch.cat([y for x in own for _, y in x.steps_seen]) for own in (replies, leaders))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < (0.01 if EDITIONS[layout] == WEIGHT_ONLY else 0.1), errors
    assert calls[EDITIONS[layout]] and calls["replay"]


@pytest.mark.slow
def test_a_prompt_longer_than_the_masks_with_a_cache_sized_by_profiling(tmp_path):
    folder = dense(tmp_path, "qwen3", head_dim=16, num_attention_heads=2, num_hidden_layers=1)
    backend = backend_on(DEVICE, dtype="float16", max_num_batched_tokens=2060, max_num_seqs=2)
    assert_thinks_alike(LocalThinker(folder, backend), LocalThinker(folder, cpu()), [random_prompt(2100)])


def test_activations_that_overflow_fail_their_request(tmp_path):
    model = save_tiny(dense(tmp_path, "llama"))
    model.model.layers[0].mlp.down_proj.weight.data.fill_(60000)
    model.save_pretrained(tmp_path)
    thinker = LocalThinker(tmp_path, backend_on(DEVICE, dtype="float16", **SMALL))
    with pytest.raises(TuttiError, match="float16"):
        thinker.answer(random_prompt(20), max_tokens=2)


def media_prompt(*parts):
    media = [{"media": {"modality": f"MODALITY_{kind}", "data": data}} for kind, data in parts]
    return Prompt(messages=[{"role": "user", "parts": [*media, {"text": "What?"}]}])


async def assert_perceives_alike(thinker, on_cpu, prompt):
    with counting() as calls:
        rows, expected = [(await prompt_processor(x).process(prompt)).rows for x in (thinker, on_cpu)]
    for (_, found), (_, wanted) in zip(rows.media, expected.media, strict=True):
        assert_near(found, wanted, thinker.backend.dtype)
    assert_thinks_alike(thinker, on_cpu, [rows, [5, 6, 7]], [expected, [5, 6, 7]])
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["qwen2_5_vl", *OMNI])
async def test_qwen_thinkers_with_media_and_over_two_devices(monkeypatch, kind, dtype):
    monkeypatch.setattr(chip.atb, "serves_all", chip.IS_310P)
    parts = [("IMAGE", qwen_media.picture(0, 150, 200)), ("VIDEO", qwen_media.video(kind, frames=4))]
    parts += [("AUDIO", qwen_media.sound())] * (kind in OMNI)
    thinker = LocalThinker(tiny(kind), backend_on(f"{DEVICE}:1,{DEVICE}:0", dtype=dtype, **SMALL))
    calls = await assert_perceives_alike(thinker, LocalThinker(tiny(kind), cpu()), media_prompt(*parts))
    assert calls["_npu_flash_attention_unpad" if chip.IS_310P else "npu_fused_infer_attention_score"]
    assert not calls["scaled_dot_product_attention"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", golden.VARIANTS)
async def test_minimind_thinkers_with_their_encoders(tmp_path, tmp_path_factory, variant, dtype):
    folder = golden.save_as_published(tmp_path_factory.mktemp("model"), variant)
    if (variant, dtype) == ("moe", "bfloat16"):
        # With one expert per token, bfloat16 sends some of the prompt's tokens to another expert, and that
        # changes every later logit. With all experts the output is continuous. float16 tests the choice.
        config = json.loads((folder / "config.json").read_text())
        config["num_experts_per_tok"] = config["num_experts"]
        (folder / "config.json").write_text(json.dumps(config))
    golden.save_sensevoice(tmp_path), golden.save_siglip(tmp_path)
    served = ModelSettings(audio_encoder=str(tmp_path), vision_encoder=str(tmp_path))
    thinker, on_cpu = (
        LocalThinker(folder, x, served=served) for x in (backend_on(DEVICE, dtype=dtype, **SMALL), cpu())
    )
    prompt = media_prompt(("AUDIO", qwen_media.sound(0, 0.83)), ("IMAGE", qwen_media.picture()))
    await assert_perceives_alike(thinker, on_cpu, prompt)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
async def test_smolvlm_thinker_with_its_encoder(dtype):
    thinker, on_cpu = (
        LocalThinker(smolvlm.tiny(), x) for x in (backend_on(DEVICE, dtype=dtype, **SMALL), cpu())
    )
    prompt = media_prompt(("IMAGE", pictures.picture()), ("VIDEO", pictures.video(pictures.frames(20))))
    await assert_perceives_alike(thinker, on_cpu, prompt)


@pytest.mark.slow
def test_whisper(tmp_path):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    both = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = WhisperConfig(d_model=40, max_source_positions=50, init_std=0.2, **both)
    torch.manual_seed(0)
    WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    features = torch.randn(80, 74)

    def logits(backend):
        model = WhisperModel(config.to_dict(), Checkpoint(ModelFiles(str(tmp_path), "--asr-model")), backend)
        state = model.decoder.start(model.encoder(features))
        fed = torch.stack([model.decoder.feed(state, tokens) for tokens in ([1, 2, 3], [4], [5, 6], [7])])
        beams = state.branched(2)
        model.decoder.step(beams, [8, 9])
        beams.follow([1, 1])
        weights = model.decoder.attention(state, [8, 9], model.encoder(features), [(1, 0), (0, 1)])
        assert weights.shape == (2, 2, 37)
        return torch.cat([fed, model.decoder.step(beams, [10, 11])])

    backend = backend_on(DEVICE)
    assert_near(logits(backend), logits(cpu()), backend.dtype)


# The talker


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", golden.VARIANTS)
def test_minimind_talkers(variant, dtype):
    def talk(backend, leader=None):
        network = talker.Network(catalogue.resolve(str(golden.DATA / variant)), backend)
        start = TalkStart(voice="plain", sampling={"temperature": 0, "max_tokens": 12})
        speech = watch(talker.MiniMindSpeechRequest(start, network, 512), leader)
        speech.receive(golden.thinker_rows(variant))
        run_to_rest(Engine(network, backend), speech)
        return speech

    leader, backend = talk(cpu()), backend_on(DEVICE, dtype=dtype, **SMALL)
    with counting() as calls:
        assert_follows(talk(backend, leader), leader, backend.dtype)
    assert_fused(calls)
    assert bool(calls["npu_grouped_matmul"]) == (variant == "moe")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", OMNI)
def test_qwen_talkers(kind, dtype):
    def talk(backend, leaders=None):
        talker, speeches = talkers.LocalTalker(kind, backend), []
        for number in range(3):
            speech = talker.open(temperature=0, ignore_eos=True, max_tokens=5 + number)
            speech.receive(made_up_rows(talker.profile, 3 + 5 * number))
            speeches.append(watch(speech, leaders and leaders[number]))
        return talker.run(*speeches)

    leaders, backend = talk(cpu()), backend_on(DEVICE, dtype=dtype, **SMALL)
    with counting() as calls:
        for speech, leader in zip(talk(backend, leaders), leaders, strict=True):
            assert_follows(speech, leader, backend.dtype)
    assert_fused(calls)


def made_up_rows(profile, length):
    prompt = [*profile.lead_token_ids, *profile.warm_up_prompt, *[0] * length]
    generator, count = torch.Generator().manual_seed(length), len(prompt) + 9
    states, positions = profile.takes[:2]
    tensors = {
        states.name: torch.randn(count, states.width, generator=generator),
        positions.name: torch.arange(float(count))[:, None].repeat(1, 3),
        TOKEN_IDS: torch.tensor(prompt + [0] * 9)[:, None],
    }
    return Rows(tensors, "", len(prompt), False)


# code2wav


@pytest.mark.slow
@pytest.mark.parametrize("family", ["piper", "minimind-o", *OMNI])
def test_vocoders(family):
    folder = tiny(family) if family in OMNI else golden.MINIMIND
    settings = StageSettings(codec_model=str(tiny_mimi()))

    def sound(backend):
        vocoder = plugins.load("families.code2wav", family, "")(
            catalogue.resolve(str(folder)), backend, settings
        )
        (spec,), generator = vocoder.info.takes, torch.Generator().manual_seed(0)
        if family == "piper":
            rows = torch.randn(33, spec.width, generator=generator)
        else:
            rows = torch.randint(60, (37, spec.width), generator=generator)
        sounds = []
        for _ in range(2):  # The second reply replays the first one's graphs.
            stream = vocoder.open(VocodeStart(voice=[*vocoder.info.voices, ""][0]))
            parts = [vocoder.decode([chunk.job])[0].cpu() for chunk in stream.push({spec.name: rows})]
            parts += [vocoder.decode([chunk.job])[0].cpu() for chunk in stream.end_segment()]
            sounds.append(torch.cat(parts))
            rows = rows.flip(0)
        return torch.stack(sounds)

    backend = backend_on(DEVICE, dtype="float32")
    with counting() as calls:
        assert_near(sound(backend), sound(cpu()), backend.dtype)
    assert bool(calls["replay"]) != chip.IS_310P
