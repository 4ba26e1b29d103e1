"""`--quantization int4`: rounds a weight as it loads, with no calibration data."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight, Weight, in_nibbles

GROUP = 32
# Heads, embeddings, routers and v_proj lose too much in 4 bits, and are a small part of a model. In
# SmolLM2-135M, v_proj has 3% of the blocks' weights, and would cause a third of the loss.
_ROUNDED_LAYERS = tuple(f".{name}_proj" for name in ("q", "k", "o", "gate", "up", "down"))
# The levels that are tried for a group's largest weight. Those past -8 clip it.
_PEAK_LEVELS = (-7.0, -8.0, -8.7)
# So many weights are rounded at a time, so that the search stays in the processor's cache.
_AT_ONCE = 1 << 17


def as_asked(weight: Weight, layer: str, settings: ComputeSettings) -> Weight:
    """The weight of a layer in a decoder block, rounded if the settings ask for that."""
    if (
        settings.quantization != "int4"
        or not isinstance(weight, Tensor)
        or not layer.endswith(_ROUNDED_LAYERS)
    ):
        return weight
    rounded = in_4_bits(weight)
    if not rounded.scales.abs().max().isfinite():
        raise SetupError(
            f"The weight {layer}.weight holds NaN, or values too large for --quantization int4. "
            "Download the model again, or leave the flag out."
        )
    return rounded


def in_4_bits(weight: Tensor) -> IntegerWeight:
    outputs, inputs = weight.shape
    values = torch.empty(outputs, -(-inputs // 2), dtype=torch.uint8)
    scales = torch.empty(outputs, -(-inputs // GROUP), dtype=torch.float16)
    step = max(1, _AT_ONCE // inputs)
    for rows in (slice(start, start + step) for start in range(0, outputs, step)):
        groups = F.pad(weight[rows].float(), (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
        scales[rows] = _best_scales(groups)
        levels = _levels(groups, scales[rows].float()).add_(8).to(torch.uint8)
        values[rows] = in_nibbles(levels.flatten(1)[:, :inputs])
    return IntegerWeight(values=values, bits=4, inputs=inputs, group=min(GROUP, inputs), scales=scales)


def _best_scales(groups: Tensor) -> Tensor:
    """For each group, the scale with the least squared error among a few.

    The levels run from -8 to 7, so a scale takes the sign that gives the largest weight the longer side.
    """
    low, high = groups.amin(-1), groups.amax(-1)
    peak = torch.where(high > -low, high, low)
    best, best_gain = peak / -8, torch.zeros_like(peak)
    for level in _PEAK_LEVELS:
        levels = _levels(groups, peak / level)
        product = (levels * groups).sum(-1)
        # Least squares gives the best scale for these levels, and how much of the error it removes.
        scale = product / levels.square_().sum(-1).clamp_(min=1)
        gain = scale * product
        best, best_gain = torch.where(gain > best_gain, scale, best), torch.maximum(gain, best_gain)
    return best


def _levels(groups: Tensor, scales: Tensor) -> Tensor:
    inverse = scales.reciprocal().nan_to_num_(0, 0, 0)
    return (groups * inverse[..., None]).round_().clamp_(-8, 7)
