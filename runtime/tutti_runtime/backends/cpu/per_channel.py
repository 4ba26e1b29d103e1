"""Snake and depthwise convolutions on our own kernels, over [B, time, channels]."""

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
        x, out = _checked(x, width), torch.empty(x.shape)
        kernels.snake(*map(Tensor.data_ptr, (x, *padded, out)), x.numel() // width, width)
        return out

    return activate


def depthwise_conv1d(kernels: ctypes.CDLL, taps: Tensor, bias: Tensor | None, stride: int) -> Op:
    (width, size), lanes = taps.shape, kernels.panel_width() // 2
    columns = torch.column_stack((torch.zeros(width) if bias is None else bias.float(), taps.float()))
    weight = F.pad(columns, (0, 0, 0, -width % lanes)).unflatten(0, (-1, lanes)).mT.contiguous()

    def convolve(x: Tensor) -> Tensor:
        x, (items, length, _) = _checked(x, width), x.shape
        out = torch.empty(items, (length - size) // stride + 1, width)
        pointers = map(Tensor.data_ptr, (x, weight, out))
        kernels.convolve_depthwise(*pointers, items, length, out.shape[1], width, size, stride)
        return out

    return convolve


def _checked(x: Tensor, width: int) -> Tensor:
    if x.shape[-1] != width:
        raise ValueError(f"A layer of {width} channels was given {x.shape[-1]}.")
    return contiguous(x)
