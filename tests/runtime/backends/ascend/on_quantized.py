"""Which operator each quantized weight gets, beyond conformance. test_simulated.py runs this on each chip."""

import pytest
import torch
from torch_npu import chip

from tutti.quantization import Quantization, Scheme
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.backends.graphs import Graphs
from tutti_runtime.checkpoints.quantized.weights import InputRounding, IntegerWeight, in_nibbles

WEIGHT_ONLY, GROUPED = "npu_weight_quant_batchmatmul", "npu_grouped_matmul"
DEQUANT = "npu_quant_grouped_matmul_dequant"
DYNAMIC, STATIC = {"input_rounding": InputRounding()}, {"input_rounding": InputRounding(0.037, -9.0)}
# Each kind, and its operators for a dense layer and for experts, on the 910 and on the 310P. None is widened.
KINDS = {
    "static W8A8": (STATIC, ("npu_quant_matmul", GROUPED), ("npu_quant_matmul", DEQUANT)),
    "dynamic W8A8": (DYNAMIC, ("npu_quant_matmul", GROUPED), (WEIGHT_ONLY, DEQUANT)),
    "W8A16": ({"offsets": True}, (WEIGHT_ONLY, GROUPED), (WEIGHT_ONLY, None)),
    "W8A16 in groups": ({"group": 32}, (WEIGHT_ONLY, None), (None, None)),
    "AWQ": ({"bits": 4, "group": 32, "offsets": True}, (WEIGHT_ONLY, GROUPED), (None, None)),
    "GPTQ": ({"bits": 4, "group": 32, "order": True}, (WEIGHT_ONLY, GROUPED), (None, None)),
}


@pytest.fixture(params=["float16"] + ["bfloat16"] * (not chip.IS_310P))
def backend(request):
    torch.manual_seed(0)
    return select_backend(ComputeSettings(device=f"ascend{chip.NAME}:1", threads=1, dtype=request.param))


