"""The codec and encoder part of `Backend`: convolutions, activations, and attention without a KV cache."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tutti_runtime.backends.cross_attention import CountedKeys, CrossBlocksOp, Sublayer, repeated
from tutti_runtime.backends.device import Device, Op


class CodecOps(Device):
    # Codecs

    def conv1d(self, weight: Tensor, bias: Tensor | None, *, padding: int = 0, dilation: int = 1) -> Op:
        """Over [B, channels, time]."""
        weight, bias = self.place(weight), self._place_optional(bias)
        return lambda x: F.conv1d(x, weight, bias, padding=padding, dilation=dilation)

    def conv_transpose1d(self, weight: Tensor, bias: Tensor | None, *, stride: int, padding: int = 0) -> Op:
        weight, bias = self.place(weight), self._place_optional(bias)
        return lambda x: F.conv_transpose1d(x, weight, bias, stride=stride, padding=padding)

    def conv2d(self, weight: Tensor, bias: Tensor | None) -> Op:
        """Over [B, channels, height, width], padded to keep the size. The kernel's sides are odd."""
        weight, bias = self.place(weight).contiguous(), self._place_optional(bias)
        return lambda x: F.conv2d(x, weight, bias, padding="same")

    def leaky_residual(self, convolve: Op, slope: float) -> Callable[..., Tensor]:
        """A leaky ReLU, then a convolution built by this back end. Extra arguments are added to it."""
        return lambda x, *addends: sum(addends, convolve(x if slope == 1 else F.leaky_relu(x, slope)))

    def depthwise_conv1d(self, taps: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> Op:
        """Filters each channel of [B, time, channels] with its own filter in `taps`, without padding."""
        weight, bias = self.place(taps)[:, None, None], self._place_optional(bias)

        def convolve(x: Tensor) -> Tensor:
            # Only in two dimensions does torch convolve with the channels last, and so without a copy.
            planes = x[:, None].permute(0, 3, 1, 2)
            return F.conv2d(planes, weight, bias, (1, stride), groups=len(weight))[:, :, 0].mT

        return convolve

    def snake(self, rate: Tensor, gain: Tensor) -> Op:
        """x + gain * sin²(rate * x) on [B, time, channels], with a rate and a gain for each channel."""
        rate, gain = self.place(rate), self.place(gain)
        return lambda x: torch.addcmul(x, (x * rate).sin_().square_(), gain)

    def elu(self, x: Tensor) -> Tensor:
        return F.elu(x)

    def repeat_ends(self, x: Tensor, before: int, after: int) -> Tensor:
        """[B, time, channels], padded in time with copies of its first and last positions."""
        return torch.cat((x[:, :1].expand(-1, before, -1), x, x[:, -1:].expand(-1, after, -1)), dim=1)

    # Encoders

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Op:
        weight, bias = self.place(weight), self.place(bias)
        return lambda x: F.layer_norm(x, weight.shape, weight, bias, eps)

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attention with no cache, as in an encoder, on [B, heads, length, D]. `mask` is True to attend."""
        return F.scaled_dot_product_attention(q, k, v, mask)

    def attend_to(self, k: Tensor, v: Tensor) -> Op:
        """`attend_all` for keys and values that many queries will read, as in cross-attention."""
        return functools.partial(self.attend_all, k=k.contiguous(), v=v.contiguous())

    def attend_counted(self, q: Tensor, k: Tensor, v: Tensor, counts: Tensor | None) -> Tensor:
        """`attend_all`, where each key stands for as many as `counts` says. Those are on the host."""
        return self.attend_all(q, repeated(k, counts), repeated(v, counts))

    def counted_keys(self, k: Tensor, v: Tensor) -> CountedKeys:
        """`attend_to`, with counts that are given later."""
        return lambda counts: self.attend_to(repeated(k, counts), repeated(v, counts))

    def fuse_cross_blocks(
        self, sublayers: Sequence[Sublayer], heads: int, eps: float
    ) -> CrossBlocksOp | None:
        """Blocks of attention, cross-attention and an MLP as one call, where calls are slow."""
        return None

    def adapt(self, module: nn.Module) -> None:
        """Replaces the parts of a transformers or diffusers module that run badly, or not at all, here."""
