"""CPU offload, for a device that cannot hold all the weights."""

import torch
from torch import Tensor, nn

from tutti_runtime.backends.base import Backend, Op


class Offloading(Backend):
    """The same device, but a linear layer's weight stays on the host and is uploaded for each call."""

    def __init__(self, backend: Backend) -> None:
        self.settings, self.device, self.dtype = backend.settings, backend.device, backend.dtype
        self.threads, self._real = backend.threads, backend

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._real.upload(tensor, dtype)

    def adapt(self, module: nn.Module) -> None:
        self._real.adapt(module)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Op:
        on_device = super().linear
        return lambda x: on_device(weight, bias)(x)
