"""Loads a Hugging Face module, such as an encoder, from a checkpoint onto a back end."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.cache.weights import Use
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.linear import fused_linear

M = TypeVar("M", bound=nn.Module)


class PackedLinear(nn.Module):
    def __init__(self, op: Op, backend: Backend) -> None:
        super().__init__()
        self._op = op
        # Some modules ask a layer's weight for the dtype and device to use.
        self.weight = backend.zeros(0)

    def forward(self, x: Tensor) -> Tensor:
        return self._op(x)


def load_module(build: Callable[[], M], checkpoint: Checkpoint, name: str, backend: Backend) -> M:
    """Weights that were never written take no memory, so at no time are there two copies of the module."""
    from transformers.initialization import no_init_weights  # Slow, and a text model has no such module.

    with no_init_weights():
        module = build()
    _fill(module, checkpoint, f"{name}." if name else "", backend)
    backend.adapt(module)
    return module.eval()


def _fill(module: nn.Module, checkpoint: Checkpoint, prefix: str, backend: Backend) -> None:
    for key, parameter in list(module.named_parameters(recurse=False)):
        stored = backend.place(checkpoint.take(prefix + key, *parameter.shape))
        setattr(module, key, nn.Parameter(stored, requires_grad=False))
    for key, buffer in list(module.named_buffers(recurse=False)):
        if prefix + key in checkpoint:
            buffer = checkpoint.take(prefix + key, *buffer.shape).to(buffer.dtype)
        setattr(module, key, buffer.to(backend.device))
    for key, child in list(module.named_children()):
        if type(child) is nn.Linear:
            outputs, inputs = {prefix + key: child.out_features}, child.in_features
            has_bias = child.bias is not None
            linear = fused_linear(checkpoint, backend, outputs, inputs, bias=has_bias, use=Use.ON_DEMAND)
            setattr(module, key, PackedLinear(linear, backend))
        else:
            _fill(child, checkpoint, f"{prefix}{key}.", backend)
