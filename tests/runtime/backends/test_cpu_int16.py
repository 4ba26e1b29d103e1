import pytest
import torch
import torch.nn.functional as F

from tests.support.kernels import BUILDS, native
from tutti_runtime.backends.cpu.matmul import Convolution


def convolution(build, weight, bias=None, dilation=1, padding=0):
    """Not through the back end, which chooses int16 only where it is the fastest."""
    return Convolution(native(build)._kernels, "int16", weight.mT, bias, dilation, padding)


def decibels(found, expected, dim=None):
    return 20 * (expected.norm(dim=dim) / (found - expected).norm(dim=dim)).log10()


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "dilation", "padding", "rows"),
    [
        (5, 19, 1, 1, 0, 1),
        (40, 33, 2, 3, 1, 301),
        (256, 300, 2, 1, 1, 20),
        (32, 32, 3, 1, 1, 500),
        (7, 1, 4, 2, 0, 15),
        (192, 70, 5, 1, 2, 211),
        (24, 48, 7, 12, 36, 301),
        (9, 16, 7, 9, 0, 56),
        (17, 8, 11, 5, 25, 3),
    ],
)
def test_the_error_is_far_below_the_signal(build, inputs, outputs, taps, dilation, padding, rows):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs, taps), torch.randn(outputs), torch.randn(3, inputs, rows)
    plain = F.conv1d(F.leaky_relu(x, 0.1).double(), weight.double(), bias.double(), 1, padding, dilation)
    addends = torch.randn(2, *plain.shape)
    layer = convolution(build, weight, bias, dilation, padding).after_leaky_relu(0.1)
    found = layer(x, *addends)
    assert decibels(found, plain + addends.sum(0)) > 60
    assert torch.equal(layer(x[1:2], *addends[:, 1:2]), found[1:2])


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("taps", [1, 3, 7])
def test_inputs_that_match_the_weights_do_not_overflow(build, taps):
    flat, peak = torch.ones(1, 512, taps), F.pad(torch.ones(1, 1, taps), (0, 0, 0, 511))
    for weight in (flat, peak):
        x = weight[:, :, :1].expand(1, 512, 40)
        assert decibels(convolution(build, weight)(x), F.conv1d(x, weight)) > 50


def test_a_quiet_passage_is_as_exact_as_a_loud_one():
    torch.manual_seed(0)
    weight, x = torch.randn(32, 32, 5), torch.randn(1, 32, 200) * torch.logspace(4, -6, 200)
    assert decibels(convolution("native", weight)(x), F.conv1d(x, weight), dim=1).min() > 55


def test_a_nan_spoils_its_own_item_alone():
    x = torch.ones(2, 8, 20)
    x[0, 3, 19] = torch.nan
    found = convolution("native", torch.ones(4, 8, 3), padding=1)(x)
    assert found[0, :, 19].isnan().all() and found[1].isfinite().all()
