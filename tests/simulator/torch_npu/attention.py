"""The cache and the attention operators of both chips, from the vendor's descriptions.

T is rows, H query heads, G key-value heads, D the size of a head, N blocks and S the rows of a block.
"""

import functools
import itertools

import torch

from torch_npu import chip
from torch_npu.chip import require
from torch_npu.operators import read
from torch_npu.tensor import vendor

_MASK_SIDE = 2048


def _attend(q, k, v, scale, causal):
    """One sequence. If it is causal, its queries are its last rows."""
    require(len(k) > 0 and len(q) > 0 and (not causal or len(q) <= len(k)), "a length is impossible")
    require(q.shape[1] % k.shape[1] == 0 and k.shape == v.shape, "the heads do not fit")
    out, sharing = torch.empty(q.shape), q.shape[1] // k.shape[1]
    future = torch.arange(len(k)) > torch.arange(len(k) - len(q), len(k))[:, None]
    for head in range(q.shape[1]):
        scores = q[:, head].float() @ k[:, head // sharing].float().T * scale
        if causal:
            scores.masked_fill_(future, -torch.inf)
        out[:, head] = scores.softmax(1) @ v[:, head // sharing].float()
    return out


def _segments(query, lengths, keys_and_values, scale, causal):
    require(sum(lengths) == len(query) and len(lengths) == len(keys_and_values), "lengths do not sum to T")
    pairs = zip(query.held.split(lengths), keys_and_values, strict=True)
    return torch.cat([_attend(q, k, v, scale, causal) for q, (k, v) in pairs]).to(query.dtype)


def _packed(key, value, lengths):
    require(sum(lengths) == len(key), "the keys' lengths do not sum to T")
    return list(zip(key.held.split(lengths), value.held.split(lengths), strict=True))


def _paged(keys, values, table, lengths, kv_heads):
    """`keys` and `values` are [N, S, ...]."""
    require(table.dtype == torch.int32 and table.ndim == 2, "block_table is int32 [B, blocks]")
    require(len(table) == len(lengths), "block_table has a row for each sequence")
    found = []
    for row, length in zip(table.held.tolist(), lengths, strict=True):
        blocks = row[: -(-length // keys.shape[1])]
        require(len(blocks) * keys.shape[1] >= length > 0, "block_table is too narrow for a length")
        require(all(0 <= block < len(keys) for block in blocks), "a block lies outside the cache")
        found.append(
            [x[blocks].reshape(len(blocks) * x.shape[1], kv_heads, -1)[:length] for x in (keys, values)]
        )
    return found


def _check_heads(query, others, heads):
    read(query)
    require(query.dtype.itemsize == 2, "attention and its cache are for 16 bits only")
    require(all(x.dtype == query.dtype for x in others), "the dtypes differ")
    require(query.ndim == 3 and query.shape[1] == heads, "the query is [T, H, D]")


def _lengths(tensor):
    require(tensor.dtype == torch.int32 and tensor.ndim == 1, "lengths are int32 [B]")
    return getattr(tensor, "held", tensor).tolist()


@functools.cache
def _causal_mask(hidden, dtype):
    places = torch.arange(_MASK_SIDE)
    return torch.where(places > places[:, None], hidden, 0).to(dtype)


def _check_mask(mask, layout, expected):
    if getattr(mask, "found_right", None) != (layout, expected.dtype):
        right = mask.format == layout and mask.dtype == expected.dtype and torch.equal(mask.held, expected)
        require(right, "the causal mask has the wrong shape, layout or values")
        mask.found_right = layout, expected.dtype


def _by_rows(cache):
    """A view of a cache as [N, S, ...]. On the 310P, channel c is at [block, c // 16, row, c % 16]."""
    if not chip.IS_310P:
        require(cache.format == chip.ND and cache.ndim == 4, "the cache is ND [N, S, G, D]")
        return cache.held
    right = cache.format == chip.FRACTAL_NZ and cache.ndim == 4 and cache.shape[3] == 16
    require(right and cache.shape[2] % 16 == 0, "the cache is FRACTAL_NZ [N, G * D / 16, S, 16]")
    return cache.held.transpose(1, 2)


@vendor("_npu_reshape_and_cache", overwrites=("key_cache", "value_cache"))
def reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    _check_heads(key, (value, key_cache, value_cache), value.shape[1])
    slots = _lengths(slot_indices)
    require(len(slots) == len(key), "there is one slot for each row")
    kept = [row for row, slot in enumerate(slots) if slot >= 0]
    for rows, cache in ((key, _by_rows(key_cache)), (value, _by_rows(value_cache))):
        fits = rows.shape[1:].numel() == cache.shape[2:].numel()
        require(fits and (chip.IS_310P or rows.shape[1:] == cache.shape[2:]), "the rows do not fit the cache")
        require(max(slots) < len(cache) * cache.shape[1], "a slot lies outside the cache")
        blocks, offsets = zip(*(divmod(slots[row], cache.shape[1]) for row in kept), strict=True)
        cache[list(blocks), list(offsets)] = rows.held[kept].view(-1, *cache.shape[2:])


# The 910


@vendor("npu_scatter_pa_kv_cache", overwrites=("key_cache", "value_cache"))
def scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode="PA_NZ"):
    require(not chip.IS_310P, "npu_scatter_pa_kv_cache is not for this chip")
    require(cache_mode == "Norm", "an ND cache needs the cache_mode Norm")
    require(all(x.is_contiguous() for x in (key, value, slot_mapping)), "its inputs are contiguous")
    require(min(_lengths(slot_mapping)) >= 0, "no slot is negative")
    reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


@vendor("npu_fused_infer_attention_score")
def infer_attention(
    query,
    key,
    value,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    input_layout="BSH",
    num_heads=1,
    num_key_value_heads=0,
    scale=1.0,
    atten_mask=None,
    sparse_mode=0,
    block_table=None,
    block_size=0,
):
    require(not chip.IS_310P, "npu_fused_infer_attention_score is not for this chip")
    _check_heads(query, (key, value), num_heads)
    require(input_layout == "TND" and query.shape[2] in (64, 128, 192), "TND takes heads of 64, 128 or 192")
    require(len(actual_seq_lengths) <= 4096, "there are at most 4096 sequences")
    require(sparse_mode == (0 if atten_mask is None else 3), "sparse_mode 3 goes with a mask, 0 with none")
    if atten_mask is not None:
        _check_mask(atten_mask, chip.ND, _causal_mask(1, torch.int8))
    kv_heads = num_key_value_heads or num_heads
    if block_table is None:
        require(key.shape[1:] == (kv_heads, query.shape[2]), "keys are [T, G, D]")
        sequences = _packed(key, value, _differences(actual_seq_lengths_kv))
    else:
        require(block_size in (128, 256, 384, 512), "block_size is a multiple of 128, up to 512")
        require(
            key.shape[1:] == (block_size, kv_heads * query.shape[2]), "the cache is seen as [N, S, G * D]"
        )
        needed = sum(-(-length // block_size) for length in actual_seq_lengths_kv)
        require(needed <= len(key), "the cache has fewer blocks than the sequences have together")
        sequences = _paged(key.held, value.held, block_table, actual_seq_lengths_kv, kv_heads)
    out = _segments(query, _differences(actual_seq_lengths), sequences, scale, causal=sparse_mode == 3)
    return out, torch.zeros(0)


def _differences(totals):
    lengths = [end - start for start, end in itertools.pairwise([0, *totals])]
    require(min(lengths) > 0, "the lengths are running totals, with no leading 0")
    return lengths


@vendor("_npu_fused_infer_attention_score_get_max_workspace")
def max_workspace(**given):
    infer_attention(**given)
    return torch.zeros(_workspace_bytes(given), dtype=torch.uint8)


def _workspace_bytes(given):
    return given["query"].numel()


@vendor("npu_fused_infer_attention_score.out", overwrites=("out",))
def infer_attention_into(out, workspace=None, **given):
    require(workspace is not None and len(workspace) >= _workspace_bytes(given), "the workspace is too small")
    require(len(out) == 2 and out[0].shape == given["query"].shape, "out is [attention, lse]")
    out[0].held.copy_(infer_attention(**given)[0])


# The 310P


def _write(out, query, others, heads, lengths, sequences, scale, causal):
    require(chip.IS_310P, "this operator is simulated only in the 310P's form")
    _check_heads(query, (out, *others), heads)
    require(query.shape[2] % 16 == 0 and query.shape[2] <= 256, "a head is aligned to 16, up to 256")
    require(out.shape == query.shape and out.format == chip.ND, "out is as the query")
    out.held.copy_(_segments(query, lengths, sequences, scale, causal))


def _cached(query, key_cache, value_cache, block_table, context_lens, kv_heads):
    keys, values = _by_rows(key_cache), _by_rows(value_cache)
    require(keys.shape[1] * query.shape[2] <= 16384, "a block of one head holds at most 16384 values")
    require(keys.shape[2:].numel() == kv_heads * query.shape[2], "the query does not fit the cache")
    return _paged(keys, values, block_table, _lengths(context_lens), kv_heads)


@vendor("_npu_paged_attention", overwrites=("out",))
def paged_attention(
    query, key_cache, value_cache, num_kv_heads, num_heads, scale_value, block_table, context_lens, out
):
    sequences = _cached(query, key_cache, value_cache, block_table, context_lens, num_kv_heads)
    _write(out, query, (key_cache, value_cache), num_heads, [1] * len(query), sequences, scale_value, False)


@vendor("_npu_paged_attention_splitfuse_v2", on_host=("seq_len",), overwrites=("out",))
def splitfuse(
    query,
    key_cache,
    value_cache,
    block_table,
    context_lens,
    mask,
    seq_len,
    num_kv_heads,
    num_heads,
    scale_value,
    out,
):
    _check_mask(mask, chip.ND, _causal_mask(-10000.0, torch.float16))
    require(key_cache.shape[2] <= 128 and len(seq_len) <= 2000, "the blocks or the batch are too large")
    sequences = _cached(query, key_cache, value_cache, block_table, context_lens, num_kv_heads)
    _write(out, query, (key_cache, value_cache), num_heads, _lengths(seq_len), sequences, scale_value, True)


@functools.cache
def _fractal_mask():
    columns = _causal_mask(-torch.inf, torch.float16).split(16, dim=1)
    return torch.stack(columns)[None]


@vendor("_npu_flash_attention_v3", on_host=("seq_len",), overwrites=("out",))
def flash_attention(query, key, value, mask, seq_len, scale_value, num_heads, num_kv_heads, out):
    _check_mask(mask, chip.FRACTAL_NZ, _fractal_mask())
    require(len(query) % 16 == 0, "a prefill's rows are aligned to 16")
    unpadded_attention(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out, causal=True)


@vendor("_npu_flash_attention_unpad", on_host=("seq_len",), overwrites=("out",))
def unpadded_attention(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out, causal=False):
    require(key.shape[1:] == (num_kv_heads, query.shape[2]), "keys are [T, G, D]")
    require(causal or query.shape[2] in (64, 128), "an encoder's heads are padded to 64 or 128")
    lengths = _lengths(seq_len)
    _write(out, query, (key, value), num_heads, lengths, _packed(key, value, lengths), scale_value, causal)
