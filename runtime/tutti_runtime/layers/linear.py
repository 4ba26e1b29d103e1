"""Linear layers and embeddings from a checkpoint, whether or not their weights are quantized."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.quantized.weights import Weight, concatenated
from tutti_runtime.checkpoints.reader import Checkpoint


def fused_linear(
    checkpoint: Checkpoint, backend: Backend, outputs: dict[str, int], inputs: int, *, bias: bool = False
) -> Op:
    """One matrix product for the named layers, which read the same input. Outputs are concatenated."""
    weights = fused_weights(checkpoint, backend, outputs, inputs)
    return joined_linear(backend, weights, fused_bias(checkpoint, outputs) if bias else None)


def fused_weights(
    checkpoint: Checkpoint, backend: Backend, outputs: Mapping[str, int], inputs: int
) -> list[Weight]:
    """The named layers as one weight, or as several if their formats differ."""
    return concatenated([checkpoint.take_weight(name, size, inputs) for name, size in outputs.items()])


def fused_bias(checkpoint: Checkpoint, outputs: Mapping[str, int]) -> Tensor:
    return torch.cat([checkpoint.take(f"{name}.bias", size) for name, size in outputs.items()])


def joined_linear(backend: Backend, weights: Sequence[Weight], bias: Tensor | None = None) -> Op:
    sizes = [len(weight) for weight in weights]
    biases = [None] * len(sizes) if bias is None else bias.split_with_sizes(sizes)
    layers = [linear(backend, *pair) for pair in zip(weights, biases, strict=True)]
    return layers[0] if len(layers) == 1 else backend.joined_linear(layers)


def linear(backend: Backend, weight: Weight, bias: Tensor | None = None) -> Op:
    if isinstance(weight, Tensor):
        return backend.linear(weight, bias)
    return backend.quantized_linear(weight, bias)


def embedding(backend: Backend, weight: Weight) -> Op:
    return backend.embedding(weight) if isinstance(weight, Tensor) else backend.quantized_embedding(weight)


def plain_weight(checkpoint: Checkpoint, layer: str, outputs: int | None, inputs: int) -> Tensor:
    """For a small weight that is padded or computed with as it loads, and so cannot stay quantized."""
    weight = checkpoint.take_weight(layer, outputs, inputs)
    return weight if isinstance(weight, Tensor) else weight.dequantized()
