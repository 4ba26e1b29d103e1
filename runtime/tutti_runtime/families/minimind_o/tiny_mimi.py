"""Builds a tiny checkpoint of the Mimi codec, in the layout of kyutai/mimi."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import MimiConfig, MimiModel

# The codebooks and the rates are the real ones. The attention window is 6 frames, where the real one is 125.
TINY = {
    "hidden_size": 32,
    "upsample_groups": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "sliding_window": 12,
    "num_filters": 4,
    "num_quantizers": 10,
    "codebook_dim": 16,
    "vector_quantization_hidden_dimension": 16,
}

_TRANSPOSED = re.compile(r"decoder\.layers\.[1-9]\d*\.conv\.weight")


def save_mimi(folder: Path, **sizes: Any) -> Path:
    """With no `sizes`, it has the published ones. Like the published one, it is stored in float32."""
    config = {"model_type": "mimi", "frame_rate": 12.5, "rope_theta": 10000.0, **sizes}
    with torch.device("meta"):
        tensors = MimiModel(MimiConfig(**config)).state_dict()
    generator = torch.Generator().manual_seed(0)
    shapes = sorted((_published(name), tensor.shape) for name, tensor in tensors.items())
    weights = {name: _weight(name, torch.randn(shape, generator=generator)) for name, shape in shapes}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_tiny_mimi(folder: Path) -> Path:
    return save_mimi(folder, **TINY)


def _published(name: str) -> str:
    """The published name, from before transformers split the model into an encoder and a decoder."""
    return re.sub(r"^(encoder|decoder)\.", "", name).replace("_seanet", "")


def _weight(name: str, noise: Tensor) -> Tensor:
    """Large enough that every layer affects the audio, and small enough that it does not clip."""
    if name.endswith("embed_sum"):
        return 0.4 * noise
    if name.endswith(("cluster_usage", "initialized")):
        return 1 + noise.abs()
    if noise.ndim == 1:
        return 0.1 * noise + (name.endswith("norm.weight") + 0.5 * name.endswith("scale"))
    inputs = 2 * len(noise) if _TRANSPOSED.fullmatch(name) and len(noise) > 1 else noise[0].numel()
    return noise / math.sqrt(inputs) * (0.04 if len(noise) == 1 else 1)
