"""Each layout is read to the values that it stands for, and a damaged one is named."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.quantization import MODELSLIM_DESCRIPTION
from tutti_runtime.checkpoints.quantized.weights import InputRounding, QuantizedWeight
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.tiny.quantized import LAYOUTS, layouts, save_quantized

BLOCK = "model.layers.0"
LAYER = f"{BLOCK}.mlp.up_proj"


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def saved(tmp_path, layout, shape=(40, 72), **others):
    (plain := tmp_path / "plain").mkdir()
    (plain / "config.json").write_text('{"model_type": "llama"}')
    save_file({f"{LAYER}.weight": noise(*shape), **others}, plain / "model.safetensors")
    return save_quantized(plain, tmp_path / "quantized", layout)


def opened(folder):
    return Checkpoint(ModelFiles(str(folder)))


def edit_tensors(folder, change):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


# 960 inputs also divide evenly into their eight groups of 128, of which the last is short.
@pytest.mark.parametrize(("shape", "group"), [((8, 8), 32), ((40, 72), 32), ((136, 960), 128)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_exactly(tmp_path, name, shape, group):
    layout = layouts(group)[name]
    checkpoint, expected = opened(saved(tmp_path, layout, shape)), layout.plain(noise(*shape))
    weight = checkpoint.take_weight(LAYER, *shape)
    assert isinstance(weight, QuantizedWeight)
    assert weight.values.nbytes * 8 == expected.numel() * layout.scheme.bits
    assert (weight.offsets is None) == layout.scheme.symmetric
    torch.testing.assert_close(weight.dequantized(), expected, atol=1e-6, rtol=1e-6)
    assert checkpoint.take(f"{LAYER}.weight", *shape).equal(weight.dequantized())
    assert (expected - noise(*shape)).std() < 0.15
    checkpoint.finish()


@pytest.mark.parametrize(
    ("name", "rounding"),
    [
        ("w8a16", None),
        ("w8a8", InputRounding()),
        ("w8a8-static", InputRounding(1 / 16)),
        ("fp8", InputRounding()),
        ("modelslim-w8a8", InputRounding(1 / 16, 3)),
        ("modelslim-w8a8-dynamic", InputRounding()),
        ("modelslim-w8a16", None),
    ],
)
def test_a_weight_says_how_its_inputs_may_be_rounded(tmp_path, name, rounding):
    assert opened(saved(tmp_path, name)).take_weight(LAYER, 40, 72).input_rounding == rounding


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_tensor_that_is_missing_cut_or_of_another_type_is_named(tmp_path, name):
    folder = saved(tmp_path, name)
    (path,) = folder.glob("*.safetensors")
    whole, expected = path.read_bytes(), opened(folder).take(f"{LAYER}.weight", 40, 72)
    for key, tensor in {key: tensor.clone() for key, tensor in load_file(path).items()}.items():
        damages = [{}, {key: torch.cat((tensor, tensor * 2 if tensor.numel() == 1 else tensor[:1]))}]
        damages += [{key: tensor.view(torch.uint8)}]
        damages += [{key: torch.full_like(tensor, torch.nan)}] if tensor.is_floating_point() else []
        for damage in damages:
            path.write_bytes(whole)
            edit_tensors(folder, lambda x, key=key, damage=damage: (x.pop(key), x.update(damage)))
            try:
                found = opened(folder).take(f"{LAYER}.weight", 40, 72)
            except SetupError as error:
                assert f" {LAYER}." in error.message
            else:  # Only a tensor that the weight does not depend on may be damaged.
                assert found.equal(expected), key
                assert key.endswith(("g_idx", "input_scale", "quant_bias")), key


@pytest.mark.parametrize("damage", [lambda x: x.clamp_(max=1), lambda x: x.add_(1), lambda x: x.fill_(-1)])
def test_groups_of_unequal_sizes_or_out_of_range_are_refused(tmp_path, damage):
    edit_tensors(folder := saved(tmp_path, "gptq"), lambda x: damage(x[f"{LAYER}.g_idx"]))
    with pytest.raises(SetupError, match=r"up_proj\.g_idx does not divide 72 inputs into groups of 32"):
        opened(folder).take_weight(LAYER, 40, 72)


@pytest.mark.parametrize("name", ["awq", "fp8", "w8a8", "modelslim-w8a8"])
def test_quantized_tensors_without_their_config_are_refused(tmp_path, name):
    (path,) = (folder := saved(tmp_path, name)).glob("*.safetensors")
    path.rename(folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    (folder / MODELSLIM_DESCRIPTION).unlink(missing_ok=True)
    with pytest.raises(SetupError, match=f"quantized tensor {LAYER}.* but no quantization_config"):
        opened(folder)


def test_a_layer_may_have_other_settings_than_the_rest(tmp_path):
    folder = saved(tmp_path, "gptq-v2-int8")
    edit_config(folder, bits=4, group_size=128)
    with pytest.raises(SetupError, match=r"qzeros is int32 \[1, 10\], which does not fit .*W4A16"):
        opened(folder).take_weight(LAYER, 40, 72)
    edit_config(folder, dynamic={"+:.*up_proj": {"bits": 8, "group_size": -1}, "-:.*gate": {}})
    assert opened(folder).take_weight(LAYER, 40, 72).bits == 8


def test_symmetric_gptq_that_names_the_wrong_version(tmp_path):
    edit_config(folder := saved(tmp_path, "gptq"), checkpoint_format="gptq_v2")
    assert opened(folder).take(f"{LAYER}.weight", 40, 72).equal(LAYOUTS["gptq"].plain(noise(40, 72)))


def test_cache_scales_and_empty_biases_are_passed_over_but_no_other_tensor(tmp_path):
    scales = ("k_scale", "v_zero_point", "k_proj.output_scale", "v_proj.kv_cache_offset", "fa_q.scale")
    extra = {f"{BLOCK}.self_attn.{name}": torch.ones(1) for name in scales}
    extra |= {f"{LAYER}.bias": torch.zeros(40), f"{BLOCK}.self_attn.q_norm.bias": torch.ones(8)}
    checkpoint = opened(saved(tmp_path, "gptq", **extra))
    checkpoint.skip_weight(LAYER)
    with pytest.raises(SetupError, match=rf"unexpected weights: {BLOCK}\.self_attn\.q_norm\.bias\. "):
        checkpoint.finish()
    assert checkpoint.take_bias(LAYER, 40, required=False) is None


def test_a_vision_model_under_the_names_that_it_has_in_memory(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)
        tensors["model.visual.merger.ln_q.weight"] = torch.ones(3)

    edit_tensors(folder := saved(tmp_path, "w4a16"), rename)
    checkpoint = opened(folder)
    assert checkpoint.take_weight(LAYER, 40, 72).bits == 4
    assert checkpoint.take("visual.merger.ln_q.weight", 3).sum() == 3
    assert [source.path.name for source in checkpoint.sources(LAYER)] == ["model.safetensors"]


def test_modelslims_files_for_mindie_and_a_bias_that_only_quant_bias_holds(tmp_path):
    folder = saved(tmp_path, "modelslim-w8a8", **{f"{LAYER}.bias": noise(40)})
    edit_tensors(folder, lambda tensors: tensors.pop(f"{LAYER}.bias"))
    (folder / "quant_model_weights.safetensors").rename(folder / "quant_model_weight_w8a8.safetensors")
    (folder / MODELSLIM_DESCRIPTION).rename(folder / "quant_model_description_w8a8.json")
    bias = opened(folder).take_bias(LAYER, 40, required=False)
    torch.testing.assert_close(bias, noise(40), atol=2e-3, rtol=0)


def test_the_bias_that_modelslim_gives_a_norm_moves_into_the_next_layers(tmp_path):
    norm, gate = f"{BLOCK}.post_attention_layernorm", f"{BLOCK}.mlp.gate_proj"
    others = {f"{norm}.bias": noise(72), f"{norm}.module.bias": noise(72), f"{gate}.weight": noise(12, 72)}
    checkpoint = opened(saved(tmp_path, "modelslim-w8a8", **others, **{f"{LAYER}.bias": noise(40)}))
    weight = checkpoint.take_weight(LAYER, 40, 72)
    assert weight.input_rounding == InputRounding()
    assert checkpoint.take_weight(gate, 12, 72).equal(noise(12, 72))
    expected = {LAYER: weight.dequantized() @ noise(72) + noise(40), gate: noise(12, 72) @ noise(72)}
    for layer, bias in expected.items():
        torch.testing.assert_close(checkpoint.take_bias(layer, len(bias), required=False), bias)
    checkpoint.finish()


def test_older_mindie_files_have_the_smoothed_norm_beside_the_original(tmp_path):
    """A quantized layer reads the smoothed norm, and a layer that was left in 16 bits reads the original."""
    norm, gate = f"{BLOCK}.post_attention_layernorm", f"{BLOCK}.mlp.gate_proj"
    original, smoothed, shift, x = (row.clone() for row in noise(4, 72))
    others = {f"{norm}.weight": original, f"{norm}.module.weight": smoothed, f"{norm}.module.bias": shift}
    checkpoint = opened(saved(tmp_path, "modelslim-w8a8", **others, **{f"{gate}.weight": noise(12, 72)}))
    normed = x * checkpoint.take(f"{norm}.weight", 72)
    up = checkpoint.take(f"{LAYER}.weight", 40, 72)
    found = up @ normed + checkpoint.take_bias(LAYER, 40, required=True)
    torch.testing.assert_close(found, up @ (x * smoothed + shift))
    found = checkpoint.take(f"{gate}.weight", 12, 72) @ normed
    torch.testing.assert_close(found, noise(12, 72) @ (x * original))
    assert checkpoint.take_bias(gate, 12, required=False) is None
    checkpoint.finish()


def test_an_omni_edition_without_its_talker_says_so(tmp_path):
    checkpoint = opened(saved(tmp_path, "modelslim-w8a8", **{"thinker.model.norm.weight": torch.ones(2)}))
    with pytest.raises(SetupError, match=r"has no talker\. Serve it with --text-only"):
        checkpoint.take("talker.model.norm.weight", 2)
