"""Rotary position embeddings (RoPE): the angles of a step's rows, computed once for all layers."""

import math
from typing import Any

import torch
from torch import Tensor

from tutti.errors import SetupError
from tutti_runtime.backends.base import Angles, Backend


class Rotary:
    def __init__(self, head_dim: int, rope: dict[str, Any], backend: Backend) -> None:
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
        frequencies /= torch.tensor(rope.get("frequency_divisors", 1.0))  # GGUF's form of Llama 3's scaling.
        interpolation = _interpolation_weights(frequencies, rope)
        frequencies = frequencies / rope.get("factor", 1) * interpolation + frequencies * (1 - interpolation)
        # Kept in float32: 16 bits cannot tell neighbouring positions apart.
        self._frequencies = frequencies.repeat(2).to(backend.device)
        self._attention_factor = 1.0
        if rope["rope_type"] == "yarn":
            self._attention_factor = rope.get("attention_factor") or 0.1 * math.log(rope["factor"]) + 1
        self._dtype = backend.dtype
        self._axes = _axes(head_dim // 2, rope).repeat(2).to(backend.device)

    def __call__(self, positions: Tensor) -> Angles:
        """`positions` is [rows], or [rows, 3] for time, height and width."""
        each = positions[:, None] if positions.ndim == 1 else positions.index_select(1, self._axes)
        angles = each[:, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._attention_factor != 1:
            cos, sin = cos * self._attention_factor, sin * self._attention_factor
        return cos.to(self._dtype), sin.to(self._dtype)


def _axes(count: int, rope: dict[str, Any]) -> Tensor:
    """For M-RoPE: the position axis (time, height or width) that each frequency uses."""
    sections = rope.get("mrope_section") or [count, 0, 0]
    if sum(sections) != count:
        raise SetupError(f"The model's mrope_section is {sections}, which must sum to {count}.")
    if not rope.get("mrope_interleaved"):
        return torch.arange(3).repeat_interleave(torch.tensor(sections))
    return torch.tensor([i % 3 if i < 3 * sections[i % 3] else 0 for i in range(count)])


def _interpolation_weights(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    """How much each frequency is scaled for a longer context: 0 is not at all, 1 is divided by `factor`."""
    kind, trained = rope["rope_type"], rope["original_max_position_embeddings"]
    if kind in ("default", "linear"):
        return torch.full_like(frequencies, kind == "linear")
    if kind == "llama3":
        rotations = frequencies * trained / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        share: Tensor = (high - rotations) / (high - low)
        return share.clamp(0, 1)
    if kind == "yarn":

        def index_with_rotations(times: float) -> float:
            return len(frequencies) * math.log(trained / (2 * math.pi * times), rope["rope_theta"])

        first = max(math.floor(index_with_rotations(rope.get("beta_fast") or 32)), 0)
        last = min(math.ceil(index_with_rotations(rope.get("beta_slow") or 1)), 2 * len(frequencies) - 1)
        return ((torch.arange(len(frequencies)) - first) / max(last - first, 1e-3)).clamp(0, 1)
    raise SetupError(f"The model's rope_type is {kind!r}. Tutti has default, linear, llama3 and yarn.")
