"""A quantized checkpoint's tensors under the names that its 16-bit original has."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol, cast

import torch
from torch import Tensor

from tutti.errors import SetupError
from tutti.quantization import Quantization
from tutti_runtime.checkpoints.quantized.byte_formats import read_bytes, static_bias
from tutti_runtime.checkpoints.quantized.packed_formats import read_awq, read_gptq, read_pack_quantized
from tutti_runtime.checkpoints.quantized.stored_layer import FLOATS, StoredLayer
from tutti_runtime.checkpoints.quantized.weights import InputRounding, Weight

# The last parts of the names of the tensors that make up a quantized weight.
_PARTS = frozenset(
    {"qweight", "qzeros", "scales", "g_idx"}
    | {f"weight_{x}" for x in ("packed", "shape", "scale", "scale_inv", "zero_point", "offset", "g_idx")}
    | {"input_scale", "input_zero_point", "input_offset", "deq_scale", "quant_bias"}
)
_SIGNS_OF_QUANTIZATION = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".deq_scale")
# The scales of a quantized KV cache or attention, which Tutti keeps wider.
_UNUSED = re.compile(
    r"\.((k|v|q|kv|prob|output)_(scale|zero_point)|kv_cache_(scale|offset)|fa_[qkv]\.(scale|offset))$"
)
# Some tools save a vision model under the names that transformers gives it in memory.
_NAMES_IN_MEMORY = re.compile(r"^model\.(?=visual\.)|(?<=^model\.)language_model\.")
# The layers that read each norm of a decoder block.
_NORM_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


class StoredTensors(Protocol):
    @property
    def shard_of(self) -> Mapping[str, str]:
        """The name of the file that holds each tensor."""

    def read(self, name: str) -> Weight: ...


class LayerTensors:
    """Each layer is judged by the tensors that it has: the configs' lists of exempt layers are incomplete."""

    def __init__(self, stored: StoredTensors, quantization: Quantization | None, model: str) -> None:
        self._stored, self._quantization, self._model = stored, quantization, model
        # The stored name of each tensor that is read as it is.
        self._plain: dict[str, str] = {}
        # The stored names of each quantized layer's tensors.
        self._layers: dict[str, dict[str, str]] = defaultdict(dict)
        if quantization is None or quantization.format == "gguf":
            self._keep_all()
        else:
            self._group_by_layer(quantization)
        self.names = {*self._plain, *(f"{layer}.weight" for layer in self._layers)}
        self.names |= {f"{layer}.bias" for layer, parts in self._layers.items() if _has_bias(parts)}

    def shards(self, name: str) -> set[str]:
        parts = [self._plain[name]] if name in self._plain else self._layers[name.rpartition(".")[0]].values()
        return {self._stored.shard_of[part] for part in parts}

    def read(self, name: str) -> Weight:
        if name in self._plain:
            return self._read_plain(name)
        layer_name, _, part = name.rpartition(".")
        assert self._quantization
        self._refuse_unreadable()
        layer = StoredLayer(
            self._model, layer_name, self._layers[layer_name], self._tensor, self._quantization
        )
        return _weight(layer) if part == "weight" else _bias(layer)

    def _refuse_unreadable(self) -> None:
        if self._quantization and self._quantization.refusal:
            raise SetupError(self._quantization.refusal)

    def _tensor(self, name: str) -> Tensor:
        return cast(Tensor, self._stored.read(name))

    def _read_plain(self, name: str) -> Weight:
        found = self._stored.read(self._plain[name])
        if not isinstance(found, Tensor) or not name.endswith(".weight"):
            return found
        # Outside a quantized checkpoint, FP8 without a scale is simply a narrow float.
        if not found.is_floating_point() or (self._quantization and found.itemsize == 1):
            self._refuse_unreadable()
            raise SetupError(
                f"In the model {self._model}, the tensor {self._plain[name]} is "
                f"{str(found.dtype).removeprefix('torch.')}, but its scales are missing. Download the "
                "model again, and check that its config.json belongs to these weights."
            )
        return found

    def _keep_all(self) -> None:
        self._plain = {name: name for name in self._stored.shard_of}
        if name := next((name for name in self._plain if name.endswith(_SIGNS_OF_QUANTIZATION)), None):
            raise SetupError(
                f"The model {self._model} has the quantized tensor {name}, but no quantization_config in its "
                "config.json and no quant_model_description.json. Use the files that came with the weights."
            )

    def _group_by_layer(self, quantization: Quantization) -> None:
        for stored in self._stored.shard_of:
            name = published_name(stored)
            layer, _, part = name.rpartition(".")
            if part in _PARTS:
                self._layers[layer][part] = stored
            elif not _UNUSED.search(name):
                self._plain[name] = stored
        # With no scheme, its weights were saved in 16 bits, with scales that were not applied.
        if not quantization.schemes and not quantization.refusal:
            self._layers.clear()
        for layer, parts in self._layers.items():
            for part in ("weight", "bias"):
                if f"{layer}.{part}" in self._plain:
                    parts[part] = self._plain.pop(f"{layer}.{part}")
        if quantization.format == "modelslim":
            self._read_smoothing()

    def _read_smoothing(self) -> None:
        """ModelSlim's smoothing rescales a norm's weight and gives it a bias.

        MindIE's files have those under `module`. In the older ones, the usual name holds the original weight.
        """
        copies = [name for name in self._plain if "norm.module." in name]
        smoothed = {name.replace(".module.", "."): self._plain.pop(name) for name in copies}
        biases = (name for name in self._plain if name.endswith("norm.bias"))
        for norm in {name.rpartition(".")[0] for name in (*smoothed, *biases)}:
            block, _, last = norm.rpartition(".")
            readers = [f"{block}.{reader}" for reader in _NORM_READERS.get(last, ())]
            if readers and all(x in self._layers or f"{x}.weight" in self._plain for x in readers):
                self._connect(norm, readers, smoothed)

    def _connect(self, norm: str, readers: list[str], smoothed: Mapping[str, str]) -> None:
        """The norm takes its smoothed weight. The layers that read it add its bias's effect to their own."""
        weight, bias = self._plain.get(f"{norm}.weight"), self._plain.pop(f"{norm}.bias", None)
        if smoothed_weight := smoothed.get(f"{norm}.weight"):
            self._plain[f"{norm}.weight"] = smoothed_weight
        for reader in readers:
            if reader in self._layers:
                parts = {"norm_bias": smoothed.get(f"{norm}.bias", bias)}
            else:
                parts = {part: self._plain.pop(f"{reader}.{part}", None) for part in ("weight", "bias")}
                parts |= {"norm_bias": bias, "original_norm": weight, "smoothed_norm": smoothed_weight}
            self._layers[reader] |= {part: stored for part, stored in parts.items() if stored}


