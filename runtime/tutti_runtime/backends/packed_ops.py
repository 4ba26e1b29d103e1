"""The part of `Backend` whose weights can be kept on disk, in the layout that its kernels read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from tutti_runtime.backends.device import Op
from tutti_runtime.backends.quantized_ops import QuantizedOps
from tutti_runtime.checkpoints.quantized.weights import Weight


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Plain data, so that it can be stored. Only the back end that packed it knows what it means."""

    outputs: int
    layout: dict[str, int]
    tensors: dict[str, Tensor]

    def __len__(self) -> int:
        return self.outputs


class PackedOps(QuantizedOps):
    """Optional. `packed_linear(pack(weight), bias)` must equal `linear` or `quantized_linear`."""

    @property
    def packing(self) -> str | None:
        """Names all that decides the result of `pack`, besides the weight. None if it packs nothing."""
        return None

    def pack(self, weight: Weight) -> PackedWeight:
        raise NotImplementedError

    def resident(self, weight: PackedWeight) -> PackedWeight:
        """A copy, in the memory that the kernels read fastest."""
        raise NotImplementedError

    def packed_linear(self, weight: PackedWeight, bias: Tensor | None = None) -> Op:
        """It uses the tensors where they lie: contiguous, aligned to 64 bytes, and maybe read-only."""
        raise NotImplementedError

    def pack_for_encoder(self, weight: Tensor) -> PackedWeight:
        return self.pack(weight)

    def packed_encoder_linear(
        self, weight: PackedWeight, bias: Tensor, *, gelu: bool = False
    ) -> Callable[..., Tensor]:
        """`encoder_linear`, with a weight from `pack_for_encoder`."""
        return self._for_encoder(self.packed_linear(weight, bias), gelu)

    def packed_experts(
        self, gate_up: Sequence[PackedWeight], down: Sequence[PackedWeight], per_token: int, normalized: bool
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """`experts` with a weight for each expert. Their layouts may differ."""
        raise NotImplementedError
