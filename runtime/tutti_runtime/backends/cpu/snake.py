"""The Snake activation on our own kernels, over [B, time, channels]."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import Op
from tutti_runtime.backends.cpu.matmul import contiguous


def snake(kernels: ctypes.CDLL, rate: Tensor, gain: Tensor) -> Op:
    width = len(rate)
    padded = F.pad(torch.stack((rate, gain)).float(), (0, -width % kernels.panel_width())).unbind()

    def activate(x: Tensor) -> Tensor:
        if x.shape[-1] != width:
            raise ValueError(f"A layer of {width} channels was given {x.shape[-1]}.")
        x, out = contiguous(x), torch.empty(x.shape)
        kernels.snake(*map(Tensor.data_ptr, (x, *padded, out)), x.numel() // width, width)
        return out

    return activate
