"""What Whisper's encoder and decoder share: reading their weights, and the layout of their heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint

NORM_EPS = 1e-5


@dataclass
class Loader:
    checkpoint: Checkpoint
    backend: Backend
    width: int

    def matrix(self, name: str, *shape: int) -> Tensor:
        """OpenAI's float32 files hold float16 values. As float16 they take half the memory."""
        stored = self.checkpoint.take(f"{name}.weight", *shape)
        if stored.dtype != torch.float32:
            return stored
        half = stored.half()
        return half if all(map(torch.equal, stored.split(4096), half.split(4096))) else stored

    def bias(self, name: str, size: int) -> Tensor:
        if name.endswith("k_proj"):  # Softmax would cancel a bias on the keys, so they have none.
            return torch.zeros(size)
        return self.checkpoint.take(f"{name}.bias", size).float()

    def linear(self, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        return self.matrix(name, outputs, inputs), self.bias(name, outputs)

    def projections(self, attention: str, *parts: str) -> tuple[Tensor, Tensor]:
        """Some of an attention's q, k, v and out, fused into one product."""
        names = [f"{attention}.{part}_proj" for part in parts]
        weight = torch.cat([self.matrix(name, self.width, self.width) for name in names])
        return weight, torch.cat([self.bias(name, self.width) for name in names])

    def norm_weights(self, name: str) -> tuple[Tensor, Tensor]:
        return self.checkpoint.take(f"{name}.weight", self.width).float(), self.bias(name, self.width)

    def norm(self, name: str) -> Op:
        return self.backend.layer_norm(*self.norm_weights(name), eps=NORM_EPS)

    def with_gelu(self, weight: Tensor, bias: Tensor) -> Op:
        """The tanh form saves a pass, and differs from the exact one by far less than int8 rounds."""
        backend = self.backend
        if backend.precision == "int8":
            return backend.encoder_linear(weight, bias, gelu=True)
        product = backend.encoder_linear(weight, bias)
        return lambda x: backend.gelu(product(x))


def split_heads(fused: Tensor, head_shape: tuple[int, int], beams: int = 1) -> Tensor:
    """[beams * tokens, parts * width] to [parts, beams, heads, tokens, D]."""
    return fused.view(beams, len(fused) // beams, -1, *head_shape).permute(2, 0, 3, 1, 4)


def join_heads(heads: Tensor) -> Tensor:
    """[beams, heads, tokens, D] to [beams * tokens, width]."""
    return heads.transpose(1, 2).reshape(len(heads) * heads.shape[2], -1)
