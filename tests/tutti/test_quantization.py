"""The entries are in the forms that each tool writes."""

import json

import pytest

from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.quantization import MODELSLIM_DESCRIPTION, read_quantization

AWQ = {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": 128, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "data_type": "int"}
W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel", "group_size": None, "symmetric": True}


def compressed(weights, inputs=None, **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "sparsity_config": {}, **others}


def rotated(location):
    return compressed(W4, transform_config={"config_groups": {"R": {"apply": [{"location": location}]}}})


def read(folder, config, description=None):
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    if description:
        (folder / MODELSLIM_DESCRIPTION).write_text(json.dumps(description))
    return read_quantization(ModelFiles(str(folder)))


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (None, "None"),
        (AWQ, "awq (W4A16 in groups of 128)"),
        (GPTQ | {"desc_act": True}, "gptq (W4A16 in groups of 128 with activation order)"),
        (GPTQ | {"desc_act": True, "group_size": -1, "checkpoint_format": "gptq_v2"}, "gptq_v2 (W4A16)"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, "awq (W4A16 in groups of 128)"),
        (AUTO_ROUND | {"packing_format": "auto_round"}, "gptq_v2 (W4A16 in groups of 128)"),
        (
            AUTO_ROUND | {"extra_config": {"a": {"bits": 16}, "b": {"bits": 8, "group_size": -1}}},
            "gptq (W4A16 in groups of 128; W8A16)",
        ),
        (compressed(W4 | {"actorder": "static"}), "compressed-tensors (W4A16 in groups of 32)"),
        (rotated("weight_output"), "compressed-tensors (W4A16 in groups of 32)"),
        (compressed(INT8, INT8), "compressed-tensors (W8A8)"),
        (compressed(None, kv_cache_scheme=INT8), "compressed-tensors"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8 (FP8 in groups of 128)"),
        ({"quant_method": "fbgemm_fp8"}, "fp8 (FP8)"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8 (FP8)"),
    ],
)
def test_a_format_is_described(tmp_path, entry, expected):
    assert str(read(tmp_path, {"quantization_config": entry})) == expected
    assert str(read(tmp_path, {"text_config": {"compression_config": entry}})) == expected


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "exl2", "bits": 4.25}, "exl2"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"bits": 8}, "AWQ in 8 bits"),
        (compressed(W4, INT8, format="int-quantized"), "W4A8"),
        (GPTQ | {"bits": 3}, "GPTQ in 3 bits"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "mx_fp"),
        (compressed(W4 | {"type": "float", "group_size": 16}), "NVFP4"),
        (compressed(INT8, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (rotated("input"), "rotated activations"),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, entry, named):
    with pytest.raises(SetupError, match=f"quantized as .*{named}.*Choose the 16-bit original"):
        read(tmp_path, {"quantization_config": entry})


def test_mlx_is_refused_by_name(tmp_path):
    entry = {"group_size": 64, "bits": 4}
    with pytest.raises(SetupError, match="quantized as MLX"):
        read(tmp_path, {"quantization": entry, "quantization_config": entry})


@pytest.mark.parametrize("entry", ["awq", {"bits": 4}, AWQ | {"group_size": 0}, compressed({"type": "int"})])
def test_a_damaged_entry(tmp_path, entry):
    with pytest.raises(SetupError, match=r"quantization_config of config\.json cannot be read"):
        read(tmp_path, {"quantization_config": entry})


def test_modelslim_is_known_by_its_description(tmp_path):
    config, description = {"model_type": "qwen3"}, {"a.weight": "FLOAT", "b.weight": "W8A8_DYNAMIC"}
    assert str(read(tmp_path, config, description | {"metadata": {}})) == "modelslim (W8A8)"
    with pytest.raises(SetupError, match="ModelSlim's 'W8A8SC'"):
        read(tmp_path, config, description | {"c.weight": "W8A8SC"})
    with pytest.raises(SetupError, match="ModelSlim's description file cannot be read"):
        read(tmp_path, config, description | {"c.weight": None})
    with pytest.raises(SetupError, match="QuaRot"):
        read(tmp_path, config, description | {"thinker.metadata": {"quarot": {"max_tp_size": 4}}})
