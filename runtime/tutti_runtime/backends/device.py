"""The device part of `Backend`: discovery, dtype, threads, memory and graph capture."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from tutti import cgroups
from tutti.errors import SetupError
from tutti.memory import host_memory
from tutti.memory.card import Card
from tutti.settings import ComputeSettings

# A layer whose weights were packed and moved to the device when it was built.
Op = Callable[[Tensor], Tensor]
Step = TypeVar("Step", bound=Callable[..., Any])

_HOST_CACHE_BYTES = 512 << 20


class Device:
    # Its kind, as --device names it.
    flag_name = ""
    # Defaults for --max-num-batched-tokens, and for code2wav's --max-num-seqs.
    step_tokens = 2048
    vocoder_batch = 16
    # Whether it supports `--quantization int8`, and whether int8 is certain to be faster.
    has_int8 = prefers_int8 = False
    # Whether its work runs beside the host's. If so, a decode step has one copy each way (see bundle.py),
    # and the host prepares the next step meanwhile.
    is_asynchronous = False
    # Whether a row's result has the same bits whatever else is in its step.
    is_batch_invariant = False

    def __init__(self, device: str, settings: ComputeSettings, core_share: float = 1.0) -> None:
        self.settings = settings
        self.device = _usable_device(device)
        self.dtype: torch.dtype = (
            self.auto_dtype() if settings.dtype == "auto" else getattr(torch, settings.dtype)
        )
        if settings.quantization == "int8" and not self.has_int8:
            raise SetupError(
                "--quantization int8 runs only on Tutti's own CPU kernels, which need --device cpu, a C "
                "compiler, the native engine and any --dtype but float16. Choose int4, leave the flag out, "
                "or give it to one stage, as --talker-quantization."
            )
        self.threads = settings.threads or self.auto_threads(core_share)
        torch.set_num_threads(self.threads)
        # The back ends of the other devices in `--device a,b`.
        self.further_parts: list[Self] = []

    @classmethod
    def device_count(cls) -> int:
        """The number of cards of this kind. `--device auto` picks a back end that finds one."""
        return 0

    @classmethod
    def fault(cls, index: int = 0) -> str | None:
        """Why a card that is present cannot be used, such as an old driver, with the remedy; or None."""
        return None

    @classmethod
    def is_built(cls) -> bool:
        """Whether torch was built for this kind of card. If not, a `fault` does not stop `--device auto`."""
        return True

    @classmethod
    def drivers(cls) -> dict[str, str]:
        """The versions of the vendor's installed software, by name. It works without a card."""
        return {}

    @classmethod
    def refusal(cls, role: str, family: str, settings: ComputeSettings) -> str | None:
        """Why this device cannot run that stage, or None."""
        return None

    @property
    def parts(self) -> list[Self]:
        """One back end for each device that a decoder's layers are split over."""
        return [self, *self.further_parts]

    def summary(self) -> str:
        return f"{self.device}, {self.dtype_name}, {self.threads} thread(s)"

    # Precision

    def auto_dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def precision(self) -> str:
        """The lowest precision of its matrix products, which may be lower than the dtype of its tensors."""
        return self.dtype_name

    @property
    def convolution_precision(self) -> str:
        return self.precision

    @property
    def fast_precision(self) -> str:
        """`precision` inside `fast_float32`."""
        return self.precision

    def fast_float32(self) -> contextlib.AbstractContextManager[None]:
        """Inside, matrix products may round float32 factors to TF32, in every thread of the process."""
        return contextlib.nullcontext()

    # Threads

    def auto_threads(self, core_share: float) -> int:
        return max(1, round(_physical_cores() * core_share))

    def enter_thread(self) -> None:
        """Every thread that computes calls this first."""
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(False)
        self.make_current()

    def make_current(self) -> None:
        """Makes this the device that the thread's kernels are launched on."""

    def is_lost(self) -> bool:
        """Called after a failed step: whether the device will fail all further work in this process."""
        return False

    # Memory

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor on this device, in its own dtype unless one is given."""
        return tensor.to(self.device, dtype)

    def place(self, tensor: Tensor) -> Tensor:
        """The tensor on this device, in this dtype if it is floating-point."""
        return self.upload(tensor, self.dtype if tensor.is_floating_point() else None)

    def cast(self, tensor: Tensor) -> Tensor:
        """A host tensor in the dtype that `place` would give it."""
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _place_optional(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.place(tensor)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def as_card(self) -> Card | None:
        """For the memory plan. None for a device that uses the host's memory."""
        return None

    @classmethod
    def imagined_card(cls, total_bytes: int) -> Card | None:
        """The same for a card of this kind that is not in this machine."""
        return None

    def reserve_for(self, work: Callable[[], object], times: int = 1) -> None:
        """Keeps `times` the peak memory of `work` out of the KV cache. A card runs `work` to measure it."""

    def cache_budget(self, weight_bytes: int, one_sequence_bytes: int) -> int:
        """Bytes for the KV cache on this device. It is called after the weights are loaded."""
        # Host memory is shared with everything else, so the cache grows only with the model.
        wanted = max(_HOST_CACHE_BYTES, weight_bytes, one_sequence_bytes)
        free, mapped = host_memory.available()
        # Linux counts mapped weights as free. A cache that took their place would send each step to disk.
        spare = max(free - mapped, min(free, 2 * _HOST_CACHE_BYTES))
        return min(wanted, spare // 2)

    def memory_use(self) -> tuple[int, int]:
        """Bytes of device memory that this process holds, and the device's total. It never blocks."""
        import psutil  # Not at the top: `make check-gpu` runs without it.

        return psutil.Process().memory_info().rss, host_memory.total_bytes()

    def release_spare_memory(self) -> None:
        """Frees memory that the allocator has cached, such as after loading."""

    # Graphs

    @property
    def fixed_shapes(self) -> bool:
        """Whether each new shape costs a compilation or a graph. If so, vocoders pad to a few shapes."""
        return self.device.type != "cpu"

    def expect_repeated_shapes(self) -> None:
        """Allows kernels that are faster, but take long to prepare for each new shape."""

    def bucket(self, size: int) -> int:
        """The batch size that a decode step is padded to, because replay needs few distinct shapes."""
        return size

    def table_width(self, blocks: int) -> int:
        """The width that a block table is padded to, for the same reason."""
        return blocks

    def capture(self, step: Step) -> Step:
        """A function that does what `step` does. It may replay a graph for each shape of its arguments.

        They are device tensors and hashable values, nested in tuples, lists, dicts and dataclasses. `step`
        must not write to them, read a tensor on the host, or upload one. The caller owns the results.
        """
        return step


def _usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().splitlines()[0][:120]
        raise SetupError(
            f"The device {name} cannot be used ({reason}). Install a build of torch and a driver for it, "
            "or choose --device cpu."
        ) from error


def _physical_cores() -> int:
    """Physical cores that this process may run on. A second thread on a core only slows matrix products."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # More threads than a container's quota would use it up early in each period, and then all be stopped.
    quotas = (max(1, round(quota)) for quota in cgroups.cpu_quotas())
    return min(allowed, psutil.cpu_count(logical=False) or allowed, *quotas)
