"""The CPU's kernels for quantized weights, on each build, against the dequantized weight in float64."""

import dataclasses

import pytest
import torch

from tests.support.kernels import BUILDS, limits_pairs, native
from tutti_runtime.checkpoints.quantized.weights import Fp8Weight, IntegerWeight, in_nibbles

# Bits, group (0 is a whole row), whether it has offsets, and whether it has an order.
KINDS = [
    (4, 32, False, False),
    (4, 16, True, False),
    (4, 128, True, True),
    (4, 0, False, False),
    (4, 48, False, True),
    (5, 32, True, False),
    (5, 16, False, False),
    (6, 16, False, False),
    (6, 64, True, False),
    (7, 32, False, False),
    (8, 16, False, False),
    (8, 32, False, True),
    (8, 0, False, False),
    (8, 0, True, False),
]
# Rows, inputs and outputs.
SIZES = [(1, 7, 1), (3, 64, 33), (8, 101, 70), (27, 1100, 40), (301, 160, 9)]


def integers(outputs, inputs, bits, group, has_offsets=False, has_order=False):
    group = group or inputs
    values = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    values[0], values[-1, ::2] = 0, (1 << bits) - 1
    scales, offsets = (torch.randn(2, outputs, -(-inputs // group)) / 50).half()
    return IntegerWeight(
        values=in_nibbles(values) if bits == 4 else values,
        inputs=inputs,
        group=group,
        scales=scales,
        offsets=offsets * 16 if has_offsets else None,
        order=torch.randperm(inputs) if has_order else None,
        bits=bits,
    )


def fp8(outputs, inputs, group):
    values = torch.randint(256, (outputs, inputs), dtype=torch.uint8)
    values[values & 127 == 127] = 0  # Those are NaN.
    scales = torch.rand(outputs, -(-inputs // group)) / 400
    return Fp8Weight(values=values, inputs=inputs, group=group, scales=scales)


def inputs_for(weight, rows, build):
    """Inputs with no tie in their rounding, and what they round to."""
    is_short = weight.bits == 6 or (weight.group % 32 and weight.group < weight.inputs)
    shape = rows, weight.inputs // 16 + 1, 16 if is_short else 32
    levels, noise = torch.randint(-126, 127, shape), 0.8 * torch.rand(shape) - 0.4
    levels[..., 0], noise[..., 0] = 127, 0
    # With the weight's first output, this row has the largest products that there are, all of one sign.
    levels[0], noise[0] = 127, 0
    if weight.bits > 6 and limits_pairs(build):  # The sum of two neighbours must not set the scale either.
        is_large = (levels[..., ::2] + levels[..., 1::2]).abs() > 125
        levels[..., 1::2][is_large] = noise[..., 1::2][is_large] = 0
    scales = torch.rand(*shape[:2], 1) / 50 + 0.001
    places = torch.arange(weight.inputs) if weight.order is None else weight.order.argsort()
    return ((x * scales).flatten(1)[:, places] for x in (levels + noise, levels))


def assert_product(found, x, weight, bias=0, note=None):
    x, weight = x.double(), weight.double()
    error = (found - (x @ weight.T + bias)).abs()
    assert (error <= 1e-5 * (x.abs() @ weight.abs().T + 1)).all(), note


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("build", BUILDS)
def test_integer_weights_lose_nothing_but_the_rounding_of_their_inputs(build):
    fast, exact = native(build, quantization="int8"), native(build, dtype="float32")
    for kind in KINDS:
        for rows, inputs, outputs in SIZES:
            weight, bias = integers(outputs, inputs, *kind), torch.randn(outputs)
            (x, rounded), plain, note = inputs_for(weight, rows, build), weight.dequantized(), (kind, rows)
            assert_product(exact.quantized_linear(weight, bias)(x), x, plain, bias, note)
            assert_product(fast.quantized_linear(weight, bias)(x), rounded, plain, bias, note)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"quantization": "none"}], ids=str)
def test_a_row_has_the_same_bits_in_any_batch(build, settings):
    backend, x = native(build, **settings), torch.randn(40, 600)
    for kind in KINDS:
        layer = backend.quantized_linear(integers(125, 600, *kind))  # Enough for four streams on AVX2.
        whole = layer(x)
        assert all(torch.equal(layer(x[:rows]), whole[:rows]) for rows in (*range(14), 24, 25)), kind


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("inputs", "group"), [(300, 128), (45, 45)])
def test_fp8_is_exact_in_float32_and_else_as_close_as_int8(build, inputs, group):
    weight, x = fp8(37, inputs, group), torch.randn(9, inputs)
    plain = weight.dequantized()
    assert_product(native(build, dtype="float32").quantized_linear(weight)(x), x, plain)
    found = native(build, quantization="int8").quantized_linear(weight)(x)
    assert (found - x @ plain.T).norm() < 0.015 * found.norm()


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_float32_scales_of_any_size_keep_eleven_bits(build, size):
    weight = integers(20, 256, 6, 16)
    weight = dataclasses.replace(weight, scales=size * 10 ** (-5 * torch.rand(20, 16)))
    found = native(build, quantization="int8").quantized_linear(weight)(torch.eye(256))
    torch.testing.assert_close(found.T, weight.dequantized(), rtol=1.01 * 2**-11, atol=0)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("rows", [3, 30])
def test_an_overflow_spoils_its_own_row_alone(build, rows):
    backend, x = native(build, quantization="int8"), torch.randn(rows, 200)
    spoiled = x.clone()
    spoiled[0, 199], spoiled[1, 0] = torch.nan, -torch.inf
    for kind in KINDS:
        layer = backend.quantized_linear(integers(35, 200, *kind))
        found = layer(spoiled)
        assert not found[:2].isfinite().any() and torch.equal(found[2:], layer(x)[2:]), kind


def test_an_output_whose_scales_are_zero_gives_zero():
    weight = integers(3, 64, 4, 32, True)
    weight.scales[1] = weight.offsets[1] = 0
    found = native(quantization="int8").quantized_linear(weight)(torch.randn(2, 64))
    assert not found[:, 1].any() and found[:, ::2].all()


@pytest.mark.parametrize("kind", [(4, 96, True, True), (8, 0, True)])
def test_a_row_that_several_tasks_round(kind):
    weight = integers(3, 18944, *kind)
    x, rounded = inputs_for(weight, 2, "native")
    found = native(quantization="int8").quantized_linear(weight)(x)
    assert_product(found, rounded, weight.dequantized())


def test_a_weight_larger_than_one_block_of_packing():
    weight = integers(2100, 2048, 4, 128, True)
    x, rounded = inputs_for(weight, 2, "native")
    found = native(quantization="int8").quantized_linear(weight)(x)
    assert_product(found, rounded, weight.dequantized())


def test_a_group_that_the_kernels_cannot_take_is_still_right():
    weight, x = integers(10, 40, 4, 8, True, True), torch.randn(3, 40)
    assert_product(native().quantized_linear(weight)(x), x, weight.dequantized())


@pytest.mark.parametrize(("kind", "bits"), [((4, 32), 4.5), ((5, 32, True), 6), ((6, 16), 7), (None, 8.5)])
def test_packed_weights_stay_small(kind, bits):
    weight = integers(64, 2048, *kind) if kind else fp8(64, 2048, 128)
    packed = native(quantization="int8").pack(weight)
    assert sum(x.nbytes for x in packed.tensors.values()) <= 64 * (2048 * bits / 8 + 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"scales": torch.ones(4, 1)}, "groups of 32"), ({"order": torch.arange(1, 65)}, "order")],
)
def test_a_malformed_weight_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        native().quantized_linear(dataclasses.replace(integers(4, 64, 4, 32), **change))


