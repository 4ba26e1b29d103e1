"""One quantized layer's tensors as a file has them, each checked as it is read."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tutti.errors import SetupError
from tutti.quantization import Quantization, Scheme

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class StoredLayer:
    model: str
    name: str
    # The full name of each tensor, by its last part, such as "qweight".
    parts: Mapping[str, str]
    read: Callable[[str], Tensor]
    quantization: Quantization

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def get(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Tensor:
        """In `shape`, None is any size. With no shape, any shape will do."""
        if part not in self:
            raise self.damaged(part, "is missing")
        tensor = self.read(self.parts[part])
        if tensor.dtype not in dtypes:
            raise self.damaged(part, f"is {_named([tensor.dtype])}, not {_named(dtypes)}")
        sizes = zip(shape, tensor.shape, strict=False)
        if shape and (len(shape) != tensor.ndim or any(want not in (None, have) for want, have in sizes)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.damaged(part, f"has the shape {list(tensor.shape)}, not [{wanted}]")
        if not tensor.numel():
            raise self.damaged(part, "is empty")
        return tensor

    def scales(self, part: str, *shape: int | None) -> Tensor:
        return self.finite(part, self.get(part, FLOATS, *shape))

    def finite(self, part: str, tensor: Tensor) -> Tensor:
        if not tensor.abs().max().isfinite():
            raise self.damaged(part, "holds NaN or infinity")
        return tensor

    def scheme(self, part: str, tensor: Tensor, fits: Callable[[Scheme], bool]) -> Scheme:
        """The first of the config's schemes that explains the tensor."""
        if found := next(filter(fits, self.quantization.schemes), None):
            return found
        stored = f"{_named([tensor.dtype])} {list(tensor.shape)}"
        raise self.damaged(part, f"is {stored}, which does not fit its layer in {self.quantization}")

    def damaged(self, part: str, cause: str) -> SetupError:
        return SetupError(
            f"In the model {self.model}, the tensor {self.parts.get(part, f'{self.name}.{part}')} {cause}. "
            "Download the model again, and check that its config.json belongs to these weights."
        )


def group_size(scheme: Scheme, inputs: int) -> int:
    return min(scheme.group or inputs, inputs)


def pieces(size: int, piece: int) -> int:
    """How many pieces cover `size`. The last may be short."""
    return -(-size // piece)


def _named(dtypes: Iterable[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
