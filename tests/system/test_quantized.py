"""Tiny Qwen checkpoints in the layouts of the published editions, beside the same weights dequantized."""

import asyncio

import numpy as np
import pytest

from tests.support.processes import ServerProcess
from tests.support.qwen import KINDS, tiny
from tests.support.qwen_media import picture, sound
from tutti.settings import StageSettings
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT
from tutti_runtime.doctor import stage_comparisons
from tutti_runtime.doctor.local_stage import serving
from tutti_runtime.tiny.quantized import THINKER, THINKER_AND_TALKER, layouts, save_quantized

VL, QWEN2_5, QWEN3 = KINDS
# Small groups, so that the tiny layers have several.
LAYOUTS = layouts(16)
EVERY_MATRIX = ".*"
SAMPLES_PER_FRAME = {QWEN2_5: 480, QWEN3: 1920}
SOME_EXPERTS = r"thinker\..*experts\.(0\..*|1\.up_proj)"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


async def compare(kind, quantized, twin):
    def stage(role, folder):
        limits = {"max_num_seqs": 1, "max_model_len": 512, "asr_model": "none", "threads": 1}
        return serving(role, StageSettings(model=str(folder), device="cpu", dtype="float32", **limits))

    media = [Media(modality=MODALITY_IMAGE, data=picture())]
    media += [Media(modality=MODALITY_AUDIO, data=sound())] * (kind != VL)
    parts = [*(Part(media=item) for item in media), Part(text="What is this?")]
    prompts = [Prompt(messages=[Message(role="user", parts=parts)])]
    async with stage("thinker", quantized) as thinker, stage("thinker", twin) as reference:
        assert await stage_comparisons.think(thinker, reference, prompts) <= 1
        if kind == VL:
            return
        async with stage("talker", quantized) as talker, stage("talker", twin) as reference:
            assert await stage_comparisons.talk(talker, reference, thinker, prompts) == 0
    async with stage("code2wav", quantized) as vocoder, stage("code2wav", twin) as reference:
        assert await stage_comparisons.vocode(vocoder, reference, [6]) <= 1


@pytest.mark.parametrize(
    ("kind", "layout", "layers"),
    [
        (QWEN3, "w4a16", EVERY_MATRIX),
        slow(QWEN3, "fp8", THINKER_AND_TALKER),
        slow(QWEN3, "gptq", THINKER_AND_TALKER),
        slow(QWEN3, "awq", SOME_EXPERTS),
        slow(QWEN3, "modelslim-w8a8", THINKER),
        slow(QWEN2_5, "awq", THINKER),
        slow(QWEN2_5, "gptq", THINKER),
        slow(QWEN2_5, "w8a8", EVERY_MATRIX),
        slow(VL, "awq", THINKER),
        slow(VL, "fp8-channel", EVERY_MATRIX),
    ],
    ids=lambda value: value[:16],
)
def test_each_stage_equals_the_dequantized_model(tmp_path, kind, layout, layers):
    folders = [
        save_quantized(tiny(kind), tmp_path / str(plain), LAYOUTS[layout], layers, dequantized=plain)
        for plain in (False, True)
    ]
    asyncio.run(compare(kind, *folders))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "layers", "rounding"),
    [
        (QWEN2_5, "awq", THINKER, "int4"),
        (QWEN2_5, "gptq", THINKER, "none"),
        (QWEN3, "w4a16", THINKER, "int4"),
        (QWEN3, "fp8", THINKER_AND_TALKER, "none"),
    ],
    ids=lambda value: value[:16],
)
def test_each_published_omni_layout_hears_and_speaks(tmp_path, kind, layout, layers, rounding):
    folder = save_quantized(tiny(kind), tmp_path / layout, layout, layers)
    heard = {"media": {"modality": MODALITY_AUDIO, "data": sound()}}
    flags = "--quantization", rounding, "--talker-max-model-len", 512
    with ServerProcess("serve", folder, *flags, "--image-model", "none", "--asr-model", "none") as server:
        events = server.ready().chat(
            prompt={"messages": [{"role": "user", "parts": [heard]}]},
            modalities=[MODALITY_TEXT, MODALITY_AUDIO],
            sampling={"temperature": 0, "max_tokens": 4},
            # A random talker may end at once.
            speech={"talker_sampling": {"temperature": 0, "max_tokens": 12, "ignore_eos": True}},
        )
    samples = np.frombuffer(b"".join(events["audio"]), "<i2")
    assert len(events["delta"]) == 4
    assert len(samples) == pytest.approx(12 * SAMPLES_PER_FRAME[kind], rel=0.05)
    assert samples.std() > 10