def published_name(stored: str) -> str:
    return _NAMES_IN_MEMORY.sub("", stored)


def _has_bias(parts: Mapping[str, str]) -> bool:
    return any(part in parts for part in ("bias", "quant_bias", "norm_bias"))


def _weight(layer: StoredLayer) -> Weight:
    if layer.quantization.format == "awq":
        return read_awq(layer)
    if layer.quantization.format in ("gptq", "gptq_v2"):
        return read_gptq(layer)
    if "weight_packed" in layer or ("weight" not in layer and "weight_shape" in layer):
        return read_pack_quantized(layer)
    if _PARTS.isdisjoint(layer.parts):
        return _unquantized(layer)
    weight = read_bytes(layer)
    if weight.input_rounding and "norm_bias" in layer and layer.scales("norm_bias").any():
        # The stored scale suits the inputs only with that bias added.
        return dataclasses.replace(weight, input_rounding=InputRounding())
    return weight


def _unquantized(layer: StoredLayer) -> Tensor:
    """A layer that ModelSlim left in 16 bits expects the original norm, so it undoes the smoothed one."""
    weight = layer.get("weight", FLOATS, None, None)
    if "smoothed_norm" not in layer:
        return weight
    original, smoothed = (layer.scales(f"{x}_norm", weight.shape[1]) for x in ("original", "smoothed"))
    return weight * torch.where(smoothed == 0, 1, original.float() / smoothed)


def _bias(layer: StoredLayer) -> Tensor:
    terms = []
    if "bias" in layer or "quant_bias" in layer:
        terms.append(layer.get("bias", FLOATS, None) if "bias" in layer else static_bias(layer))
    if "norm_bias" in layer:
        weight = _weight(layer)
        plain = weight.float() if isinstance(weight, Tensor) else weight.dequantized()
        terms.append(torch.mv(plain, layer.scales("norm_bias", plain.shape[1]).float()))
    return sum(terms[1:], terms[0])
