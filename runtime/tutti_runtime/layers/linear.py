"""Linear layers from a checkpoint."""

import torch

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint


def fused_linear(
    checkpoint: Checkpoint, backend: Backend, outputs: dict[str, int], inputs: int, *, bias: bool = False
) -> Op:
    """One matrix product for the named layers, which read the same input. Outputs are concatenated."""
    weight = torch.cat([checkpoint.take(f"{name}.weight", size, inputs) for name, size in outputs.items()])
    biases = [checkpoint.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
    return backend.linear(weight, torch.cat(biases) if bias else None)
