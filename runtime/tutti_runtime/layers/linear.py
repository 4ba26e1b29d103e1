"""Linear layers from a checkpoint."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.quantized.weights import Weight, concatenated
from tutti_runtime.checkpoints.reader import Checkpoint


def fused_linear(
    checkpoint: Checkpoint, backend: Backend, outputs: dict[str, int], inputs: int, *, bias: bool = False
) -> Op:
    """One matrix product for the named layers, which read the same input. Outputs are concatenated."""
    weights = concatenated([checkpoint.take_weight(name, size, inputs) for name, size in outputs.items()])
    biases: Sequence[Tensor | None] = [None] * len(weights)
    if bias:
        whole = torch.cat([checkpoint.take(f"{name}.bias", size) for name, size in outputs.items()])
        biases = whole.split_with_sizes([len(weight) for weight in weights])
    layers = [linear(backend, *pair) for pair in zip(weights, biases, strict=True)]
    return layers[0] if len(layers) == 1 else backend.joined_linear(layers)


def linear(backend: Backend, weight: Weight, bias: Tensor | None = None) -> Op:
    if isinstance(weight, Tensor):
        return backend.linear(weight, bias)
    return backend.quantized_linear(weight, bias)


def embedding(backend: Backend, weight: Weight) -> Op:
    return backend.embedding(weight) if isinstance(weight, Tensor) else backend.quantized_embedding(weight)
