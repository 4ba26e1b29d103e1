"""Quantizes a model with each format's own tool, and dequantizes the result with that format's library.

It runs among the tools' packages, and imports nothing of Tutti's: tools.py SOURCE FOLDER EDITION...
"""

import functools
import json
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

DEQUANTIZED = "dequantized.safetensors"


def samples():
    """Far less text than a real edition is calibrated on. It is enough to give every tensor real values."""
    topics = pydoc_data.topics.topics
    return [" ".join(topics[name].split())[:1100] for name in ("exceptions", "import")]


def stored(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def layers(folder, part):
    """The tensors of each layer that has `part`, with floats of 16 bits widened."""
    found = defaultdict(dict)
    for name, tensor in stored(folder).items():
        layer, _, last = name.rpartition(".")
        found[layer][last] = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
    return {f"{layer}.weight": tensors for layer, tensors in found.items() if part in tensors}


def entry(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def autoawq(source, folder):
    from awq import AutoAWQForCausalLM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    class WithoutSearch(AwqQuantizer):
        """The search takes minutes on a CPU, so this scales each input by the root of its mean size."""

        def _compute_best_scale(self, _inputs, _weight_means, input_means, *_):
            scales = input_means.sqrt().clamp(min=1e-4)
            return scales / (scales.max() * scales.min()).sqrt()

    model, tokenizer = AutoAWQForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    model.model.bfloat16()  # float16 is slow on a CPU.
    config = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
    ids = [tokenizer.encode(samples()[0])[:32]]
    model.quantize(
        tokenizer, config, calib_data=ids, max_calib_seq_len=32, apply_clip=False, quantizer_cls=WithoutSearch
    )
    model.save_quantized(str(folder))
    return {
        name: dequantize_gemm(x["qweight"], x["qzeros"], x["scales"], 4, 64).T
        for name, x in layers(folder, "qweight").items()
    }


def gptqmodel(source, folder, **settings):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few for itself on two cores.
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **settings)
    model = GPTQModel.load(str(source), config)
    model.quantize(samples())
    model.save(str(folder))
    return gptqmodel_weights(folder)


def gptqmodel_weights(folder):
    from gptqmodel import BACKEND, GPTQModel

    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    quantized = {name: layer for name, layer in model.named_modules() if hasattr(layer, "qweight")}
    return {f"{name}.weight": layer.float().dequantize_weight().T for name, layer in quantized.items()}


def auto_round(source, folder, layout, **settings):
    from auto_round import AutoRound

    tool = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        tool.quantize_and_save(scratch, format=layout)
        next(Path(scratch).rglob("config.json")).parent.rename(folder)


def auto_round_int4(source, folder):
    from transformers import AutoRoundConfig

    wider = {f"model.layers.0.self_attn.{x}_proj": {"bits": 8, "group_size": 32} for x in "vo"}
    auto_round(source, folder, "auto_round", scheme="W4A16", group_size=64, layer_config=wider)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=AutoRoundConfig(backend="torch"))
    quantized = {name: layer.float() for name, layer in model.named_modules() if hasattr(layer, "qweight")}
    return {f"{name}.weight": layer(torch.eye(layer.infeatures)).T for name, layer in quantized.items()}


def block_fp8(source, folder):
    """transformers' reader needs whole blocks, and AutoRound's rounds to bfloat16, so neither is used."""
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    auto_round(source, folder, "fp8", scheme="FP8_BLOCK")
    blocks = QuantizationArgs(
        type="float", strategy="block", block_structure=entry(folder)["weight_block_size"]
    )
    return {
        name: dequantize(x["weight"], x["weight_scale_inv"], args=blocks)
        for name, x in layers(folder, "weight_scale_inv").items()
    }


