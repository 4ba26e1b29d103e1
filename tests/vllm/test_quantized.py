"""Quantized omni checkpoints, read by vLLM's own loaders, against the native engine in float32."""

import json
from dataclasses import replace

import pytest
import torch
import vllm

from tests.support.engines import LocalThinker
from tests.support.processes import StageProcess
from tests.support.qwen import tiny
from tests.support.tiny import random_prompt
from tests.vllm.thinkers import on_vllm, rows, think
from tutti.settings import StageSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.stage.frames import from_wire
from tutti_runtime.tiny.quantized import LAYOUTS, save_quantized

# vLLM's CPU kernel takes only sizes that are multiples of 32, and no experts. So the other layers stay in
# 16 bits, which no config here admits.
LAYERS = r"thinker\.model\.layers\.\d+\.(self_attn\.._proj|mlp\.(gate|up)_proj)"
GPTQ = LAYOUTS["gptq"]
GPTQ_IN_ORDER = replace(
    GPTQ, scheme=replace(GPTQ.scheme, reordered=False), config=GPTQ.config | {"desc_act": False}
)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("qwen2_5_omni", "awq"), ("qwen2_5_omni", GPTQ_IN_ORDER), ("qwen3_omni_moe", "w4a16")],
    ids=["awq", "gptq", "compressed-tensors"],
)
def test_the_states_and_the_first_token_are_the_native_ones(tmp_path, kind, layout):
    if layout == "awq" and vllm.__version__ == "0.23.0":
        pytest.skip("vLLM 0.23 needs a GPU's kernel for it. That version is for Ascend, which refuses AWQ.")
    folder = save_quantized(tiny(kind), tmp_path / "model", layout, LAYERS)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"].pop("ignore", None)
    (folder / "config.json").write_text(json.dumps(config))
    native = LocalThinker(folder, select_backend(StageSettings(device="torch:cpu", threads=1)))
    prompt, name = random_prompt(40), native.family.states_name
    (reply,) = native.run(native.reply(prompt, max_tokens=1, logprobs=0, frames={"tensors": [name]}))
    expected = torch.cat([from_wire(frame.tensors[name]) for frame in reply.messages("frame")])

    flags = ["--model", folder, "--dtype", "float16", "--max-model-len", 256, "--threads", 1]
    with StageProcess("thinker", *flags, *on_vllm(), "--enforce-eager") as stage:
        sampling = {"temperature": 0, "max_tokens": 1, "logprobs": 0}
        start = {"prompt": {"token_ids": prompt}, "sampling": sampling, "frames": {"tensors": [name]}}
        answer = think(stage.ready().address, **start)
    errors = (rows(answer)[name] - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.9) < 0.02
    found, wanted = answer["delta"][0], reply.messages("delta")[0]
    assert found.token_id == wanted.token_id
    assert found.logprob.logprob == pytest.approx(wanted.logprob.logprob, abs=0.05)
