"""A quantized thinker gives transformers' logits on the same weights, dequantized."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.engines import LocalThinker, assert_same, reference_reply
from tests.support.tiny import random_prompt, save_tiny
from tutti_runtime.checkpoints.quantized.rounding import in_4_bits
from tutti_runtime.tiny.quantized import LAYOUTS, save_quantized

PROMPT = random_prompt(40)
SIZES = {"vocab_size": 208, "hidden_size": 96, "intermediate_size": 72}
# The head and the embedding too, but not one of the three projections that are fused.
ALL_BUT_ONE = r"(?!model\.layers\.1\.self_attn\.k_proj).*"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("plain"), "qwen2", "100KB", **SIZES)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_equals_transformers(tmp_path, plain, layout):
    twin = save_quantized(plain, tmp_path / "twin", layout, ALL_BUT_ONE, dequantized=True)
    reference = reference_reply(AutoModelForCausalLM.from_pretrained(twin), PROMPT, 4)
    folder = save_quantized(plain, tmp_path / "quantized", layout, ALL_BUT_ONE)
    assert_same(LocalThinker(folder, dtype="float32").answer(PROMPT, max_tokens=4), reference)
    # By default, the CPU's kernels round their inputs.
    logits = LocalThinker(folder).answer(PROMPT, max_tokens=1).logits[0]
    assert (logits - reference[1][0]).norm() < 0.1 * logits.norm()


def test_a_bias_that_modelslim_moves_from_the_layers_into_the_norms(tmp_path):
    """Its smoothing shifts each norm's output, and takes the shift out again in the layers that follow."""
    save_tiny(plain := tmp_path / "plain", **SIZES)
    twin = save_quantized(plain, tmp_path / "twin", "modelslim-w8a8", dequantized=True)
    folder = save_quantized(plain, tmp_path / "quantized", "modelslim-w8a8")
    weights, path = load_file(twin / "model.safetensors"), folder / "quant_model_weights.safetensors"
    stored, shift = {name: x.clone() for name, x in load_file(path).items()}, torch.linspace(-2, 1, 96)
    for name in weights:
        layer = name.removesuffix(".weight")
        if layer.endswith("layernorm"):
            stored[f"{layer}.bias"] = shift.clone()
        elif layer.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")):
            stored[f"{layer}.bias"] = -weights[name] @ shift
    save_file(stored, path)
    reference = reference_reply(AutoModelForCausalLM.from_pretrained(twin), PROMPT, 4)
    assert_same(LocalThinker(folder, dtype="float32").answer(PROMPT, max_tokens=4), reference)


@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
def test_int4_rounds_the_blocks_projections_but_for_v(plain, device):
    model = AutoModelForCausalLM.from_pretrained(plain)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight") and "v_proj" not in name:
            weight.data = in_4_bits(weight.data).dequantized()
    expected = reference_reply(model, PROMPT, 1)[1][0]
    logits = LocalThinker(plain, device=device, quantization="int4").answer(PROMPT, max_tokens=1).logits[0]
    assert (logits - expected).norm() < (0.1 if device == "cpu" else 1e-4) * expected.norm()
    unrounded = LocalThinker(plain, device=device).answer(PROMPT, max_tokens=1).logits[0]
    assert (unrounded - expected).norm() > 0.2 * expected.norm()