def random_weight(outputs, inputs, bits=8, group=None, offsets=False, order=False, **rest):
    values, group = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8), group or inputs
    scales = (0.5 + torch.rand(outputs, inputs // group)) * 3.5 / (inputs**0.5 * 2**bits)
    return IntegerWeight(
        values=in_nibbles(values) if bits == 4 else values,
        scales=scales,
        offsets=torch.randint(-3, 4, scales.shape) * scales if offsets else None,
        order=torch.randperm(inputs) if order else None,
        **{"bits": bits, "inputs": inputs, "group": group} | rest,
    )


def error(found, expected):
    return (found.cpu().float() - expected).norm() / expected.norm()


@pytest.fixture
def uploaded(backend, monkeypatch):
    """The bytes of each tensor that goes to the device."""
    sizes, upload = [], backend.upload

    def counted(*arguments):
        sizes.append((placed := upload(*arguments)).nbytes)
        return placed

    monkeypatch.setattr(backend, "upload", counted)
    return sizes


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_stays_small_if_the_chip_has_its_operator(backend, uploaded, kind):
    options, (operator, _) = KINDS[kind][0], KINDS[kind][1 + chip.IS_310P]
    weight, bias, x = random_weight(96, 256, **options), torch.randn(96), torch.randn(7, 256)
    layer, before = backend.quantized_linear(weight, bias), chip.calls[operator]
    assert (sum(uploaded) < 1.2 * weight.nbytes) == bool(operator)
    assert error(layer(backend.place(x)), x @ weight.dequantized().T + bias) < 0.015
    assert chip.calls[operator] - before == bool(operator)


@pytest.mark.parametrize("kind", KINDS)
def test_experts_stay_small_if_the_chip_has_their_operator(backend, uploaded, kind):
    options, (_, operator) = KINDS[kind][0], KINDS[kind][1 + chip.IS_310P]
    gate_up, down = ([random_weight(*shape, **options) for _ in range(4)] for shape in ((128, 96), (96, 64)))
    mix, before = backend.quantized_experts(gate_up, down, 2, True), chip.calls[operator]
    assert (sum(uploaded) < 1.2 * sum(weight.nbytes for weight in gate_up + down)) == bool(operator)
    x, logits = torch.randn(9, 96), torch.rand(9, 4).argsort(1) / 2
    plain = (torch.stack([weight.dequantized() for weight in weights]) for weights in (gate_up, down))
    expected = select_backend(ComputeSettings(device="torch:cpu", threads=1)).experts(*plain, 2, True)
    assert error(mix(backend.place(x), backend.place(logits)), expected(x, logits)) < 0.03
    assert chip.calls[operator] - before == 2 * bool(operator)


def test_experts_that_are_quantized_in_part_stay_small_and_have_a_graph(backend, uploaded):
    options = DYNAMIC if chip.IS_310P else KINDS["GPTQ"][0]
    # Expert 2 is in 16 bits, and so is the second half of expert 4. Expert 1 gets no row.
    experts = [[random_weight(64, 256, **options) for _ in range(2)] for _ in range(8)]
    plain = [torch.cat([half.dequantized() for half in halves]) for halves in experts]
    experts[2], experts[4][1] = [plain[2]], plain[4][64:]
    multiply = backend.mixed_grouped_linear(experts)
    assert sum(uploaded) < 0.7 * 2 * sum(weight.numel() for weight in plain)
    for counts in ([2, 0, 3, 1, 2, 1, 1, 2], [0, 0, 1, 4, 5, 2, 0, 0]):
        x, counts = torch.randn(12, 256), torch.tensor(counts)
        expected = torch.cat(
            [rows @ weight.T for rows, weight in zip(x.split(list(counts)), plain, strict=True)]
        )
        # The 310P records only decode steps, so ask the base class.
        found = Graphs.call(
            backend.graphs, multiply, backend.place(x), backend.upload(counts.cumsum(0).int())
        )
        assert error(found, expected) < 0.02
    assert len(backend.graphs.recordings[multiply]) == 1
    mix = backend.mixture(multiply, backend.grouped_linear(torch.randn(8, 256, 64) / 8), 8, 2, True)
    for _ in range(2):
        inputs = backend.place(torch.randn(3, 256)), backend.place(torch.randn(3, 8))
        assert torch.equal(Graphs.call(backend.graphs, mix, *inputs).cpu(), mix(*inputs).cpu())


def test_a_vocabulary_takes_several_products(backend):
    weight, bias, x = random_weight(65_600, 8), torch.randn(65_600), torch.randn(1, 8)
    found = backend.quantized_linear(weight, bias)(backend.place(x))
    assert error(found, x @ weight.dequantized().T + bias) < 0.015


def test_a_group_of_equal_weights_needs_no_scale(backend):
    weight, x = random_weight(8, 64, offsets=True), torch.randn(3, 64)
    weight.scales[:4], weight.offsets[:2], weight.offsets[2:4] = 0, 0, 0.25
    assert error(backend.quantized_linear(weight)(backend.place(x)), x @ weight.dequantized().T) < 0.015


@pytest.mark.parametrize(
    ("layout", "schemes", "chips"),
    [
        ("modelslim", [Scheme("int", 8, int8_inputs=True)], "910 310p"),
        ("awq", [Scheme("int", 4, 128, symmetric=False)], "910"),
        ("gptq", [Scheme("int", 8, 128)], "910"),
        ("gguf", [], "910"),
        ("gptq", [Scheme("int", 4, 16)], ""),
        ("compressed-tensors", [Scheme("int", 8), Scheme("fp8", 8)], ""),
    ],
)
def test_what_a_chip_cannot_run_is_refused_with_what_it_can(backend, layout, schemes, chips):
    reason = backend.quantization_refusal(Quantization(layout, tuple(schemes)), backend.settings)
    assert (reason is None) == (chip.NAME in chips)
    assert reason is None or (layout in reason and "Choose the 16-bit original" in reason)
