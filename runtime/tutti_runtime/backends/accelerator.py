"""The base class for GPUs and NPUs: device memory, uploads and graphs."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from tutti.errors import SetupError, quoted
from tutti.memory.card import Card
from tutti.settings import DEFAULT_MEMORY_SHARE, ComputeSettings, StageSettings
from tutti_runtime.backends.base import Backend, Step
from tutti_runtime.backends.graphs import Graphs

# Pinned memory is never freed, so it is for a step's inputs and not for weights.
_MAX_PINNED_BYTES = 16 << 20
# The host only launches work and prepares media.
_HOST_THREADS = 4
# The KV cache of a stage that loads at first use, and was given no share of its card.
_BACKGROUND_SEQUENCES = 2


class Accelerator(Backend):
    # torch's name for the device, as in `torch.cuda`.
    device_type: str
    # Completes "Install ...".
    requirements: str
    pins_memory = True
    # The KV cache's share of the memory left after profiling. Graphs and workspaces need the rest.
    cache_share = 0.9
    # Whether FP8 weights are turned into 16 bits as they load.
    widens_fp8 = False

    def __init__(self, device: str, settings: ComputeSettings, core_share: float = 1.0) -> None:
        index = self.card_index(device)
        self.module: Any = torch.get_device_module(self.device_type)
        self.module.set_device(index)
        super().__init__(f"{self.device_type}:{index}", settings, core_share)
        self._working_bytes = 0
        self._total_bytes: int = self.module.mem_get_info(self.device)[1]
        self.graphs = None if settings.enforce_eager else self.new_graphs()

    @classmethod
    def card_index(cls, device: str) -> int:
        name, _, index = device.partition(":")
        count = cls.device_count()
        if not count:
            cls._refuse_faulty(0)
            raise SetupError(
                f"The device {device} cannot be used: none was found. Install {cls.requirements}, "
                "or choose --device cpu."
            )
        if not (index or "0").isdecimal() or int(index or 0) >= count:
            choices = ", ".join(f"{name}:{number}" for number in range(count))
            raise SetupError(f"There is no device {quoted(device)}. Choose from: {choices}.")
        cls._refuse_faulty(int(index or 0))
        return int(index or 0)

    @classmethod
    def _refuse_faulty(cls, index: int) -> None:
        if fault := cls.fault(index):
            raise SetupError(f"{fault} To run without the card, choose --device cpu.")

    def new_graphs(self) -> Graphs | None:
        """None for a device that runs eagerly."""
        return None

    def auto_threads(self, core_share: float) -> int:
        return min(_HOST_THREADS, torch.get_num_threads())

    def make_current(self) -> None:
        self.module.set_device(self.device)

    def is_lost(self) -> bool:
        try:
            for card in self._cards():
                card.zeros(1).cpu()
        except RuntimeError as error:
            return not isinstance(error, torch.OutOfMemoryError)
        return False

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if self.pins_memory and tensor.is_cpu and 0 < tensor.nbytes <= _MAX_PINNED_BYTES:
            # From pageable memory, a copy would wait for all the work that is queued on the card.
            pinned = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, pin_memory=True)
            return pinned.copy_(tensor).to(self.device, non_blocking=True)
        return super().upload(tensor, dtype)

    # Memory

    def as_card(self) -> Card:
        auto_dtype = str(self.auto_dtype()).removeprefix("torch.")
        return replace(
            self.imagined_card(self._total_bytes), auto_dtype=auto_dtype, step_tokens=self.step_tokens
        )

    @classmethod
    def imagined_card(cls, total_bytes: int) -> Card:
        return Card(
            total_bytes,
            vocoder_batch=cls.vocoder_batch,
            cache_share=cls.cache_share,
            widens_fp8=cls.widens_fp8,
        )

    def reserve_for(self, work: Callable[[], object], times: int = 1) -> None:
        self.release_spare_memory()
        cards = self._cards()
        for card in cards:
            card.module.reset_peak_memory_stats(card.device)
        before = [card.module.memory_allocated(card.device) for card in cards]
        try:
            with torch.inference_mode():
                work()
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"The largest input does not fit on {self.device} beside the weights. Lower "
                "--max-num-batched-tokens or --max-model-len, or use a card with more free memory."
            ) from error
        for card, held in zip(cards, before, strict=True):
            card._working_bytes += times * (card.module.max_memory_allocated(card.device) - held)

    def cache_budget(self, weight_bytes: int, one_sequence_bytes: int) -> int:
        self.release_spare_memory()
        free, total = self.module.mem_get_info(self.device)
        share = self.settings.gpu_memory_utilization or DEFAULT_MEMORY_SHARE
        room = min(free, int(total * share) - self.module.memory_reserved(self.device))
        budget = max(0, int((room - self._working_bytes) * self.cache_share))
        is_background = isinstance(self.settings, StageSettings) and self.settings.background
        if is_background and not self.settings.gpu_memory_utilization:
            return min(budget, _BACKGROUND_SEQUENCES * one_sequence_bytes)
        return budget

    def memory_use(self) -> tuple[int, int]:
        cards = self._cards()
        held = sum(card.module.memory_reserved(card.device) for card in cards)
        return held, sum(card._total_bytes for card in cards)

    def _cards(self) -> list["Accelerator"]:
        return [part for part in self.parts if isinstance(part, Accelerator)]

    def release_spare_memory(self) -> None:
        # The allocator must not free anything while another thread records.
        with self.graphs.lock if self.graphs else contextlib.nullcontext():
            self.module.empty_cache()

    # Graphs

    def bucket(self, size: int) -> int:
        if not self.graphs:
            return size
        return 1 << (size - 1).bit_length() if size <= 16 else size + -size % 16

    def table_width(self, blocks: int) -> int:
        if not self.graphs:
            return blocks
        width = -(-2048 // self.block_size)
        while width < blocks:
            width *= 4
        return width

    def capture(self, step: Step) -> Step:
        return cast(Step, functools.partial(self.graphs.call, step)) if self.graphs else step
