import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.support.engines import LocalThinker
from tests.support.kernels import BUILDS, limits_pairs, native
from tests.support.processes import clean_environment
from tests.support.tiny import random_prompt, save_tiny
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.backends.base import Layout
from tutti_runtime.backends.cpu.native_backend import NativeCpuBackend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.config import DecoderConfig
from tutti_runtime.layers.decoder import CachedDecoder, Decoder

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def route(**variables):
    code = (
        "from tutti.settings import ComputeSettings; from tutti_runtime.backends import select_backend;"
        "print(type(select_backend(ComputeSettings(device='cpu'))).__name__)"
    )
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=clean_environment(**variables), capture_output=True, text=True, check=True
    )


def test_without_a_compiler_the_torch_fallback_runs_and_says_why():
    result = route(CC="no-such-compiler")
    assert result.stdout.strip() == "TorchCpuBackend"
    assert "A C compiler makes Tutti much faster" in result.stderr


@needs_compiler
@pytest.mark.slow
def test_the_kernels_are_built_even_with_nowhere_to_keep_them(tmp_path):
    (tmp_path / "file").touch()
    assert route(XDG_CACHE_HOME=str(tmp_path / "file")).stdout.strip() == "NativeCpuBackend"


@needs_compiler
@pytest.mark.parametrize("precision", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_logits_are_bit_identical_alone_batched_chunked_and_cached(tmp_path, precision):
    save_tiny(tmp_path, "qwen3", num_attention_heads=6, head_dim=24)
    thinker, prompt = LocalThinker(tmp_path, **precision), random_prompt(70)
    alone = thinker.answer(prompt, max_tokens=20)
    cached = thinker.answer(prompt, max_tokens=20)
    thinker.new_engine(max_num_batched_tokens=13)
    others = [thinker.reply(random_prompt(n, n), max_tokens=30) for n in (5, 33)]
    *_, batched = thinker.run(*others, thinker.reply(prompt, max_tokens=20))
    assert cached.done.cached_tokens == 64
    assert torch.equal(torch.stack(alone.logits), torch.stack(cached.logits))
    assert torch.equal(torch.stack(alone.logits), torch.stack(batched.logits))


@needs_compiler
def test_the_last_block_skips_the_rows_that_are_not_read(tmp_path):
    save_tiny(tmp_path, "qwen3")
    family = LocalThinker(tmp_path).family
    x, slots = torch.randn(41, family.sizes.hidden), [0, *range(16, 56)]

    def step(**options):
        decoder = CachedDecoder(family.decoder, 4)
        plans = decoder.plans(Layout([1, 40], [1, 40], [[0], [1, 2, 3]], slots, **options))
        hidden = decoder(x, torch.tensor([0, *range(40)]), plans)[0]
        following = decoder.plans(Layout([1], [41], [[1, 2, 3]], [56]))
        return hidden, decoder(x[:1], torch.tensor([40]), following)[0]

    (whole, expected), (short, found) = step(), step(reads_last_rows=True)
    assert (whole == short).all(1).nonzero().flatten().tolist() == [0, 40]
    assert torch.equal(found, expected)


_ON_MORE_THREADS = """
import sys, torch
from tests.support.engines import LocalThinker
from tests.support.tiny import random_prompt

for quantization in ("int8", "none"):
    thinker = LocalThinker(sys.argv[1], quantization=quantization, threads=1)
    found = []
    for threads in (1, 7, 64) if quantization == "int8" else (64, 65):  # The pool can only grow.
        thinker.backend._kernels.use_threads(threads)
        thinker.new_engine()
        found.append(torch.stack(thinker.answer(random_prompt(300), max_tokens=4).logits))
    assert all(torch.equal(found[0], other) for other in found), quantization
"""


@needs_compiler
@pytest.mark.slow
def test_logits_are_bit_identical_on_any_number_of_threads(tmp_path):
    save_tiny(tmp_path, "qwen2", hidden_size=256, intermediate_size=2100, max_position_embeddings=512)
    subprocess.run([sys.executable, "-c", _ON_MORE_THREADS, tmp_path], check=True)


@needs_compiler
@pytest.mark.parametrize(("model_type", "sizes"), [("qwen2", {}), ("qwen3", {"head_dim": 24})])
def test_a_fused_block_is_bit_identical_to_its_parts(tmp_path, monkeypatch, model_type, sizes):
    def logits():
        return torch.stack(LocalThinker(tmp_path).answer(random_prompt(37), max_tokens=5).logits)

    save_tiny(tmp_path, model_type, **sizes)
    with monkeypatch.context() as patch:
        patch.delattr(NativeCpuBackend, "fuse")
        expected = logits()
    monkeypatch.setattr(NativeCpuBackend, "swiglu", None)  # Only the parts call it.
    assert torch.equal(logits(), expected)


@needs_compiler
@pytest.mark.parametrize("shared", [0, 24])
def test_fused_blocks_with_experts_equal_torchs_in_any_batch(tmp_path, monkeypatch, shared):
    experts = {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 20,
        "mlp_only_layers": [1],
    }
    sizes = {"num_hidden_layers": 3, "shared_expert_intermediate_size": shared or 8}
    model = save_tiny(tmp_path, "qwen2_moe", **experts, **sizes)
    read = model.config.to_dict() | {"shared_expert_intermediate_size": shared}
    config = DecoderConfig.read(read, qkv_bias=True, moe=True)
    x = torch.randn(21, 40, generator=torch.Generator().manual_seed(0))

    def outputs(backend, rows):
        checkpoint = Checkpoint(ModelFiles(str(tmp_path)))
        decoder = CachedDecoder(Decoder(config, checkpoint, "model", backend), 2)
        plans = decoder.plans(Layout([rows], [rows], [[0, 1]], list(range(rows))))
        return decoder(x[:rows], torch.arange(rows), plans)[0]

    expected = outputs(select_backend(ComputeSettings(device="torch:cpu")), 21)
    monkeypatch.setattr(NativeCpuBackend, "attend", None)  # Only the parts call it.
    found = outputs(native(), 21)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(outputs(native(), 1), found[:1])


def test_a_nan_from_the_router_spoils_its_own_row_alone():
    mix = native().experts(torch.ones(4, 6, 5), torch.ones(4, 5, 3), 2, True)
    logits = torch.zeros(3, 4)
    logits[0], logits[1, 3] = torch.nan, torch.nan
    found = mix(torch.ones(3, 5), logits)
    assert found[:2].isnan().all() and found[2].isfinite().all()


def rounded_to_int8(x, group, with_pairs=False):
    groups = F.pad(x, (0, -x.shape[1] % group)).view(len(x), -1, group)
    bounded = torch.cat([groups, groups[..., ::2] + groups[..., 1::2]], 2) if with_pairs else groups
    scale = bounded.abs().amax(2, keepdim=True) / 127
    return ((groups / scale).round() * scale).flatten(1)[:, : x.shape[1]].double()


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 1), (3, 64, 33), (8, 100, 70), (301, 96, 40)])
def test_int8_loses_nothing_but_its_rounding(build, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    x[:, -1] *= 1000  # An outlier costs only its own group any bits.
    # The largest products that there are, all with one sign. Neighbours differ, so that neither is a tie.
    x[0], x[0, ::2], weight[0], weight[-1] = 3, 2.9, -5, 5
    found = native(build, quantization="int8").linear(weight, bias)(x)
    expected = rounded_to_int8(x, 32, limits_pairs(build)) @ rounded_to_int8(weight, inputs).T + bias
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("build", BUILDS)
def test_in_int8_equal_inputs_do_not_saturate(build):
    x = torch.linspace(-9, 9, 200)[:, None].expand(-1, 64)
    found = native(build, quantization="int8").linear(torch.ones(3, 64))(x)
    torch.testing.assert_close(found, 64 * x[:, :3], rtol=0.008, atol=0)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize("outputs", [70, 333, 1000])
def test_few_rows_read_as_streams_have_the_bits_of_many(build, settings, outputs):
    torch.manual_seed(0)
    x = torch.randn(40, 530)
    layer = native(build, **settings).linear(torch.randn(outputs, 530), torch.randn(outputs))
    whole = layer(x)
    assert all(torch.equal(layer(x[-rows:]), whole[-rows:]) for rows in range(1, 10))


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_a_long_context_is_right_and_the_same_when_its_segments_are_split(build, dtype, tolerance):
    torch.manual_seed(0)
    backend, rows = native(build, dtype=dtype), 800
    q, k, v = 3 * torch.randn(rows, 5, 24), torch.randn(rows, 1, 24), torch.randn(rows, 1, 24)
    kv, table = backend.new_kv(50, 1, 24), torch.randperm(50).tolist()
    kv.fill_(torch.nan)  # As another request may have left it.
    slots = [table[row // 16] * 16 + row % 16 for row in range(rows)]

    def attended(start, stop):
        plan = backend.plan(Layout([stop - start], [stop], [table], slots[start:stop]))
        backend.write_kv(kv, k[start:stop], v[start:stop], plan)
        return backend.attend(q[start:stop], kv, plan)

    whole = attended(0, rows)
    heads_first = (x.double().transpose(0, 1).expand(5, -1, -1) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1).flatten(1)
    torch.testing.assert_close(whole.double(), expected, rtol=1e-4, atol=tolerance)
    assert kv.nbytes == 2 * rows * 32 * getattr(torch, dtype).itemsize
    for start, stop in [(255, 256), (256, 257), (250, 262), (511, 514), (799, 800)]:
        assert torch.equal(attended(start, stop), whole[start:stop]), start


@pytest.mark.parametrize("build", BUILDS)
def test_in_int8_an_overflow_spoils_its_own_row_alone(build):
    x = torch.zeros(4, 40)
    x[0, 3], x[1, 35], x[2, 0] = torch.nan, torch.inf, 1e30
    found = native(build, quantization="int8").linear(torch.ones(5, 40))(x)
    assert not found[:2].isfinite().any()
    torch.testing.assert_close(found[2:], torch.tensor([[1e30], [0]]).expand(2, 5))


@pytest.mark.parametrize("settings", [{"device": "torch:cpu"}, {"device": "cpu", "dtype": "float16"}])
def test_int8_is_refused_where_there_is_none(settings):
    with pytest.raises(SetupError, match="only on Tutti's own CPU kernels"):
        select_backend(ComputeSettings(quantization="int8", **settings))


def test_snake_is_exact_at_wide_angles_and_bounded_at_any():
    snake = native().snake(torch.ones(3), torch.full((3,), 1e6))
    x = torch.linspace(-3000, 3000, 90_000).view(1, -1, 3)
    torch.testing.assert_close((snake(x).double() - x) / 1e6, x.double().sin() ** 2, atol=6e-7, rtol=0)
    huge = torch.tensor([[[3e7, -1e9, 1e30]]])
    assert ((snake(huge) - huge).abs() <= 1.01e6).all()
    assert snake(torch.tensor([[[0, torch.nan, 1]]])).isnan().flatten().tolist() == [False, True, False]


def test_threads_may_multiply_at_once():
    torch.manual_seed(0)
    layer = select_backend(ComputeSettings(device="cpu", threads=2)).linear(torch.randn(900, 300).bfloat16())
    inputs = [torch.randn(1 + i % 9, 300) for i in range(1500)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(layer, inputs))
    assert all(torch.equal(result, layer(x)) for result, x in zip(results, inputs, strict=True))


@pytest.mark.parametrize(
    ("device", "message"),
    [("cuda:99", "cannot be used"), ("tpu", "Choose from: ascend310p, ascend910, cpu, cuda")],
)
def test_an_absent_device_is_an_error(device, message):
    with pytest.raises(SetupError, match=message):
        select_backend(ComputeSettings(device=device))
