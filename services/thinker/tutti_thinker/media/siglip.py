"""SigLIP's vision transformer, on a back end's operations. It reads square tiles of one size."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.errors import SetupError, quoted
from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.quantized.weights import concatenated
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.linear import joined_linear

_ACTIVATION = "gelu_pytorch_tanh"
# A config.json leaves out the values that are transformers' defaults.
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": _ACTIVATION,
    "layer_norm_eps": 1e-6,
}


def _norm(config: Mapping[str, Any], checkpoint: Checkpoint, name: str, backend: Backend) -> Op:
    weight, bias = (checkpoint.take(f"{name}.{part}", config["hidden_size"]) for part in ("weight", "bias"))
    return backend.layer_norm(weight, bias, config["layer_norm_eps"])


def _linear(
    checkpoint: Checkpoint,
    backend: Backend,
    prefix: str,
    outputs: int,
    inputs: int,
    *names: str,
    gelu: bool = False,
) -> Callable[..., Tensor]:
    """One `encoder_linear` for the named layers."""
    sizes = {prefix + name: outputs for name in names}
    weights = concatenated([checkpoint.take_weight(name, outputs, inputs) for name in sizes])
    bias = torch.cat([checkpoint.take(f"{name}.bias", outputs) for name in sizes])
    if len(weights) == 1 and isinstance(weights[0], Tensor):
        return backend.encoder_linear(weights[0], bias, gelu=gelu)
    linear = joined_linear(backend, weights, bias)
    return lambda x, *addends: sum(addends, F.gelu(linear(x), approximate="tanh") if gelu else linear(x))


class _Block:
    def __init__(
        self, config: Mapping[str, Any], checkpoint: Checkpoint, prefix: str, backend: Backend
    ) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self._heads, self._backend = config["num_attention_heads"], backend
        attention = functools.partial(_linear, checkpoint, backend, f"{prefix}self_attn.", width, width)
        mlp = functools.partial(_linear, checkpoint, backend, f"{prefix}mlp.")
        self._attention_norm = _norm(config, checkpoint, f"{prefix}layer_norm1", backend)
        self._qkv = attention("q_proj", "k_proj", "v_proj")
        self._out = attention("out_proj")
        self._mlp_norm = _norm(config, checkpoint, f"{prefix}layer_norm2", backend)
        self._up = mlp(inner, width, "fc1", gelu=True)
        self._down = mlp(width, inner, "fc2")

    def __call__(self, x: Tensor) -> Tensor:
        fused = self._qkv(self._attention_norm(x))
        q, k, v = fused.view(1, len(x), 3, self._heads, -1).permute(2, 0, 3, 1, 4)
        x = self._out(self._backend.attend_all(q, k, v).transpose(1, 2).reshape(x.shape), x)
        return self._down(self._up(self._mlp_norm(x)), x)


class SiglipTower:
    def __init__(
        self, config: Mapping[str, Any], checkpoint: Checkpoint, prefix: str, backend: Backend
    ) -> None:
        config = {**_DEFAULTS, **config}
        if config["hidden_act"] != _ACTIVATION:
            raise SetupError(
                f"The vision encoder has the hidden_act {quoted(config['hidden_act'])}, which Tutti does not "
                f"run. Choose a model whose SigLIP has {_ACTIVATION}."
            )
        self.width: int = config["hidden_size"]
        self._patch, self._backend = config["patch_size"], backend
        # Patches along one side of a tile. Pixels that do not fill a patch are left out.
        self.side: int = config["image_size"] // self._patch
        name = f"{prefix}embeddings.patch_embedding"
        # Patches do not overlap, so their convolution is a linear layer.
        weight = checkpoint.take(f"{name}.weight", self.width, 3, self._patch, self._patch).flatten(1)
        self._embed = backend.encoder_linear(weight, checkpoint.take(f"{name}.bias", self.width))
        name = f"{prefix}embeddings.position_embedding.weight"
        self._positions = backend.place(checkpoint.take(name, self.side**2, self.width))
        self._blocks = [
            _Block(config, checkpoint, f"{prefix}encoder.layers.{index}.", backend)
            for index in range(config["num_hidden_layers"])
        ]
        self._norm = _norm(config, checkpoint, f"{prefix}post_layernorm", backend)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Normalised [tiles, 3, height, width] to [tiles, patches, width]."""
        # One tile has rows enough to keep a device busy, and its values stay in a CPU's cache.
        return torch.stack([self._encode(tile) for tile in pixels])

    def _encode(self, tile: Tensor) -> Tensor:
        patches = tile.unfold(1, self._patch, self._patch).unfold(2, self._patch, self._patch)
        rows = patches.permute(1, 2, 0, 3, 4).reshape(self.side**2, -1)
        x = self._embed(self._backend.place(rows), self._positions)
        for block in self._blocks:
            x = block(x)
        return self._norm(x)
