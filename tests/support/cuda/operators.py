"""Stand-ins for the operators that torch has only on a card, registered for the CPU.

Calls pass through torch's own schemas. Each stand-in checks what the CUDA source checks, and computes the
result in float64. None of this proves how a card behaves.
"""

import collections
import itertools

import torch

calls = collections.Counter()


def register():
    """They stay until the result is dropped."""
    library = torch.library.Library("aten", "IMPL")
    for stand_in in (
        _flash_attention_forward,
        _efficient_attention_forward,
        _convert_weight_to_int4pack,
        _weight_int4pack_mm,
    ):
        library.impl(stand_in.__name__, stand_in, "CPU")
    return library


def _attention(q, k, v, q_bounds, k_bounds, longest_q, causal, scale):
    for x in (q, k, v):
        assert x.ndim == 3 and x.dtype == q.dtype and x.stride(2) == 1
        assert all(n * x.itemsize % 16 == 0 for n in (x.storage_offset(), *x.stride()[:2], x.shape[2]))
    for bounds, x in ((q_bounds, q), (k_bounds, k)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous()
        assert (bounds[0], bounds[-1]) == (0, len(x))
    # The grid covers this many queries of each sequence, and no more.
    assert longest_q >= q_bounds.diff().max()
    outs, spans = [], (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (q_bounds, k_bounds))
    for rows, keys in zip(*spans, strict=True):
        shared = (x[keys].double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[rows].double(), next(shared)) * scale
        if causal:
            later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(scores.shape[2] - scores.shape[1] + 1)
            scores.masked_fill_(later, -torch.inf)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), next(shared)))
    return torch.cat(outs).to(q.dtype)


def _flash_attention_forward(
    q, k, v, q_bounds, k_bounds, longest_q, longest_k, dropout, causal, debug, scale
):
    calls["flash"] += 1
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[2] <= 256 and q.shape[1] % k.shape[1] == 0
    assert longest_k >= k_bounds.diff().max() and not dropout and not debug
    return _attention(q, k, v, q_bounds, k_bounds, longest_q, causal, scale), *torch.empty(4, 0)


def _efficient_attention_forward(q, k, v, bias, q_bounds, k_bounds, longest_q, _, dropout, mask, scale):
    calls["efficient"] += 1
    assert len(q) == len(k) == len(v) == 1 and q.shape[2] == k.shape[2] == v.shape[2]
    assert bias is None and not dropout and mask in (0, 2)
    out = _attention(q[0], k[0], v[0], q_bounds, k_bounds, longest_q, mask == 2, scale)
    return out[None], *torch.empty(3, 0), longest_q, 0


def _nibble_places(outputs, inputs):
    """For each nibble of each word: its output and its input, as `matrix_to_m16n8k16_Bint4_layout` has it."""
    sizes = outputs // 8, inputs // 128, 32, 4, 8
    tile, outer, lane, word, nibble = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    byte = outer * 64 + word * 16 + lane % 4 + nibble % 4 * 4
    return tile * 8 + lane // 4, 2 * byte + nibble // 4


def _convert_weight_to_int4pack(pairs, inner_tiles):
    assert pairs.dtype == torch.uint8 and pairs.is_contiguous() and inner_tiles == 8
    assert len(pairs) % 8 == pairs.shape[1] * 2 % 128 == 0
    values = torch.stack((pairs >> 4, pairs & 15), -1).flatten(1).long()
    return (values[_nibble_places(*values.shape)] << 4 * torch.arange(8)).sum(-1).int()


def _weight_int4pack_mm(x, words, group, scales_and_offsets):
    calls["int4"] += 1
    outputs, inputs = len(words) * 8, words.shape[1] * 128
    assert x.dtype == scales_and_offsets.dtype == torch.bfloat16 and x.shape[1:] == (inputs,)
    assert x.is_contiguous() and scales_and_offsets.is_contiguous() and group in (32, 64, 128, 256)
    assert scales_and_offsets.shape == (inputs / group, outputs, 2)
    levels = torch.empty(outputs, inputs, dtype=torch.long)
    levels[_nibble_places(outputs, inputs)] = (words[..., None].long() >> 4 * torch.arange(8) & 15) - 8
    scales, offsets = scales_and_offsets.double().repeat_interleave(group, 0).unbind(-1)
    return (x.double() @ (levels.T * scales + offsets).bfloat16().double()).bfloat16()
