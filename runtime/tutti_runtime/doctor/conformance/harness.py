"""What every check uses: seeded inputs, and a comparison whose tolerance depends on the dtype."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend

# The error allowed in a value, as a share of its own size plus the size of a typical one.
TOLERANCES = {"float32": 3e-5, "float16": 1e-2, "bfloat16": 5e-2, "int8": 0.1, "fp8": 0.2}


class Mismatch(AssertionError):
    """A device gave something other than the reference."""


class Harness:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.generator = torch.Generator().manual_seed(0)
        # The largest error so far, as a share of the tolerance.
        self.worst = 0.0

    def rounded(self, x: Tensor) -> Tensor:
        """In float64, with values that the back end's dtype holds exactly."""
        return x.to(self.backend.dtype).double()

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.rounded(torch.randn(shape, generator=self.generator) * scale)

    def place(self, x: Tensor) -> Tensor:
        """Converts to float32 on the host first, as some devices have no float64."""
        return self.backend.place(x.float() if x.is_floating_point() else x)

    def compare(self, found: Tensor, expected: Tensor, precision: str | None = None) -> None:
        """`precision` is the back end's own, unless it is given."""
        if found.device.type != self.backend.device.type or found.dtype != self.backend.dtype:
            raise Mismatch(f"the result is {found.dtype} on {found.device}")
        error = share_of_tolerance(found.cpu(), expected, TOLERANCES[precision or self.backend.precision])
        self.worst = max(self.worst, error)


def share_of_tolerance(found: Tensor, expected: Tensor, tolerance: float) -> float:
    """The largest error, where 1 is the most allowed. Raises `Mismatch` past that."""
    if found.shape != expected.shape:
        raise Mismatch(f"the shape is {list(found.shape)}, not {list(expected.shape)}")
    found, expected = found.double(), expected.double()
    allowed = tolerance * (expected.abs() + expected.square().mean().sqrt()) + 1e-30
    shares = ((found - expected).abs() / allowed).nan_to_num(torch.inf)
    if shares.max() > 1:
        at = tuple(int(index) for index in torch.unravel_index(shares.argmax(), shares.shape))
        raise Mismatch(
            f"{int((shares > 1).sum())} of {shares.numel()} values are wrong; "
            f"at {list(at)} it gave {found[at]:.6g}, not {expected[at]:.6g}"
        )
    return float(shares.max())


@dataclass(frozen=True)
class Check:
    # The method of `Backend` that it is about.
    operation: str
    case: str
    body: Callable[[Harness], None]
    # Whether it goes past 2,048 rows, which is slow in an interpreter or a simulator.
    long: bool = False

    @property
    def name(self) -> str:
        return f"{self.operation}: {self.case}"

    def run(self, backend: Backend) -> float:
        """The largest error, as a share of the tolerance."""
        harness = Harness(backend)
        with torch.no_grad():
            self.body(harness)
        return harness.worst


def checks(operation: str, body: Callable[..., None], case: str, *sizes: tuple[object, ...]) -> list[Check]:
    """One check for each tuple of `sizes`, which `body` takes after the harness, and which fill in `case`."""

    def check(size: tuple[object, ...]) -> Check:
        long = any(isinstance(number, int) and number > 2048 for number in size)
        return Check(operation, case.format(*size), lambda harness: body(harness, *size), long)

    return [check(size) for size in sizes]