@pytest.mark.parametrize("rows", [1, 30])
def test_joined_layers_equal_their_parts(rows):
    backend, x = native(), torch.randn(rows, 96)
    parts = [
        backend.quantized_linear(integers(37, 96, 4, 32, True, True), torch.randn(37)),
        backend.linear(torch.randn(5, 96)),
        backend.quantized_linear(integers(40, 96, 6, 16)),
    ]
    assert torch.equal(backend.joined_linear(parts)(x), torch.cat([part(x) for part in parts], dim=1))


def test_each_expert_may_have_its_own_layout():
    backend, x, counts = native(), torch.randn(41, 96), [1, 0, 30, 7, 3, 0]
    weights = [integers(50, 96, *kind) for kind in KINDS[:5]] + [fp8(50, 96, 32)]
    found = backend.quantized_grouped_linear(weights)(x, torch.tensor(counts).cumsum(0).int())
    alone = [backend.quantized_linear(w)(rows) for w, rows in zip(weights, x.split(counts), strict=True)]
    assert torch.equal(found, torch.cat(alone))


def test_more_rows_than_experts_take_at_once():
    gate_up, down = ([integers(*shape, 4, 32) for _ in range(128)] for shape in ((32, 40), (40, 16)))
    mix = native().quantized_experts(gate_up, down, 8, True)
    x, logits = torch.randn(1030, 40), torch.randn(1030, 128)
    in_parts = torch.cat([mix(*part) for part in zip(x.split(515), logits.split(515), strict=True)])
    assert torch.equal(mix(x, logits), in_parts)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_an_embedding_gives_the_dequantized_rows(build, dtype):
    backend, ids = native(build), torch.tensor([[6, 0], [3, 3]])
    for weight in (fp8(7, 101, 32), integers(7, 101, 4, 5), *(integers(7, 101, *kind) for kind in KINDS)):
        offsets = None if weight.offsets is None else weight.offsets.to(dtype)
        table = dataclasses.replace(weight, scales=weight.scales.to(dtype), offsets=offsets)
        torch.testing.assert_close(backend.quantized_embedding(table)(ids), table.dequantized()[ids])


@pytest.mark.parametrize("outside", [-1, 7])
def test_an_id_outside_the_embedding_is_refused(outside):
    with pytest.raises(IndexError, match="7 rows"):
        native().quantized_embedding(integers(7, 64, 4, 32))(torch.tensor([0, outside]))
