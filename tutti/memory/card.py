"""What the memory plan knows of a GPU or an NPU."""

from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    total_bytes: int
    # The back end's defaults.
    auto_dtype: str = "bfloat16"
    step_tokens: int = 2048
    vocoder_batch: int = 16
    cache_share: float = 0.9
    widens_fp8: bool = False

    @property
    def process_bytes(self) -> int:
        """What the driver holds for each process. It is more on larger cards."""
        return min(GIB // 2, self.total_bytes // 56)

    @property
    def usable_bytes(self) -> int:
        return self.total_bytes - self.total_bytes // 100
