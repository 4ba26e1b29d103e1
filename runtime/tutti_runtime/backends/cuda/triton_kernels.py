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


@triton.jit(do_not_specialize=["table_width", "first_sequence"])
def attend(
    q,
    keys,
    values,
    out,
    log_sums,
    tables,
    lengths,
    starts,
    q_stride,
    table_width,
    first_sequence,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
):
    """Causal attention, with an online softmax, reading the paged cache in place.

    The grid is (part, key head, sequence). The queries are the new rows of all the heads that share the key.
    With `starts`, where each sequence's rows begin in q, a part is a tile of queries. Without, each sequence
    has one row, and a part is a split of its context, and `merge` joins the results.
    """
    part, kv_head, sequence = tl.program_id(0), tl.program_id(1), first_sequence + tl.program_id(2)
    total = tl.load(lengths + sequence).to(tl.int32)
    if starts is None:
        first_row, new, first_query = sequence.to(tl.int64), 1, 0
        span = tl.cdiv(total, tl.num_programs(0) * STEP) * STEP
        begin, end = part * span, tl.minimum(total, (part + 1) * span)
    else:
        first_row = tl.load(starts + sequence)
        new, first_query = (tl.load(starts + sequence + 1) - first_row).to(tl.int32), part * QUERIES
        last_seen = total - new + (first_query + QUERIES - 1) // GROUP
        begin, end = 0, tl.where(first_query < new * GROUP, tl.minimum(total, last_seen + 1), 0)

    queries, columns = first_query + tl.arange(0, QUERIES), tl.arange(0, PADDED)
    rows, heads = queries // GROUP, kv_head * GROUP + queries % GROUP
    inside = (rows < new)[:, None] & (columns < SIZE)[None, :]
    query = tl.load(
        q + ((first_row + rows) * q_stride + heads * SIZE)[:, None] + columns[None, :], inside, 0.0
    )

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
        scores = tl.where(positions[None, :] <= (total - new + rows)[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        value = tl.load(values + at, written, 0.0)
        mixed = tl.dot(probs.to(value.dtype), value, mixed * rescale[:, None], input_precision="ieee")
        row_max, weight = new_max, weight * rescale + tl.sum(probs, 1)

    weight = tl.maximum(weight, 1.0)  # It is smaller only in a part that has no keys.
    results = (first_row + rows) * KV_HEADS * GROUP + heads
    if starts is None:
        results = results * tl.num_programs(0) + part
        tl.store(log_sums + results, row_max + tl.log(weight), rows < new)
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


@triton.jit
def grouped_product(
    x,
    weights,
    ends,
    out,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Each expert's rows are cut into tiles. A program finds its tile, if it has one, from `ends`."""
    tile, numbers = tl.program_id(0), tl.arange(0, PADDED)
    stops = tl.load(ends + numbers, numbers < EXPERTS, 0)
    counts = stops - tl.load(ends + numbers - 1, (numbers > 0) & (numbers < EXPERTS), 0)
    tiles = tl.cdiv(counts, ROWS)
    tiles_before = tl.cumsum(tiles, 0) - tiles
    if tile < tl.sum(tiles):
        own = (tiles_before <= tile) & (tile < tiles_before + tiles)
        expert = tl.sum(tl.where(own, numbers, 0)).to(tl.int64)
        first = tl.sum(tl.where(own, stops - counts + (tile - tiles_before) * ROWS, 0)).to(tl.int64)
        rows, columns = first + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        has_row, has_column = (rows < tl.load(ends + expert))[:, None], (columns < OUTPUTS)[None, :]
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, STEP):
            inputs = start + tl.arange(0, STEP)
            left = tl.load(
                x + rows[:, None] * INPUTS + inputs[None, :], has_row & (inputs < INPUTS)[None, :], 0.0
            )
            at = (expert * OUTPUTS + columns[None, :]) * INPUTS + inputs[:, None]
            right = tl.load(weights + at, has_column & (inputs < INPUTS)[:, None], 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(out + rows[:, None] * OUTPUTS + columns[None, :], sums, has_row & has_column)
