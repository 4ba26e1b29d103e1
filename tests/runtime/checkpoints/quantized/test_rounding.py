import pytest
import torch

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.checkpoints.quantized.rounding import as_asked, in_4_bits

INT4 = ComputeSettings(quantization="int4")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_the_search_beats_a_scale_from_the_largest_weight():
    weight = noise(300, 960)
    groups = weight.view(300, -1, 32)
    scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    simple = ((groups / scales).round().clamp(-8, 7) * scales).flatten(1)
    assert (in_4_bits(weight).dequantized() - weight).square().sum() < 0.92 * (simple - weight).square().sum()


@pytest.mark.parametrize("inputs", [1, 7, 32, 45])
@pytest.mark.parametrize("size", [0, 1e-3, 1e4])
def test_any_width_and_size(inputs, size):
    weight = (noise(5, inputs) * size).bfloat16()
    assert ((in_4_bits(weight).dequantized() - weight).abs() <= 0.2 * weight.abs().max()).all()


def test_only_a_blocks_16_bit_projections_are_rounded():
    weight = noise(8, 64)
    rounded = as_asked(weight, "talker.model.layers.0.mlp.experts.3.down_proj", INT4)
    assert rounded.nbytes * 8 == 4.5 * weight.numel()
    assert as_asked(rounded, "model.layers.0.mlp.up_proj", INT4) is rounded
    assert as_asked(weight, "model.layers.0.mlp.up_proj", ComputeSettings()) is weight
    for layer in (
        "lm_head",
        "model.embed_tokens",
        "model.layers.0.mlp.gate",
        "talker.thinker_to_talker_proj",
    ):
        assert as_asked(weight, layer, INT4) is weight


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e7])
def test_a_weight_that_cannot_be_rounded_is_named(value):
    weight = noise(8, 64)
    weight[3, 40] = value
    with pytest.raises(SetupError, match=r"0\.mlp\.up_proj\.weight holds NaN, or values too large"):
        as_asked(weight, "model.layers.0.mlp.up_proj", INT4)
