import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import LocalThinker, assert_same, reference_reply
from tests.support.tiny import random_prompt, save_tiny
from tutti.errors import SetupError

PROMPT = random_prompt(75)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"original_max_position_embeddings": 64, "rope_theta": 500.0}


def edit_config(folder, change):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3 | SCALED}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ("qwen2", {"shard_size": "20KB"}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SCALED}),
        ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    ],
)
def test_equals_transformers(tmp_path, model_type, changes):
    reference = reference_reply(save_tiny(tmp_path, model_type, **changes), PROMPT, 12)
    assert_same(LocalThinker(tmp_path).answer(PROMPT, max_tokens=12), reference)


@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_come_close(tmp_path, device, dtype):
    reference = reference_reply(save_tiny(tmp_path), PROMPT, 1)
    thinker = LocalThinker(tmp_path, device=device, dtype=dtype)
    logits = thinker.answer(PROMPT, max_tokens=2).logits[0]
    assert (thinker.backend.precision, logits.dtype) == (dtype, thinker.backend.dtype)
    torch.testing.assert_close(logits.float(), reference[1][0], atol=0.3, rtol=0)


def test_a_config_as_published_and_as_windows_saves_it(tmp_path):
    reference = reference_reply(save_tiny(tmp_path, rope_parameters=LLAMA3 | SCALED), PROMPT, 4)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert_same(LocalThinker(tmp_path).answer(PROMPT, max_tokens=4), reference)


def test_pickled_weights(tmp_path):
    model = save_tiny(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(LocalThinker(tmp_path).answer(PROMPT, max_tokens=4), reference_reply(model, PROMPT, 4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lacks the weight model.norm.weight"),
        (lambda weights: weights.pop("lm_head.weight"), "lacks the weight lm_head.weight"),
        (lambda weights: weights.update(stray=torch.ones(1)), "unexpected weights: stray"),
        (
            lambda weights: weights.update({"model.norm.weight": torch.ones(3)}),
            r"shape \[3\].*implies \[40\]",
        ),
    ],
)
def test_wrong_weights_are_an_error(tmp_path, change, message):
    save_tiny(tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    change(weights)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        LocalThinker(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "unexpected weights: model.layers.1"),
        ({"model_type": "gpt2"}, "'gpt2', which Tutti does not serve"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_an_error(tmp_path, changes, message):
    save_tiny(tmp_path)
    edit_config(tmp_path, lambda config: config.update(changes))
    with pytest.raises(SetupError, match=message):
        LocalThinker(tmp_path)


def test_a_missing_or_damaged_shard_is_named(tmp_path):
    save_tiny(tmp_path, shard_size="20KB")
    shard = min(tmp_path.glob("model-*.safetensors"))
    shard.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(SetupError, match=f"{shard.name} cannot be read.*git lfs pull"):
        LocalThinker(tmp_path)
    shard.unlink()
    with pytest.raises(SetupError, match=f"has no {shard.name}"):
        LocalThinker(tmp_path)
