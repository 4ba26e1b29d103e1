"""Each chip's back end by itself. test_simulated.py runs this file, once for each chip."""

import pytest
import torch
from torch_npu import chip
from transformers.activations import GELUActivation

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends import found_cards, select_backend
from tutti_runtime.backends.base import Layout
from tutti_runtime.doctor.conformance import CHECKS

DEVICE = f"ascend{chip.NAME}"
OTHER = "ascend910" if chip.IS_310P else "ascend310p"
only_910 = pytest.mark.skipif(chip.IS_310P, reason="for the 910")
only_310p = pytest.mark.skipif(not chip.IS_310P, reason="for the 310P")


def select(device=DEVICE, stage=None, **settings):
    return select_backend(ComputeSettings(device=device, threads=1, **settings), stage=stage)


@pytest.fixture(scope="module")
def backend():
    # Not the first device, so that nothing may count on that one.
    return select(f"{DEVICE}:1")


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_conformance(backend, check):
    backend.make_current()
    assert check.run(backend) <= 1


@only_910
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_conformance_in_other_dtypes(dtype):
    backend = select(dtype=dtype)
    for check in CHECKS:
        try:
            assert check.run(backend) <= 1
        except SetupError as error:
            assert "KV cache of an ascend910 cannot be float32" in error.message


def test_the_chip_is_found_and_set_up():
    assert found_cards() == {DEVICE: 2}
    backend = select("auto")
    assert (backend.chip, backend.dtype) == (DEVICE, torch.float16 if chip.IS_310P else torch.bfloat16)
    assert backend.graphs
    assert not chip.compiler.jit_compile and not chip.conv.allow_hf32


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"device": OTHER}, f"chip is {DEVICE}.*Choose --device {DEVICE}"),
        ({}, {"device": f"{DEVICE}:2"}, f"Choose from: {DEVICE}:0, {DEVICE}:1"),
        ({"NAME": "910a"}, {}, r"910A \(SoC version 101\).*--device cpu"),
        ({"COUNT": 0}, {}, "Install the Ascend driver"),
        pytest.param({"HAS_NNAL": False}, {}, "Install NNAL", marks=only_310p),
        pytest.param(
            {}, {"device": f"{DEVICE}:0,{DEVICE}:1"}, ":1 did not read back.*name one", marks=only_310p
        ),
        pytest.param({}, {"quantization": "int4", "stage": ("thinker", "llama")}, "W8A8", marks=only_310p),
        pytest.param(
            {}, {"engine": "vllm", "stage": ("thinker", "qwen2_5_vl")}, "only text", marks=only_310p
        ),
        ({}, {"max_num_seqs": 5000}, "Lower --max-num-seqs"),
        ({}, {"dtype": "float32", "stage": ("thinker", "llama")}, "Leave out --dtype"),
    ],
)
def test_start_up_is_refused_with_the_reason(monkeypatch, change, options, message):
    for name, value in change.items():
        monkeypatch.setattr(chip, name, value)
    with pytest.raises(SetupError, match=message):
        select(**options)


@only_910
def test_the_910_needs_no_nnal(monkeypatch):
    monkeypatch.setattr(chip, "HAS_NNAL", False)
    (check, *_) = (check for check in CHECKS if check.operation == "capture")
    assert check.run(select()) <= 1


@only_310p
def test_the_310p_records_a_few_decode_steps_and_runs_the_rest_eagerly(backend):
    assert [backend.bucket(size) for size in (1, 2, 4, 5, 16, 17)] == [1, 4, 4, 16, 16, 32]
    captured, before = backend.capture(lambda x, plan: x + 1), chip.calls["replay"]
    plan = backend.plan(Layout([1], [1], [[0]], [0]))
    for size in [*range(1, 9)] * 2:
        assert captured(backend.zeros(size), plan).tolist() == [1] * size
    assert chip.calls["replay"] - before == 5


def test_an_encoders_gelu_stays_exact(backend):
    x, module = torch.linspace(-3.5, -2.5, 16), torch.nn.Sequential(torch.nn.GELU(), GELUActivation())
    exact = module(x)
    assert not torch.allclose(module(backend.upload(x)).cpu(), exact, rtol=0.01)
    backend.adapt(module)
    torch.testing.assert_close(module(backend.upload(x)).cpu(), exact, rtol=1e-3, atol=0)


def test_heads_that_are_too_wide_are_refused(backend):
    with pytest.raises(SetupError, match="256 channels"):
        backend.new_kv(1, 1, 256)


