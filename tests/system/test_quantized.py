"""Tiny Qwen checkpoints in the layouts of the published editions, beside the same weights dequantized."""

import asyncio
import base64
import io
import wave

import httpx
import numpy as np
import pytest

from tests.support.processes import ServerProcess
from tests.support.qwen import KINDS, tiny
from tests.support.qwen_media import picture, sound
from tutti.settings import StageSettings
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE
from tutti_runtime.doctor import stage_comparisons
from tutti_runtime.doctor.local_stage import serving
from tutti_runtime.tiny.quantized import THINKER, THINKER_AND_TALKER, layouts, save_quantized

VL, QWEN2_5, QWEN3 = KINDS
# Small groups, so that the tiny layers have several.
LAYOUTS = layouts(16)
EVERY_MATRIX = ".*"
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
)
def test_each_stage_equals_the_dequantized_model(tmp_path, kind, layout, layers):
    folders = [
        save_quantized(tiny(kind), tmp_path / str(plain), LAYOUTS[layout], layers, dequantized=plain)
        for plain in (False, True)
    ]
    asyncio.run(compare(kind, *folders))


@pytest.mark.slow
def test_an_awq_edition_with_a_rounded_talker_hears_and_speaks(tmp_path):
    folder = save_quantized(tiny(QWEN2_5), tmp_path / "awq", "awq")
    heard = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(sound()).decode(), "format": "wav"},
    }
    body = {"messages": [{"role": "user", "content": [heard]}], "max_tokens": 4, "seed": 0}
    body |= {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    flags = "--talker-quantization", "int4", "--talker-max-model-len", 400, "--image-model", "none"
    with ServerProcess("serve", folder, *flags) as server:
        reply = httpx.post(f"{server.ready().url}/v1/chat/completions", json=body, timeout=120)
    audio = reply.raise_for_status().json()["choices"][0]["message"]["audio"]
    with wave.open(io.BytesIO(base64.b64decode(audio["data"]))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert audio["transcript"]
    assert samples.std() > 10