def llm_compressor(source, folder, preset, group=None, calibrated=False):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme, model = preset_name_to_scheme(preset, ["Linear"]), AutoModelForCausalLM.from_pretrained(source)
    if group:
        scheme.weights.group_size = group
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"} if calibrated else None
    recipe = QuantizationModifier(
        config_groups={"group_0": scheme}, ignore=["lm_head"], kv_cache_scheme=cache
    )
    tokenizer = AutoTokenizer.from_pretrained(source)
    batches = [dict(tokenizer(text, return_tensors="pt")) for text in samples()]
    data = {"dataset": DataLoader(batches, batch_size=None), "pipeline": "basic"} if calibrated else {}
    oneshot(model=model, recipe=recipe, **data)
    model.save_pretrained(folder, save_compressed=True)
    scheme = QuantizationScheme.model_validate(entry(folder)["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(entry(folder)["format"])
    return {
        name: compressor.decompress(x, scheme)["weight"] for name, x in layers(folder, "weight_scale").items()
    }


def modelslim(source, folder, inputs):
    """`inputs` has the settings for the attention's inputs, and for the MLP's."""
    from msmodelslim.ir.api import dequantize
    from msmodelslim.ir.qal import QDType, QParam, QScheme, QScope, QStorage

    weights = {"scope": "per_channel", "dtype": "int8", "symmetric": True, "method": "minmax"}
    steps = [
        {"type": "linear_quant", "include": [layers], "qconfig": {"weight": weights, **act}}
        for layers, act in zip(("*self_attn*", "*mlp*"), inputs, strict=True)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        data, recipe = Path(scratch, "samples.json"), Path(scratch, "recipe.yaml")
        data.write_text(json.dumps(samples()))
        save = [{"type": "ascendv1_saver", "part_file_size": 4}]
        spec = {"process": steps, "dataset": str(data), "runner": "model_wise", "save": save}
        recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": spec}))
        command = [
            sys.executable,
            "-m",
            "msmodelslim.cli",
            "quant",
            "--model_type",
            "default",
            "--device",
            "cpu",
        ]
        paths = ["--model_path", source, "--save_path", folder, "--config_path", recipe]
        subprocess.run([*command, *paths], check=True, stdin=subprocess.DEVNULL)

    def plain(x):
        # ModelSlim has no reader for a CPU. A static layer's file has only the product of its two scales.
        scale = x["deq_scale"] / x["input_scale"] if "deq_scale" in x else x["weight_scale"].flatten()
        sizes = {"scale": scale, "offset": x.get("weight_offset", torch.zeros(1)).flatten()}
        scheme = QScheme(scope=QScope.PER_CHANNEL, dtype=QDType.INT8, symmetric=True)
        return dequantize(QStorage(QDType.INT8, x["weight"]).T, QParam(scheme=scheme, ext=sizes)).T.value

    return {name: plain(x) for name, x in layers(folder, "weight").items() if x["weight"].dtype == torch.int8}


STATIC = {"act": {"scope": "per_tensor", "dtype": "int8", "symmetric": False, "method": "minmax"}}
DYNAMIC = {"act": {"scope": "per_token", "dtype": "int8", "symmetric": True, "method": "minmax"}}

# The tool's package, and what makes the edition. Where a tool needs whole groups, they have 64 or 32 inputs.
EDITIONS = {
    "awq": ("autoawq", autoawq),
    "gptq-act-order": (
        "gptqmodel",
        functools.partial(gptqmodel, bits=4, group_size=128, desc_act=True, sym=False),
    ),
    "gptq-v2-int8": ("gptqmodel", functools.partial(gptqmodel, bits=8, group_size=-1, format="gptq_v2")),
    "auto-round": ("auto-round", auto_round_int4),
    "block-fp8": ("auto-round", block_fp8),
    "w4a16": ("llmcompressor", functools.partial(llm_compressor, preset="W4A16", group=32)),
    "w4a16-asymmetric": ("llmcompressor", functools.partial(llm_compressor, preset="W4A16_ASYM", group=64)),
    "w8a16": ("llmcompressor", functools.partial(llm_compressor, preset="W8A16", group=64)),
    "w8a8": ("llmcompressor", functools.partial(llm_compressor, preset="W8A8")),
    "fp8-tensor": ("llmcompressor", functools.partial(llm_compressor, preset="FP8", calibrated=True)),
    "fp8-channel": ("llmcompressor", functools.partial(llm_compressor, preset="FP8_DYNAMIC")),
    "fp8-block": ("llmcompressor", functools.partial(llm_compressor, preset="FP8_BLOCK")),
    "modelslim-w8a8": ("msmodelslim", functools.partial(modelslim, inputs=(STATIC, DYNAMIC))),
    "modelslim-w8a16": ("msmodelslim", functools.partial(modelslim, inputs=({}, {}))),
}


def main(source, root, *editions):
    """Leaves each edition in a folder of its name, and beside it all of its tensors as plain floats."""
    for edition in editions:
        folder = Path(root, edition)
        with torch.no_grad():
            weights = EDITIONS[edition][1](Path(source), folder)
        names = stored(Path(source)).keys()
        plain = {name: x for name, x in (stored(folder) | weights).items() if name in names}
        save_file({name: x.contiguous() for name, x in plain.items()}, f"{folder}.{DEQUANTIZED}")


if __name__ == "__main__":
    main(*sys.argv[1:])
