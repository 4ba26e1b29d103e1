"""Quantized checkpoints on vLLM, which reads their tensors itself. Only their descriptions are adapted."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.quantization import Json, modelslim_description, quantization_entry, read_quantization
from tutti_runtime.checkpoints.quantized.tensors import published_name
from tutti_thinker.family import is_decoders

# The start of the decoder's names, or of a pattern for them, when a tool saw the thinker alone.
_RELATIVE_NAME = re.compile(r"^((?:re:|[+-]:)?\^?)(?=model\\?\.|lm_head)")
# Each method's list of the layers that it left alone. vLLM finds those of GPTQ by itself.
_EXEMPT_LISTS = {"awq": "modules_to_not_convert", "fp8": "ignored_layers", "compressed-tensors": "ignore"}


def refuse_unreadable(files: ModelFiles, methods: Collection[str]) -> None:
    """Before any weight is downloaded. `methods` are the values of `quant_method` that vLLM knows."""
    found = read_quantization(files, strict=False)
    if found is None:
        return
    method = quantization_entry(files.read_json("config.json")).get("quant_method")
    if found.refusal and method not in methods:
        raise SetupError(found.refusal)


def quantization_config(files: ModelFiles, prefix: str, shards: Iterable[Path]) -> Json:
    """config.json's entry, wherever it was, with names that start with the thinker's `prefix`."""
    entry: Json = _with_prefix(quantization_entry(files.read_json("config.json")), prefix)
    if entry.get("static_groups"):  # Such groups are in order, but vLLM looks only at `desc_act`.
        entry["desc_act"] = False
    if key := _EXEMPT_LISTS.get(entry.get("quant_method", "")):
        # Published lists are incomplete, and vLLM would expect scales for every layer that they omit.
        listed = entry.get(key) or entry.get("modules_to_not_convert") or []
        entry[key] = sorted({*listed, *_plain_layers(shards, prefix)})
    return entry


def modelslim_config(files: ModelFiles, prefix: str) -> Json:
    """ModelSlim's description, if there is one. An omni edition has `prefix` even on its settings."""
    description = modelslim_description(files, files.read_json("config.json"))
    return {_with_prefix(key.removeprefix(prefix), prefix): value for key, value in description.items()}


def _with_prefix(value: Any, prefix: str) -> Any:
    if isinstance(value, dict):
        return {_with_prefix(key, prefix): _with_prefix(inner, prefix) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_prefix(inner, prefix) for inner in value]
    return _RELATIVE_NAME.sub(rf"\1{prefix}", published_name(value)) if isinstance(value, str) else value


def _plain_layers(shards: Iterable[Path], prefix: str) -> set[str]:
    """The decoder's layers that have a matrix, and nothing else but a bias."""
    matrices, quantized = set(), set()
    for shard in (shard for shard in shards if shard.suffix == ".safetensors"):
        with safe_open(shard, "pt") as file:
            for stored in file.keys():  # noqa: SIM118 (it is not a dict)
                layer, _, part = published_name(stored).rpartition(".")
                if part == "weight" and len(file.get_slice(stored).get_shape()) == 2:
                    matrices.add(layer)
                elif part.startswith(("weight_", "qweight")):
                    quantized.add(layer)
    return {layer for layer in matrices - quantized if is_decoders(f"{layer}.", prefix)}
