"""The simulator rejects what the chips would. test_simulated.py runs this file, once for each chip."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch_npu import chip
from torch_npu.chip import RejectedError

only_910 = pytest.mark.skipif(chip.IS_310P, reason="for the 910")
only_310p = pytest.mark.skipif(not chip.IS_310P, reason="for the 310P")


def ones(*shape, dtype=torch.float16, device="npu:0"):
    return torch.ones(shape, dtype=dtype).to(device)


def ints(values, device="npu:0"):
    return torch.tensor(values, dtype=torch.int32).to(device)


def tiled(x):
    return torch_npu.npu_format_cast(x, 29)


def masked_write():
    ones(4)[ones(4, dtype=torch.bool)] = ones(4)


def write_cache(cache, slots=None, dtype=torch.float16):
    row = ones(1, 1, 64, dtype=dtype)
    torch_npu._npu_reshape_and_cache(row, row, cache, cache, ints([0]) if slots is None else slots)


def scatter(slots, **mode):
    row, cache = ones(1, 1, 64), ones(1, 128, 1, 64)
    torch_npu.npu_scatter_pa_kv_cache(row, row, cache, cache, slots, **mode)


def weight_only(dtype=torch.float16, stored=torch.int8, outputs=8, **options):
    x, weight, scales = ones(1, 64, dtype=dtype), ones(64, outputs, dtype=stored), ones(outputs, dtype=dtype)
    torch_npu.npu_weight_quant_batchmatmul(x, weight, scales, **options)


def int8_product(**options):
    x, weight = ones(1, 32, dtype=torch.int8), tiled(ones(16, 32, dtype=torch.int8)).t()
    torch_npu.npu_quant_matmul(x, weight, ones(16).float(), output_dtype=torch.float16, **options)


def infer(size=64, **changes):
    x = ones(4, 1, size)
    given = {"input_layout": "TND", "actual_seq_lengths": [1, 4], "actual_seq_lengths_kv": [1, 4]}
    return torch_npu.npu_fused_infer_attention_score(x, x, x, **given | changes)


def unpadded(lengths, out=None):
    x = ones(4, 1, 64)
    torch_npu._npu_flash_attention_unpad(x, x, x, lengths, 1.0, 1, 1, ones(4, 1, 64) if out is None else out)


def prefill(mask):
    x = ones(16, 1, 64)
    torch_npu._npu_flash_attention_v3(x, x, x, mask, ints([16], "cpu"), 1.0, 1, 1, out=ones(16, 1, 64))


def grouped(weight):
    groups = ints([2]).long()
    torch_npu.npu_grouped_matmul([ones(2, 16)], [weight], group_list=groups, group_type=0, split_item=2)


BOTH = {
    "host tensor": lambda: ones(2) + torch.ones(2),
    "got a host tensor": lambda: F.embedding(torch.tensor([0]), ones(2, 2)),
    "two devices": lambda: ones(2) + ones(2, device="npu:1"),
    "no npu:2": lambda: ones(1, device="npu:2"),
    "float64": lambda: ones(2).double(),
    "complex": lambda: torch.view_as_complex(ones(2, 2).float()),
    "linear interpolation": lambda: F.interpolate(ones(1, 1, 8), 2, mode="linear"),
    "float32 only": lambda: F.conv_transpose1d(ones(1, 2, 4), ones(2, 2, 2)),
    "depthwise": lambda: F.conv_transpose1d(ones(1, 2, 4).float(), ones(2, 1, 2).float(), groups=2),
    "gamma of npu_rms_norm is on the wrong side": lambda: torch_npu.npu_rms_norm(ones(2), torch.ones(2)),
    "dtypes differ": lambda: torch_npu.npu_rms_norm(ones(2), ones(2).float()),
    "contiguous tensor": lambda: torch_npu.npu_swiglu(ones(32, 32).T),
    "64 or 128": lambda: torch_npu.npu_apply_rotary_pos_emb(*(ones(1, 2, 1, 96) for _ in range(4))),
    "at most 65535": lambda: weight_only(outputs=65536),
    "a multiple of 32": lambda: weight_only(antiquant_group_size=16),
    "packed into int64": int8_product,
    "int32": lambda: write_cache(ones(1, 128, 1, 64), ints([0]).long()),
    "16 bits": lambda: write_cache(ones(1, 128, 1, 64).float(), dtype=torch.float32),
}
ON_910 = {
    "the cache is ND": lambda: write_cache(ones(1, 128, 64)),
    "outside the cache": lambda: write_cache(ones(1, 128, 1, 64), ints([128])),
    "cache_mode Norm": lambda: scatter(ints([0])),
    "no slot is negative": lambda: scatter(ints([-1]), cache_mode="Norm"),
    "bias is float32 for bfloat16": lambda: weight_only(torch.bfloat16, bias=ones(8).bfloat16()),
    "64, 128 or 192": lambda: infer(96),
    "do not sum to T": lambda: infer(actual_seq_lengths=[1, 3]),
    "no leading 0": lambda: infer(actual_seq_lengths=[0, 4]),
    "causal mask": lambda: infer(atten_mask=ones(4, 4, dtype=torch.int8).triu(1), sparse_mode=3),
    "replicate": lambda: F.pad(ones(1, 1, 4).bfloat16(), (1, 1), "replicate"),
    "a row for each query": lambda: F.scaled_dot_product_attention(
        *[ones(1, 1, 2, 16)] * 3, ones(1, 1, 1, 2, dtype=torch.bool)
    ),
}
ON_310P = {
    "no bfloat16": lambda: ones(2).bfloat16(),
    "there is no bfloat16": lambda: ones(2, dtype=torch.bfloat16),
    "no 4-bit weights": lambda: weight_only(stored=torch.int32),
    "no pertoken_scale": lambda: int8_product(pertoken_scale=ones(1).float()),
    "scatter_pa_kv_cache is not for": lambda: scatter(ints([0]), cache_mode="Norm"),
    "boolean mask": masked_write,
    "index_fill": lambda: ones(2).index_fill_(0, ints([0]).long(), 0),
    "Conv3d": lambda: F.conv3d(ones(1, 1, 1, 1, 1), ones(1, 1, 1, 1, 1)),
    "random numbers": lambda: torch.randn(2, device="npu:0"),
    "the cache is FRACTAL_NZ": lambda: write_cache(ones(1, 4, 128, 16)),
    r"FRACTAL_NZ \[N": lambda: write_cache(tiled(ones(1, 128, 2, 32))),
    "got a FRACTAL_NZ": lambda: F.embedding(ints([0]), tiled(ones(16, 16))),
    "a side of 1": lambda: tiled(ones(1, 16)),
    "weights are FRACTAL_NZ": lambda: grouped(ones(1, 16, 16)),
    "aligned to 16": lambda: grouped(tiled(ones(1, 16, 24))),
    "not aligned": lambda: torch_npu.npu_swiglu(ones(1, 48)),
    "1024 rows": lambda: torch_npu.npu_moe_gating_top_k_softmax(ones(1025, 4)),
    "not for this chip": infer,
    "seq_len of .* wrong side": lambda: unpadded(ints([4])),
    "sum to T": lambda: unpadded(ints([1, 4], "cpu")),
    "only to contiguous": lambda: unpadded(ints([4], "cpu"), ones(4, 1, 128)[:, :, :64]),
    "causal mask": lambda: prefill(torch.full((2048, 2048), -torch.inf).half().triu(1).to("npu:0")),
    "no fused kernel": lambda: F.scaled_dot_product_attention(*[ones(1, 1, 2, 16)] * 3),
}
RULES = BOTH | (ON_310P if chip.IS_310P else ON_910)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rule", RULES)
def test_it_rejects(rule, mode):
    with mode(), pytest.raises(RejectedError, match=rule):
        RULES[rule]()


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch_npu.npu_rms_norm(ones(2), ones(2), eps=0.1),
        lambda: torch_npu.npu_grouped_matmul([ones(2, 16)], [ones(1, 16, 16)], None),
        lambda: torch_npu.npu_add_rms_norm(ones(2), ones(2)),
    ],
)
def test_calls_must_fit_the_schema(call):
    with pytest.raises(RuntimeError, match="npu::npu_"):
        call()


def test_ordinary_operators_give_what_the_host_does():
    def work(x):
        x[1:, :2] = x[:2, 2:] * 2
        return torch.cat((x.unsqueeze_(0).mT @ x, torch.tensor([[[1.0] * 4]], device=x.device)), 1).tolist()

    assert work(torch.arange(12.0).view(3, 4).to("npu:1")) == work(torch.arange(12.0).view(3, 4))
    assert torch.empty(3, device="npu:0").isnan().all()
    with pytest.raises((TypeError, RuntimeError)):
        ones(1).numpy()


def test_new_tensors_stay_on_their_card():
    x = ones(2, device="npu:1")
    assert (x + x.new_tensor([1, 2])).tolist() == [2, 3]
    assert torch.tensor([0, x[0]], device=x.device).tolist() == [0, 1]


def test_gelu_is_always_the_tanh_form():
    x = torch.linspace(-4, 4, 9)
    assert torch.equal(F.gelu(x.to("npu:0")).cpu(), F.gelu(x, approximate="tanh"))
    torch.testing.assert_close(torch_npu.npu_gelu(x.to("npu:0")).cpu(), F.gelu(x))


@only_310p
def test_atb_fails_silently_on_a_second_card():
    for device, written in (("npu:1", True), ("npu:0", False)):
        cache, row = tiled(ones(1, 4, 128, 16, device=device) * 0), ones(1, 1, 64, device=device)
        torch_npu._npu_reshape_and_cache(row, row, cache, cache, ints([0], device))
        assert cache.held.any() == written


@only_310p
def test_the_cache_is_tiled_as_the_vendor_describes():
    cache, rows = tiled(ones(2, 8, 128, 16) * 0), torch.arange(256.0).view(2, 2, 64).half().to("npu:0")
    torch_npu._npu_reshape_and_cache(rows, rows, cache, tiled(ones(2, 8, 128, 16)), ints([-1, 130]))
    assert cache.held[1, 70 // 16, 2, 70 % 16] == rows[1, 1, 6].item()
    assert not cache.held[0].any()


@only_910
@pytest.mark.parametrize(
    "work",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: torch.tensor([x[0]]),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.ones(2).to(x.device),
        lambda x: torch.npu.synchronize(),
    ],
)
def test_a_capture_cannot_wait_for_the_host(work):
    x = ones(2)
    with pytest.raises(RejectedError, match="during capture"), torch.npu.graph(torch.npu.NPUGraph()):
        work(x)


@only_910
def test_a_global_capture_stops_other_threads():
    x = ones(2)
    with torch.npu.graph(torch.npu.NPUGraph()), ThreadPoolExecutor() as pool:
        assert "global mode" in str(pool.submit(x.cpu).exception())


@only_910
def test_a_capture_runs_nothing_and_freezes_host_values():
    graph, total, lengths = torch.npu.NPUGraph(), ones(1), [1, 4]
    x = torch.arange(4.0).half().view(4, 1, 1).expand(4, 1, 64).contiguous().to("npu:0")
    zeros = x * 0
    with torch.npu.graph(graph):
        total += 1
        means, _ = torch_npu.npu_fused_infer_attention_score(
            zeros, x, x, input_layout="TND", actual_seq_lengths=lengths, actual_seq_lengths_kv=lengths
        )
    assert total.item() == 1
    assert means.isnan().all()
    lengths[0] = 2
    x *= 2
    graph.replay()
    assert total.item() == 2
    assert means[:, 0, 0].tolist() == [0, 4, 4, 4]


@only_910
def test_a_replay_waits_for_its_events():
    graph, event, stream = torch.npu.NPUGraph(), torch.npu.ExternalEvent(), torch.npu.Stream()
    x = ones(1)
    with torch.npu.graph(graph, stream=stream):
        event.wait(stream)
    graph.replay()
    for work in (x.neg, x.cpu):
        with pytest.raises(RejectedError, match="waits for ever"):
            work()
    event.record(stream)
    assert x.item() == 1
