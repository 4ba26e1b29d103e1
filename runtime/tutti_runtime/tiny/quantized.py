"""Writes a checkpoint again in the layout of a quantization tool, for tiny and random models.

The rounding is the simplest there is, and what a tool would calibrate is made up. It is not for real models.
"""

import functools
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from tutti.quantization import MODELSLIM_DESCRIPTION, Json, Scheme
from tutti_runtime.checkpoints.quantized.packed_formats import AWQ_ORDER, WORD_OF_ONES

# The layers that the published editions quantize, and those with the talker's too.
THINKER = r"(thinker\.)?model\.(text_model\.)?layers\..*_proj"
THINKER_AND_TALKER = rf"{THINKER}|talker\.(code_predictor\.)?model\.layers\..*_proj"

_INPUT_SCALE, _INPUT_OFFSET = 1 / 16, 3.0


class Rounded:
    """A weight as signed levels: (levels - zeros) * scales, with the scale and zero of each input's group."""

    def __init__(self, weight: Tensor, scheme: Scheme, per_tensor: bool) -> None:
        (outputs, inputs), self.scheme = weight.shape, scheme
        group, block = scheme.group or inputs, outputs if per_tensor else scheme.block_outputs
        # The order depends on the width alone, so layers that read the same input share it.
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        self.groups = (shuffled if scheme.reordered else torch.arange(inputs)) // group
        padded = F.pad(weight.float()[:, self.groups.argsort()], (0, -inputs % group, 0, -outputs % block))
        blocks = padded.view(-1, block, padded.shape[1] // group, group)
        low, high = blocks.amin((1, 3)).clamp(max=0), blocks.amax((1, 3)).clamp(min=0)
        top = 448 if scheme.kind == "fp8" else (1 << scheme.bits - 1) - 1
        scales = torch.maximum(high, -low) / top if scheme.symmetric else (high - low) / (2 * top + 1)
        self.scales = scales.clamp(min=1e-7).half().float()
        self.zeros = (
            0 * scales if scheme.symmetric else (-low / self.scales).round().clamp(0, 2 * top + 1) - top - 1
        )
        scales, zeros = (
            x.repeat_interleave(block, 0)[:outputs, self.groups] for x in (self.scales, self.zeros)
        )
        levels = weight.float() / scales + zeros
        if scheme.kind == "fp8":
            self.levels = levels.clamp(-top, top).to(torch.float8_e4m3fn)
        else:
            self.levels = levels.round().clamp(-top - 1, top).to(torch.int8)
        self.plain = (self.levels.float() - zeros) * scales

    def words(self, levels: Tensor) -> Tensor:
        """Packs the last axis into int32."""
        bits = self.scheme.bits
        values = F.pad(levels.int() + (1 << bits - 1), (0, -levels.shape[1] % (32 // bits)))
        shifted = values.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits, dtype=torch.int32)
        return torch.sum(shifted, -1, dtype=torch.int32)


Tensors = dict[str, Tensor]


def _awq(weight: Rounded) -> Tensors:
    def packed(levels: Tensor) -> Tensor:
        return weight.words(levels.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1))

    return {
        "qweight": packed(weight.levels),
        "qzeros": packed(weight.zeros),
        "scales": weight.scales.T.half(),
    }


def _gptq(weight: Rounded, version: int) -> Tensors:
    return {
        "qweight": weight.words(weight.levels).T,
        "qzeros": weight.words(weight.zeros.T) - (WORD_OF_ONES[weight.scheme.bits] if version == 1 else 0),
        "scales": weight.scales.T.half(),
        "g_idx": weight.groups.int(),
    }


def _pack_quantized(weight: Rounded) -> Tensors:
    tensors = {"weight_packed": weight.words(weight.levels), "weight_scale": weight.scales.half()}
    tensors["weight_shape"] = torch.tensor(weight.levels.shape)
    if not weight.scheme.symmetric:
        tensors["weight_zero_point"] = weight.words(weight.zeros.T).T
    return tensors | ({"weight_g_idx": weight.groups.int()} if weight.scheme.reordered else {})


def _bytes(weight: Rounded, scale: str = "weight_scale", **numbers: float) -> Tensors:
    others = {name: torch.tensor([number]) for name, number in numbers.items()}
    return {"weight": weight.levels, scale: weight.scales, **others}


def _modelslim(weight: Rounded) -> Tensors:
    return _bytes(weight) | {"weight_offset": weight.zeros}


def _modelslim_static(weight: Rounded) -> Tensors:
    return {
        "weight": weight.levels,
        "input_scale": torch.tensor([_INPUT_SCALE]),
        "input_offset": torch.tensor([_INPUT_OFFSET]),
        # As for a float16 model.
        "deq_scale": (weight.scales[:, 0] * _INPUT_SCALE).view(torch.int32).long(),
        "quant_bias": (weight.levels.sum(1) * -_INPUT_OFFSET).int(),
    }


@dataclass(frozen=True)
class Layout:
    scheme: Scheme
    write: Callable[[Rounded], Tensors]
    # The quantization_config of config.json. ModelSlim has none, and names its scheme in another file.
    config: Json | None = None
    modelslim_name: str = ""
    per_tensor: bool = False

    def tensors(self, layer: str, weight: Tensor) -> Tensors:
        stored = self.write(Rounded(weight, self.scheme, self.per_tensor))
        return {f"{layer}.{part}": tensor.contiguous() for part, tensor in stored.items()}

    def plain(self, weight: Tensor) -> Tensor:
        """The weight that `tensors` stand for."""
        return Rounded(weight, self.scheme, self.per_tensor).plain


def _gptq_layout(scheme: Scheme, version: int) -> Layout:
    config = {"quant_method": "gptq", "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    sizes = {"bits": scheme.bits, "group_size": scheme.group or -1}
    switches = {"sym": scheme.symmetric, "desc_act": scheme.reordered}
    return Layout(scheme, functools.partial(_gptq, version=version), {**config, **sizes, **switches})


def _compressed(scheme: Scheme, strategy: str, *, static: bool = False) -> Layout:
    kind = {"type": "int" if scheme.kind == "int" else "float", "num_bits": scheme.bits}
    weights = kind | {"strategy": strategy, "symmetric": scheme.symmetric}
    if strategy == "block":
        weights["block_structure"] = [scheme.block_outputs, scheme.group]
    elif strategy == "group":
        weights |= {"group_size": scheme.group, "actorder": "group" if scheme.reordered else None}
    is_packed = scheme.kind == "int" and not scheme.int8_inputs
    inputs = kind | {"strategy": "tensor" if static else "token", "dynamic": not static, "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None if is_packed else inputs}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized" if is_packed else f"{kind['type']}-quantized",
        "config_groups": {"group_0": group},
    }
    write = functools.partial(_bytes, input_scale=_INPUT_SCALE) if static else _bytes
    return Layout(scheme, _pack_quantized if is_packed else write, config, per_tensor=strategy == "tensor")


def layouts(group: int = 32) -> dict[str, Layout]:
    """The published editions have groups and blocks of 128, or of 32 in compressed-tensors."""
    w8a8, fp8, blocks = (
        Scheme("int", 8, int8_inputs=True),
        Scheme("fp8", 8),
        Scheme("fp8", 8, group, block_outputs=group),
    )
    awq = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group, "zero_point": True}
    block_fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [group, group]}
    return {
        "awq": Layout(Scheme("int", 4, group, symmetric=False), _awq, awq),
        "gptq": _gptq_layout(Scheme("int", 4, group, reordered=True), 1),
        "gptq-asymmetric": _gptq_layout(Scheme("int", 4, group, symmetric=False), 1),
        "gptq-v2-int8": _gptq_layout(Scheme("int", 8, symmetric=False), 2),
        "w4a16": _compressed(Scheme("int", 4, group), "group"),
        "w4a16-asymmetric": _compressed(Scheme("int", 4, group, symmetric=False, reordered=True), "group"),
        "w8a16": _compressed(Scheme("int", 8, group), "group"),
        "w8a8": _compressed(w8a8, "channel"),
        "w8a8-static": _compressed(w8a8, "channel", static=True),
        "fp8-tensor": _compressed(fp8, "tensor", static=True),
        "fp8-channel": _compressed(fp8, "channel"),
        "fp8-block": _compressed(blocks, "block"),
        "fp8": Layout(blocks, functools.partial(_bytes, scale="weight_scale_inv"), block_fp8),
        "modelslim-w8a8": Layout(w8a8, _modelslim_static, modelslim_name="W8A8"),
        "modelslim-w8a8-dynamic": Layout(w8a8, _modelslim, modelslim_name="W8A8_DYNAMIC"),
        "modelslim-w8a16": Layout(Scheme("int", 8, symmetric=False), _modelslim, modelslim_name="W8A16"),
    }


LAYOUTS = layouts()


def save_quantized(
    source: Path, folder: Path, layout: str | Layout, layers: str = THINKER, *, dequantized: bool = False
) -> Path:
    """Copies the checkpoint in `source`, with the layers whose names match `layers` quantized.

    With `dequantized`, the copy is a plain checkpoint that has those layers' rounded values.
    """
    chosen = LAYOUTS[layout] if isinstance(layout, str) else layout
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    stem = "quant_model_weights" if chosen.modelslim_name and not dequantized else "model"
    shard_of: dict[str, str] = {}
    kinds: dict[str, str] = {}
    kept: list[str] = []
    for path in sorted(source.glob("model*.safetensors")):
        tensors: Tensors = {}
        shard = path.name.replace("model", stem, 1)
        for name, tensor in load_file(path).items():
            layer, is_matrix = name.removesuffix(".weight"), name.endswith(".weight") and tensor.ndim == 2
            # The tools leave a layer alone if it does not fill whole words.
            if is_matrix and re.fullmatch(layers, layer) and not any(size % 8 for size in tensor.shape):
                stored = {name: chosen.plain(tensor)} if dequantized else chosen.tensors(layer, tensor)
                kinds |= dict.fromkeys(stored, chosen.modelslim_name)
                tensors |= stored
            else:
                tensors[name], kinds[name] = tensor, "FLOAT"
                kept += [layer] if is_matrix else []
        _add_biases(tensors)
        save_file(tensors, folder / shard, {"format": "pt"})
        shard_of |= dict.fromkeys(tensors, shard)
    if (source / "model.safetensors.index.json").exists():
        index = {"metadata": {}, "weight_map": shard_of}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    if not dequantized:
        _describe(folder, chosen, kinds, kept)
    return folder


def _add_biases(tensors: Tensors) -> None:
    """ModelSlim's static layers have their bias twice: as it was, and in the units of the integer product."""
    for layer in (name.removesuffix(".quant_bias") for name in tensors if name.endswith(".quant_bias")):
        if (bias := tensors.get(f"{layer}.bias")) is not None:
            scales = tensors[f"{layer}.deq_scale"].int().view(torch.float32)
            tensors[f"{layer}.quant_bias"] += (bias / scales).round().int()


def _describe(folder: Path, layout: Layout, kinds: dict[str, str], kept: list[str]) -> None:
    if layout.config is None:
        description = {"model_quant_type": layout.modelslim_name, **kinds}
        (folder / MODELSLIM_DESCRIPTION).write_text(json.dumps(description))
        return
    config = json.loads((folder / "config.json").read_text())
    exempt = {"ignore": sorted({*kept, "lm_head"})} if "config_groups" in layout.config else {}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": layout.config | exempt}))
