"""Reads a vocoder's weights from a checkpoint by name prefix, and builds small layers from them."""

from dataclasses import dataclass, replace

from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.linear import fused_linear


@dataclass(frozen=True)
class Weights:
    """The tensors under one name prefix. `weights / "a.b"` extends the prefix."""

    checkpoint: Checkpoint
    backend: Backend
    name: str

    def __truediv__(self, part: str | int) -> "Weights":
        return replace(self, name=f"{self.name}.{part}")

    def take(self, key: str, *shape: int | None) -> Tensor:
        return self.checkpoint.take(f"{self.name}.{key}", *shape)

    def vector(self, key: str, size: int) -> Tensor:
        return self.backend.place(self.take(key, size))

    def pair(self, outputs: int, *inputs: int | None) -> tuple[Tensor, Tensor]:
        """A layer's weight and bias, on the host."""
        return self.take("weight", outputs, *inputs), self.take("bias", outputs)

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool = True) -> Op:
        """The named layers fused into one matrix product. Their outputs are concatenated."""
        named = {f"{self.name}.{key}": size for key, size in outputs.items()}
        return fused_linear(self.checkpoint, self.backend, named, inputs, bias=bias)

    def snake(self, channels: int) -> Op:
        """The activation x + sin²(ax) / b, on [batch, time, channels]. a and b are stored as logs."""
        rate, divisor = (self.take(key, channels).float().exp() for key in ("alpha", "beta"))
        return self.backend.snake(rate, 1 / (divisor + 1e-9))
