"""Tiny GGUF models, against transformers on the weights that the `gguf` library decodes."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.support.engines import LocalThinker, assert_same, reference_reply
from tests.support.gguf_files import TINY, byte_vocabulary, size_keys, tensors_of, write
from tests.support.tiny import random_prompt, save_tiny

PROMPT = random_prompt(75)
SCALED = {"original_max_position_embeddings": 64, "rope_theta": 500.0, "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED
YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 64}


def mixed(name):
    """Projections that are fused differ in type, as they do in a K mix."""
    types = {"attn_v": Type.Q5_1, "ffn_up": Type.F16, "ffn_down": Type.BF16, "token_embd": Type.Q8_0}
    return types.get(name.split(".")[-2], Type.Q4_0)


def saved(folder, model_type, changes, scaling=None, **options):
    model = save_tiny(folder / "original", model_type, **TINY | changes)
    tensors = tensors_of(model, mixed)
    if changes.get("rope_parameters") == LLAMA3:
        plain = 500.0 ** -torch.arange(0, 1, 2 / model.config.head_dim)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), Type.F32
    keys = {f"{model_type}.rope.scaling.{key}": value for key, value in (scaling or {}).items()}
    write(folder / "m.gguf", size_keys(model.config.to_dict()) | byte_vocabulary() | keys, tensors, **options)
    return model


@pytest.mark.parametrize(
    ("model_type", "changes", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, {"split_max_tensors": 7}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn"} | SCALED}, {"scaling": YARN_KEYS}),
        ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}, {}),
    ],
)
def test_equals_transformers(tmp_path, model_type, changes, options):
    reference = reference_reply(saved(tmp_path, model_type, changes, **options), PROMPT, 8)
    assert_same(
        LocalThinker(tmp_path, device="torch:cpu").answer(PROMPT, max_tokens=8, ignore_eos=True), reference
    )


def test_the_native_kernels_come_close(tmp_path):
    """They may round their inputs to 8 bits."""
    logits = reference_reply(saved(tmp_path, "llama", {}), PROMPT, 1)[1][0]
    found = LocalThinker(tmp_path).answer(PROMPT, max_tokens=1).logits[0].float()
    assert (found - logits).norm() < 0.1 * logits.norm()
