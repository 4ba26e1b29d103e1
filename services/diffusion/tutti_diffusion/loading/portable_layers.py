"""Replaces two diffusers layers that call Ascend's operators if torch_npu is installed, even on a CPU."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn


def make_portable(module: nn.Module) -> None:
    """Swaps them, in this instance only, for layers that work on every device."""
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if type(layer) is GEGLU:
            module.set_submodule(name, _GatedGelu(layer))
        elif type(layer) is RMSNorm and layer.weight is not None:
            module.set_submodule(name, _Norm(layer))


class _GatedGelu(nn.Module):
    def __init__(self, original: GEGLU) -> None:
        super().__init__()
        self.proj = original.proj

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.proj(x).chunk(2, dim=-1)
        gated: Tensor = value * F.gelu(gate)
        return gated


class _Norm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = original.weight, original.bias, original.eps

    def forward(self, x: Tensor) -> Tensor:
        # The weight may have an axis for the heads, but the mean is over the last axis alone.
        normed = F.rms_norm(x, x.shape[-1:], eps=self.eps).to(self.weight.dtype) * self.weight
        shifted: Tensor = normed if self.bias is None else normed + self.bias
        return shifted
