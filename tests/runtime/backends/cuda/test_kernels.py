"""Our Triton kernels without a card: interpreted, and compiled to machine code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import clean_environment

pytest.importorskip("triton")

DECODER_KERNELS = {"rms_norm", "swiglu", "rotate", "write_kv", "attend", "merge"}
# What one program may use on the cards that have least, by compute capability.
SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 90: 227 << 10}
# The largest error, as a share of a typical result.
TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 0.04}


def run(*jobs, **variables):
    """Each job is the name of a function in jobs.py, and its arguments."""
    command = [sys.executable, "-m", "tests.support.cuda.jobs", json.dumps(jobs)]
    options = {"env": clean_environment(**variables), "cwd": Path(__file__).parents[4]}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def interpret(*jobs):
    return run(*jobs, TRITON_INTERPRET="1")


def assert_conforms(outcomes):
    assert [outcome for outcome in outcomes if outcome["status"] != "ok"] == []
    operations = {outcome["name"].partition(":")[0] for outcome in outcomes}
    assert {"attend", "rotate", "grouped_linear", "quantized_linear", "swiglu"} <= operations


def kernels_used(results, dtype):
    """For each kind of weight, what ran for 3, 70 and 129 rows."""
    used = {}
    for case, (error, kernels) in results.items():
        assert error < (0.2 if kernels == ["round_to_fp8"] else TOLERANCES[dtype]), case
        used.setdefault(case.rpartition(",")[0], []).extend(kernels)
    return used


def test_the_interpreted_kernels_conform():
    rows = [f"{name}: width 101" for name in ("rms_norm", "add_rms_norm", "swiglu")]
    others = ["grouped_linear: 5 ", "rotate: 5/1x10", "attend: 7/1x24", "capture: decode step, 4/2"]
    quantized = [f"quantized_linear: {x}" for x in ("AWQ, 320", "FP8 weights")]
    quantized.append("quantized_grouped_linear: GPTQ")
    assert_conforms(*interpret(["conform", "float32", 80, *rows, *others, *quantized]))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("dtype", "capability"), [("float32", 80), ("bfloat16", 80)])
def test_the_interpreted_kernels_pass_every_check(dtype, capability):
    assert_conforms(*interpret(["conform", dtype, capability]))


@pytest.mark.slow
def test_each_card_multiplies_with_the_kernels_that_it_has_and_reads_nothing_on_the_host():
    gptq, fp8 = "GPTQ in activation order", "FP8 by channel"
    hopper, ampere, turing, unknown = interpret(
        ["linear", "bfloat16", 90, 272, 256, "AWQ", gptq, fp8, "FP8 weights"],
        ["linear", "bfloat16", 80, 16, 256, "int4", "Q5_K", fp8, "block FP8"],
        ["linear", "float16", 75, 9, 1101, "AWQ", "odd"],  # Enough inputs to be split.
        ["unknown_layout"],
    )
    torchs, ours = ["int4", "product", "dequantize"], ["product", "product", "dequantize"]
    units = ["product", "product", "round_to_fp8"]
    assert kernels_used(hopper, "bfloat16") == {"AWQ": torchs, gptq: torchs, fp8: units, "FP8 weights": ours}
    assert kernels_used(ampere, "bfloat16") == {"int4": torchs, "Q5_K": ours, fp8: ours, "block FP8": ours}
    assert list(kernels_used(turing, "float16").values()) == [["product", "dequantize", "dequantize"]] * 2
    assert kernels_used(unknown, "bfloat16") == {"AWQ": ours}


@pytest.mark.slow
def test_a_short_last_split_reads_nothing_past_the_weight():
    # Nine tiles of inputs in two splits of five, as Qwen2.5-Omni-7B's QKV has 28 in three of ten.
    (results,) = interpret(["linear", "bfloat16", 80, 8, 9 * 128, "AWQ"])
    assert kernels_used(results, "bfloat16") == {"AWQ": ["int4", "product", "dequantize"]}


@pytest.mark.slow
def test_experts_may_differ_in_layout_and_order():
    (errors,) = interpret(["mixed_experts", "float16", 2, 20, 90])
    assert max(errors) < TOLERANCES["float16"]


@pytest.mark.slow
def test_whole_thinkers_on_the_interpreted_kernels_give_plain_pytorchs_logits():
    (errors,) = interpret(["think", "qwen2_5_omni", "qwen3_omni_moe"])
    assert max(errors.values()) < 2e-4


def assert_fit(compiled, capability):
    assert all(shared <= SHARED_BYTES[capability] and code for _, shared, code in compiled), compiled


@pytest.mark.parametrize(
    ("capability", "dtype", "shapes"),
    [
        (90, "bfloat16", ["28x4x128"]),
        *(
            pytest.param(*target, ["32x4x128", "8x4x96", "9x3x64", "8x1x256"], marks=pytest.mark.slow)
            for target in [(75, "float16"), (80, "bfloat16"), (80, "float32"), (90, "float16")]
        ),
    ],
)
def test_the_kernels_compile_and_no_later_step_compiles_again(tmp_path, capability, dtype, shapes):
    (compiled,) = run(["compile_decoder", capability, dtype, *shapes], TRITON_CACHE_DIR=str(tmp_path))
    names = [name for name, _, _ in compiled]
    assert set(names) == DECODER_KERNELS
    assert_fit(compiled, capability)
    assert max(map(names.count, DECODER_KERNELS)) <= 2 * len(shapes) and names.count("attend") == len(shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "kinds"),
    [
        (75, "float16", ["AWQ", "block FP8 experts"]),
        (80, "bfloat16", ["AWQ", "Q6_K", "block FP8", "plain experts"]),
        (80, "float32", ["Q5_K", "plain experts"]),
        (90, "bfloat16", ["FP8 by channel", "GPTQ in activation order experts"]),
    ],
)
def test_loading_compiles_every_product_that_a_step_needs(tmp_path, capability, dtype, kinds):
    ((compiled, later),) = run(
        ["compile_products", capability, dtype, *kinds], TRITON_CACHE_DIR=str(tmp_path)
    )
    assert len(compiled) > len(kinds) and later == 0
    assert_fit(compiled, capability)
