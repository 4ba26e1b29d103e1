"""What Whisper's encoder and decoder share: reading their weights, and the layout of their heads."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.backends.packed_ops import PackedWeight
from tutti_runtime.checkpoints.cache.weights import Use, cached
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.linear import linear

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

    def table(self, name: str, rows: int) -> Tensor:
        """An embedding. From the weight cache, only the rows that are read take memory."""
        stored = self._cached([name], rows, self.width, _as_table, Use.BY_ROW)
        return stored if isinstance(stored, Tensor) else stored.tensors["table"]

    def head(self, name: str, outputs: int) -> Op:
        return linear(self.backend, self._cached([name], outputs, self.width, self.backend.pack))

    def linear(self, names: Sequence[str], outputs: int, inputs: int) -> Op:
        """One product for the named layers, each of which has `outputs`."""
        weight = self._cached(names, outputs, inputs, self.backend.pack)
        return linear(self.backend, weight, self._biases(names, outputs))

    def encoder_linear(
        self, names: Sequence[str], outputs: int, inputs: int, *, gelu: bool = False
    ) -> Callable[..., Tensor]:
        """`linear` for many rows at a time."""
        backend, bias = self.backend, self._biases(names, outputs)
        weight = self._cached(names, outputs, inputs, backend.pack_for_encoder)
        if isinstance(weight, Tensor):
            product = functools.partial(backend.encoder_linear, weight, bias)
        else:
            product = functools.partial(backend.packed_encoder_linear, weight, bias)
        return self.with_gelu(product) if gelu else product()

    def norm_weights(self, name: str) -> tuple[Tensor, Tensor]:
        return self.checkpoint.take(f"{name}.weight", self.width).float(), self.bias(name, self.width)

    def norm(self, name: str) -> Op:
        return self.backend.layer_norm(*self.norm_weights(name), eps=NORM_EPS)

    def with_gelu(self, build: Callable[..., Op]) -> Op:
        """The tanh form saves a pass, and differs from the exact one by far less than int8 rounds."""
        backend = self.backend
        if backend.precision == "int8":
            return build(gelu=True)
        product = build()
        return lambda x: backend.gelu(product(x))

    def _biases(self, names: Sequence[str], size: int) -> Tensor:
        return torch.cat([self.bias(name, size) for name in names])

    def _cached(
        self,
        names: Sequence[str],
        outputs: int,
        inputs: int,
        pack: Callable[[Tensor], PackedWeight],
        use: Use = Use.EVERY_STEP,
    ) -> Tensor | PackedWeight:
        """The layers' weights, joined. They are packed only if the weight cache is in use."""

        def read() -> Tensor:
            first, *others = (self.matrix(name, outputs, inputs) for name in names)
            return torch.cat([first, *others]) if others else first

        recipe = "whisper", pack.__name__, names, outputs, inputs
        stored = cached(self.checkpoint, self.backend, names, recipe, use, lambda: [[pack(read())]])
        return stored[0][0] if stored else read()


def projections(attention: str, *parts: str) -> list[str]:
    """The names of some of an attention's q, k, v and out."""
    return [f"{attention}.{part}_proj" for part in parts]


def _as_table(weight: Tensor) -> PackedWeight:
    return PackedWeight(len(weight), {}, {"table": weight})


def split_heads(fused: Tensor, head_shape: tuple[int, int], beams: int = 1) -> Tensor:
    """[beams * tokens, parts * width] to [parts, beams, heads, tokens, D]."""
    return fused.view(beams, len(fused) // beams, -1, *head_shape).permute(2, 0, 3, 1, 4)


def join_heads(heads: Tensor) -> Tensor:
    """[beams, heads, tokens, D] to [beams * tokens, width]."""
    return heads.transpose(1, 2).reshape(len(heads) * heads.shape[2], -1)
