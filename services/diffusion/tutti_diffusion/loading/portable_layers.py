"""Two layers of diffusers that call Ascend's operators wherever torch_npu is installed, on a CPU too."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn


def make_portable(module: nn.Module) -> None:
    """Gives our instance layers that do the same on every device."""
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is GEGLU:
                setattr(parent, name, _GatedGelu(child))
            elif type(child) is RMSNorm and child.weight is not None:
                setattr(parent, name, _Norm(child))


class _GatedGelu(nn.Module):
    def __init__(self, stock: GEGLU) -> None:
        super().__init__()
        self.proj = stock.proj

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.proj(x).chunk(2, dim=-1)
        gated: Tensor = value * F.gelu(gate)
        return gated


class _Norm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = stock.weight, stock.bias, stock.eps

    def forward(self, x: Tensor) -> Tensor:
        # The weight may have an axis for the heads, but the mean is over the last axis alone.
        normed = F.rms_norm(x, x.shape[-1:], eps=self.eps).to(self.weight.dtype) * self.weight
        shifted: Tensor = normed if self.bias is None else normed + self.bias
        return shifted