@only_310p
def test_the_310p_refuses_what_it_cannot_run_and_auto_skips_it():
    with pytest.raises(SetupError, match="no bfloat16"):
        select(dtype="bfloat16")
    for stage in [
        ("diffusion", "DiffusionPipeline"),
        ("talker", "qwen2_5_omni"),
        ("thinker", "qwen3_omni_moe"),
    ]:
        with pytest.raises(SetupError, match=f"cannot run the {stage[0]}.*--{stage[0]}-device cpu"):
            select(stage=stage)
        assert select("auto", stage).device.type == "cpu"


@only_310p
def test_weights_are_tiled_unless_they_have_a_side_of_one(backend):
    for outputs, casts in ((24, 1), (1, 0)):
        before = chip.calls["npu_format_cast"]
        layer = backend.linear(torch.ones(outputs, 20, dtype=torch.bfloat16))
        assert chip.calls["npu_format_cast"] == before + casts
        assert layer(backend.place(torch.ones(1, 20))).tolist() == [[20] * outputs]


def test_conversion_to_float16_catches_overflow():
    backend = select(dtype="float16")
    edge = torch.tensor([[65280.0, -torch.inf]], dtype=torch.bfloat16)
    assert backend.place(edge).tolist() == edge.tolist()
    for make in (backend.place, backend.linear, backend.embedding):
        with pytest.raises(SetupError, match=r"-6.55e\+04, and float16 ends at 65504"):
            make(torch.tensor([[1.0, -65536.0]] * 2, dtype=torch.bfloat16))


@pytest.mark.parametrize(("rows", "hidden", "ffn"), [(1, 32, 16), (17, 40, 12), (1030, 16, 8)])
def test_experts_take_the_fused_operators(backend, rows, hidden, ffn):
    torch.manual_seed(0)
    gate_up, down = torch.randn(5, 2 * ffn, hidden) / hidden**0.5, torch.randn(5, hidden, ffn) / ffn**0.5
    x, logits = torch.randn(rows, hidden), torch.rand(rows, 5).argsort(1) / 2
    before = chip.calls["npu_moe_token_unpermute"]
    found = backend.experts(gate_up, down, 2, True)(backend.place(x), backend.place(logits)).cpu().float()
    expected = select("torch:cpu").experts(gate_up, down, 2, True)(x, logits)
    assert (found - expected).norm() / expected.norm() < 0.02
    assert chip.calls["npu_moe_token_unpermute"] == before + 1


def test_masks_do_not_grow_with_the_context():
    """At 20,000 rows, a square mask would take 800 MB, and one for this chunk's rows 20 MB."""
    backend, total, new = select(), 20_000, 500
    blocks = list(range(-(-total // backend.block_size)))
    kv, x = backend.new_kv(len(blocks), 1, 64), backend.place(torch.ones(new, 1, 64))
    chip.largest.bytes = 0
    for stop in (new, total):
        plan = backend.plan(Layout([new], [stop], [blocks], list(range(stop - new, stop))))
        backend.write_kv(kv, x, x, plan)
        assert backend.attend(x, kv, plan)[-1].mean().item() > 0.9
    assert chip.largest.bytes <= 8 << 20


def test_sequences_that_share_more_blocks_than_the_cache_has():
    backend = select()
    kv, prefix = backend.new_kv(5, 1, 64), backend.place(torch.ones(128, 1, 64))
    backend.write_kv(kv, prefix * 0, prefix * 0, backend.plan(Layout([128], [128], [[0]], list(range(128)))))

    def step(values, plan):
        backend.write_kv(kv, values * 0, values, plan)
        return backend.attend(values, kv, plan)

    captured, values = (
        backend.capture(step),
        backend.place(129 * torch.arange(4.0)[:, None, None].repeat(1, 1, 64)),
    )
    own = Layout([1] * 4, [1] * 4, [[n] for n in range(1, 5)], [128 * n for n in range(1, 5)])
    shared = Layout(own.new, [129] * 4, [[0, n] for n in range(1, 5)], own.slots)
    for layout, rows in ((own, 1), (shared, 129), (own, 1)):
        found = captured(values, backend.plan(layout))[:, 0].tolist()
        assert found == pytest.approx([129 * n / rows for n in range(4)], rel=0.01)


def test_settings_that_rule_out_graphs_run_eagerly(monkeypatch, caplog):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    assert select().graphs is None
    assert "ASCEND_LAUNCH_BLOCKING=1" in caplog.text
