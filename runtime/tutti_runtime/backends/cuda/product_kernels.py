# mypy: ignore-errors
"""Triton kernels that multiply by quantized weights, or by many experts'. `products.py` launches them.

`values` and `scales` hold one or more weights, as `WeightStack` describes.
"""

import triton
import triton.language as tl


@triton.jit
def _weights(
    values,
    scales,
    number,
    columns,
    start,
    FORMAT: tl.constexpr,
    ZERO: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    PAIR: tl.constexpr,
    STEP: tl.constexpr,
):
    """[columns, STEP] of one weight, from input `start` on. Each SPAN of those inputs lies in one group."""
    rows, has_row = number * OUTPUTS + columns.to(tl.int64), (columns < OUTPUTS)[:, None]
    if FORMAT == "tiles":
        found = _from_tiles(values, rows, has_row, start, INPUTS)
    elif FORMAT == "nibbles":
        pairs = _load_rows(values, rows, has_row, start // 2, (INPUTS + 1) // 2, STEP // 2).to(tl.int32)
        found = tl.interleave(pairs & 15, pairs >> 4)
    else:
        found = _load_rows(values, rows, has_row, start, INPUTS, STEP)
    if FORMAT != "plain":
        firsts = start + tl.arange(0, STEP // SPAN) * SPAN
        groups = number * ((INPUTS + GROUP - 1) // GROUP) + firsts // GROUP
        at = (groups[None, :] * OUTPUTS + columns[:, None]) * PAIR
        inside = has_row & (firsts < INPUTS)[None, :]
        spans = tl.reshape(_levels(found.to(tl.int32), FORMAT, ZERO), (columns.shape[0], STEP // SPAN, SPAN))
        spans *= tl.load(scales + at, inside, 0.0).to(tl.float32)[:, :, None]
        if PAIR == 2:
            spans += tl.load(scales + at + 1, inside, 0.0).to(tl.float32)[:, :, None]
        found = tl.reshape(spans, (columns.shape[0], STEP))
    return found


@triton.jit
def _load_rows(matrix, rows, has_row, start, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    at = (start + tl.arange(0, COUNT))[None, :]
    return tl.load(matrix + rows[:, None] * WIDTH + at, has_row & (at < WIDTH), 0)


@triton.jit
def _from_tiles(words, rows, has_row, start, INPUTS: tl.constexpr):
    """128 inputs of each row, from the layout of torch's 4-bit kernel.

    They are 16 words. Input 32 a + 8 b + 2 c + d is in word 4 c + a, at bit 16 d + 4 b.
    """
    first = ((rows // 8 * (INPUTS // 128) + start // 128) * 8 + rows % 8) * 16
    found = tl.load(words + first[:, None] + tl.arange(0, 16)[None, :], has_row & (start < INPUTS), 0)
    found = tl.permute(tl.reshape(found, (rows.shape[0], 4, 4)), (0, 2, 1))
    found = found[:, :, None, :] >> (4 * tl.arange(0, 4))[None, None, :, None]
    return tl.reshape(tl.join(found & 15, (found >> 16) & 15), (rows.shape[0], 128))


@triton.jit
def _levels(bits, FORMAT: tl.constexpr, ZERO: tl.constexpr):
    if FORMAT == "fp8":
        # Cards before Ada have no FP8 type. Its fields fit in float16's, whose exponent's bias is 8 more.
        half = (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.uint16)
        levels = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        # The float 2**23 + n has n in its low bits. A card converts integers several times more slowly.
        levels = (bits | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    return levels


@triton.jit
def _experts_tile(ends, positions, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """Each expert's rows are cut into tiles. This program's weight, its first row, and its expert's end."""
    tile, numbers = tl.program_id(0), tl.arange(0, PADDED)
    stops = tl.load(ends + numbers, numbers < EXPERTS, 0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < EXPERTS), 0)
    places = tl.load(positions + numbers, numbers < EXPERTS, -1)
    tiles = tl.where(places < 0, 0, tl.cdiv(stops - starts, ROWS))
    before = tl.cumsum(tiles, 0) - tiles
    own = (before <= tile) & (tile < before + tiles)
    first = tl.sum(tl.where(own, starts + (tile - before) * ROWS, 0))
    return tl.sum(tl.where(own, places, 0)).to(tl.int64), first, tl.sum(tl.where(own, stops, 0))


@triton.jit(do_not_specialize=["count"])
def product(
    x,
    values,
    scales,
    bias,
    ends,
    positions,
    out,
    count,
    FORMAT: tl.constexpr,
    ZERO: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    PAIR: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    SHARE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
):
    """The grid is (tile of rows, tile of outputs, split). A split sums its SHARE of the inputs.

    `out` is [splits, count, STRIDE]. With `ends`, the rows are sorted by expert, and `positions` has each
    expert's place among the weights, or -1 if another launch serves it.
    """
    if ends is None:
        number, first, stop = 0, tl.program_id(0) * ROWS, count
    else:
        number, first, stop = _experts_tile(ends, positions, EXPERTS, PADDED, ROWS)
    if first < stop:
        rows, split = first.to(tl.int64) + tl.arange(0, ROWS), tl.program_id(2)
        columns, has_row = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), (rows < stop)[:, None]
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(SHARE // STEP):
            start = split * SHARE + step * STEP
            left = _load_rows(x, rows, has_row, start, INPUTS, STEP)
            right = _weights(
                values, scales, number, columns, start, FORMAT, ZERO, INPUTS, OUTPUTS, GROUP, SPAN, PAIR, STEP
            )
            sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
        if bias is not None:
            sums += tl.load(bias + columns, (columns < OUTPUTS) & (split == 0), 0.0).to(tl.float32)[None, :]
        at = (split * count + rows)[:, None] * STRIDE + columns[None, :]
        tl.store(out + at, sums, has_row & (columns < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["first", "count"])
def dequantize(
    values,
    scales,
    out,
    first,
    count,
    FORMAT: tl.constexpr,
    ZERO: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    PAIR: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`count` outputs of one weight, from `first` on. The grid is (tile of inputs, tile of outputs)."""
    start, rows = tl.program_id(0) * STEP, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inputs = (start + tl.arange(0, STEP))[None, :]
    found = _weights(
        values, scales, 0, first + rows, start, FORMAT, ZERO, INPUTS, OUTPUTS, GROUP, SPAN, PAIR, STEP
    )
    tl.store(out + rows[:, None] * INPUTS + inputs, found, (rows < count)[:, None] & (inputs < INPUTS))


@triton.jit
def reorder(
    x,
    orders,
    ends,
    positions,
    out,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Puts each row's inputs in the order in which its expert stores them."""
    number, row, stop = _experts_tile(ends, positions, EXPERTS, PADDED, 1)
    inputs = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, at = (inputs < INPUTS) & (row < stop), row.to(tl.int64) * INPUTS
    order = tl.load(orders + number * INPUTS + inputs, inside, 0)
    tl.store(out + at + inputs, tl.load(x + at + order, inside), inside)


@triton.jit
def round_to_fp8(x, out, scales, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """One program per row. Its largest value becomes 448, the largest that FP8 has."""
    row, largest = tl.program_id(0).to(tl.int64), tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        at = start + tl.arange(0, TILE)
        largest = tl.maximum(largest, tl.abs(tl.load(x + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)))
    scale = tl.maximum(tl.max(largest), 1e-20) / 448
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, TILE):
        at = start + tl.arange(0, TILE)
        found = tl.load(x + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
        tl.store(out + row * WIDTH + at, found / scale, at < WIDTH)
