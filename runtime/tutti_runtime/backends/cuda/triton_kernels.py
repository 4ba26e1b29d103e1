# mypy: ignore-errors
"""Triton kernels. They compute in float32, whatever dtype they load. `triton_ops.py` launches them.

A size that changes from step to step is never specialized on, so that no request waits for the compiler.
"""

import triton
import triton.language as tl


@triton.jit
def rms_norm(x, residual, total, out, weight, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """One program per row. With a `residual`, it is the norm of the sum, which goes to `total`."""
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, 0.0)
    if residual is not None:
        row = (row.to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)).to(row.dtype)
        tl.store(total + at, row, inside)
    wide = row.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(out + at, wide * scale * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit
def swiglu(gate_up, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def rotate(q, k, cos, sin, q_stride, k_stride, HEADS: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr):
    """One program per head and row, in place. The heads of k are numbered after those of q."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if head < HEADS:
        _rotate_head(q + row * q_stride + head * 2 * HALF, cos, sin, row, HALF, PADDED)
    else:
        _rotate_head(k + row * k_stride + (head - HEADS) * 2 * HALF, cos, sin, row, HALF, PADDED)


@triton.jit
def _rotate_head(x, cos, sin, row, HALF: tl.constexpr, PADDED: tl.constexpr):
    low = tl.arange(0, PADDED)
    inside, high, at = low < HALF, low + HALF, row * 2 * HALF
    first, second = _load_float32(x + low, inside), _load_float32(x + high, inside)
    new_first = first * _load_float32(cos + at + low, inside) - second * _load_float32(sin + at + low, inside)
    new_second = second * _load_float32(cos + at + high, inside) + first * _load_float32(
        sin + at + high, inside
    )
    # Threads may hold copies of one element, so all must have read before any writes.
    tl.debug_barrier()
    tl.store(x + low, new_first, inside)
    tl.store(x + high, new_second, inside)


@triton.jit
def _load_float32(pointers, inside):
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def write_kv(keys, values, k, v, slots, k_stride, v_stride, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.load(slots + row) * WIDTH + columns
    tl.store(keys + at, tl.load(k + row * k_stride + columns, inside), inside)
    tl.store(values + at, tl.load(v + row * v_stride + columns, inside), inside)


@triton.jit(do_not_specialize=["table_width"])
def attend(
    q,
    keys,
    values,
    out,
    log_sums,
    tables,
    lengths,
    q_stride,
    table_width,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
):
    """Attention for one new row of each sequence, with an online softmax, reading the paged cache in place.

    The grid is (part, key head, sequence). The queries are all the heads that share the key. A part is a
    split of the context, and `merge` joins the results.
    """
    part, kv_head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    total = tl.load(lengths + sequence).to(tl.int32)
    span = tl.cdiv(total, tl.num_programs(0) * STEP) * STEP
    begin, end = part * span, tl.minimum(total, (part + 1) * span)

    queries, columns = tl.arange(0, QUERIES), tl.arange(0, PADDED)
    heads, inside = kv_head * GROUP + queries, (queries < GROUP)[:, None] & (columns < SIZE)[None, :]
    query = tl.load(q + sequence * q_stride + heads[:, None] * SIZE + columns[None, :], inside, 0.0)

    row_max = tl.full((QUERIES,), float("-inf"), tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, PADDED), tl.float32)
    for start in range(begin, end, STEP):
        positions = start + tl.arange(0, STEP)
        blocks = tl.load(tables + sequence * table_width + positions // BLOCK, positions < end, 0)
        at = (((blocks * BLOCK + positions % BLOCK) * KV_HEADS + kv_head) * SIZE)[:, None] + columns[None, :]
        # The unused end of a block may hold another request's NaN, which no weight of 0 would hide.
        written = (positions < end)[:, None] & (columns < SIZE)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys + at, written, 0.0)), input_precision="ieee") * scale
        scores = tl.where((positions < end)[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        value = tl.load(values + at, written, 0.0)
        mixed = tl.dot(probs.to(value.dtype), value, mixed * rescale[:, None], input_precision="ieee")
        row_max, weight = new_max, weight * rescale + tl.sum(probs, 1)

    weight = tl.maximum(weight, 1.0)  # It is smaller only in a part that has no keys.
    results = (sequence * KV_HEADS * GROUP + heads) * tl.num_programs(0) + part
    tl.store(log_sums + results, row_max + tl.log(weight), queries < GROUP)
    tl.store(out + results[:, None] * SIZE + columns[None, :], mixed / weight[:, None], inside)


@triton.jit(do_not_specialize=["count"])
def merge(parts, log_sums, out, count, SIZE: tl.constexpr, PADDED: tl.constexpr, MAX_PARTS: tl.constexpr):
    """One program per head and row: the mean of `count` parts, weighted by their share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    numbers, columns = tl.arange(0, MAX_PARTS), tl.arange(0, PADDED)
    logs = tl.load(log_sums + head * count + numbers, numbers < count, float("-inf"))
    probs = tl.exp(logs - tl.max(logs))
    inside = (numbers < count)[:, None] & (columns < SIZE)[None, :]
    found = tl.load(parts + (head * count + numbers)[:, None] * SIZE + columns[None, :], inside, 0.0)
    tl.store(out + head * SIZE + columns, tl.sum(found * probs[:, None], 0) / tl.sum(probs), columns < SIZE)
