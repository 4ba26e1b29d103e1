// Products of quantized weights and inputs that are rounded to int8.
//
// Each piece's dot product is an exact integer, and is scaled and added in one order. So AMX, which is faster on
// many rows, gives the same bits as the vector instructions, which are faster on few.
#pragma once
#include "amx_integers.h"
#include "float_matmul.h"
#include "integer_inputs.h"

#define INTEGER_TILE (REGISTERS == 32 ? 8 : 4)
// Each size is compiled for each kind of weight, which takes long, so the larger odd ones are left out.
#define IS_TILE_SIZE(rows) (rows % 2 == 0 || rows < (REGISTERS == 32 ? 3 : 5))

INLINE void add_steps(int rows, int bits, int piece, const char *x, const char *values, long pair, ivec whole[][2]) {
    UNROLLED for (int half = 0; half < 2; half++) {
        ivec weights[2] = {step_of(values, bits, piece, pair, half, 0), step_of(values, bits, piece, pair, half, 1)};
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < 2; v++)
                whole[r][v] = dot(whole[r][v], weights[v], broadcast_word(x + r * piece + 8 * pair + 4 * half), bits);
    }
}

INLINE void add_piece(int rows, int bits, int piece, int is_scaled, const char *x, const char *values, const char *scales,
                      vec sums[][2]) {
    const rounding *roundings = (const rounding *)(x + rows * piece);
    ivec whole[INTEGER_TILE][2];
    UNROLLED for (int r = 0; r < rows; r++)
        whole[r][0] = whole[r][1] = (level_offset(bits) ? roundings[r].first_sum : 0) - (ivec){0};
    // Unrolled, the loop is a twentieth faster, but takes long to compile. So only AVX2's tile for prefill is.
    if (SUMS_IN_HALVES && REGISTERS == 16 && rows == INTEGER_TILE)
        UNROLLED for (long pair = 0; pair < piece / 8; pair++) add_steps(rows, bits, piece, x, values, pair, whole);
    else
        _Pragma("GCC unroll 1") for (long pair = 0; pair < piece / 8; pair++) add_steps(rows, bits, piece, x, values, pair, whole);
    UNROLLED for (int v = 0; v < 2; v++) {
        vec scale = is_scaled ? load_float16(scales + 2 * LANES * v) : splat(1);
        UNROLLED for (int r = 0; r < rows; r++) sums[r][v] += scaled_sum(whole[r][v], scale, bits) * roundings[r].scale;
    }
}

typedef vec tile_sums[INTEGER_TILE][2];

// The sums of whole panels, which take turns piece by piece. `is_scaled` says whether their groups have scales.
INLINE void take_turns(const layer *l, int rows, int bits, int piece, int is_scaled, const char *x, streams w,
                       lookahead ahead, tile_sums *sums) {
    cursor c = before_first_piece(l, w.first);
    for (long s = 0; s < w.count; s++)
        UNROLLED for (int r = 0; r < rows; r++) sums[s][r][0] = sums[s][r][1] = splat(0);
    for (long left = CEIL_DIV(l->inputs, piece); left; left--, x += staged_piece_bytes(rows, piece)) {
        next_piece(&c, bits, piece);
        for (long s = 0; s < w.count; s++) {
            fetch_streams(&ahead, w);
            add_piece(rows, bits, piece, is_scaled, x, c.values + s * w.distance, c.scales + s * w.distance, sums[s]);
            __asm__("" ::: "memory");  // The sums stay in memory, since the registers are too few for them.
        }
    }
}

// The same for one row of 4 bits on AVX2, which takes about as long to multiply as to read. With all streams in
// registers, each input is loaded once, and no sum waits for the one before it. In 8 bits this order is slower.
INLINE void sum_one_row(const layer *l, int piece, const char *x, streams w, tile_sums *sums) {
    cursor c = before_first_piece(l, w.first);
    vec own[STREAMS][2] = {0};
    for (long left = CEIL_DIV(l->inputs, piece); left; left--, x += staged_piece_bytes(1, piece)) {
        const rounding *row = (const rounding *)(x + piece);
        ivec whole[STREAMS][2];
        next_piece(&c, 4, piece);
        UNROLLED for (int s = 0; s < STREAMS; s++) whole[s][0] = whole[s][1] = row->first_sum - (ivec){0};
        UNROLLED for (long pair = 0; pair < piece / 8; pair++)
            UNROLLED for (int s = 0; s < STREAMS; s++) {
                __builtin_prefetch(c.values + s * w.distance + STREAM_AHEAD + pair * PAIR_BYTES);
                add_steps(1, 4, piece, x, c.values + s * w.distance, pair, whole + s);
            }
        UNROLLED for (int s = 0; s < STREAMS; s++) {
            __builtin_prefetch(c.values + s * w.distance + STREAM_AHEAD + piece_bytes(4, piece));
            UNROLLED for (int v = 0; v < 2; v++)
                own[s][v] += scaled_sum(whole[s][v], load_float16(c.scales + s * w.distance + 2 * LANES * v), 4) * row->scale;
        }
    }
    UNROLLED for (int s = 0; s < STREAMS; s++) sums[s][0][0] = own[s][0], sums[s][0][1] = own[s][1];
}

// Prefill has whole tiles and one panel, and gets a loop of its own.
INLINE void sum_pieces(const layer *l, int rows, int bits, int piece, int is_scaled, const char *x, streams w,
                       lookahead ahead, tile_sums *sums) {
    if (rows == INTEGER_TILE && w.count == 1) take_turns(l, rows, bits, piece, is_scaled, x, (streams){w.first, 0, 1}, ahead, sums);
    else if (X86_LANES == 8 && rows == 1 && bits == 4 && w.count == STREAMS) sum_one_row(l, piece, x, w, sums);
    else take_turns(l, rows, bits, piece, is_scaled, x, w, ahead, sums);
}

__attribute__((noinline)) static void sum_integer_tile(const layer *l, long rows, const char *x, streams w, lookahead ahead,
                                                       tile_sums *sums) {
#define SCALED_ROWS(n, bits, piece) if (IS_TILE_SIZE(n)) sum_pieces(l, n, bits, piece, 1, x, w, ahead, sums)
#define SCALED(bits, piece) FOR_SIZE(rows, INTEGER_TILE, SCALED_ROWS, bits, piece)
#define UNSCALED_ROWS(n) if (IS_TILE_SIZE(n)) sum_pieces(l, n, 8, 32, 0, x, w, ahead, sums)
    if (!l->group) FOR_SIZE(rows, INTEGER_TILE, UNSCALED_ROWS)
    else FOR_PIECE(l, SCALED)
}

// An offset multiplies the sum of its group's inputs, so all of them make one small product in floating point.
__attribute__((noinline)) static void add_offsets(const product *p, const char *x, const char *panel, vec sums[][2]) {
    const layer *l = p->layer;
    long row_bytes = group_count(l) * sizeof(float);
    x += group_sums_start(l, p->tile_rows);
    for (long row = 0; row < p->tile_rows; row += 4) {
#define OFFSETS_OF(n) add_to_tile(sums + row, n, FLOAT16, x + row * row_bytes, row_bytes, panel + offsets_start(l), group_count(l))
        FOR_SIZE(MIN(4, p->tile_rows - row), 4, OFFSETS_OF)
    }
}

INLINE int is_on_amx(const product *p) {
    return has_amx && p->rows >= AMX_INTEGER_LEAST_ROWS && p->layer->piece == MAX_PIECE;
}

// All tiles of a product have the same number of rows, and the last is padded.
static long integer_tile_rows(const product *p) {
    long rows = CEIL_DIV(p->rows, CEIL_DIV(p->rows, INTEGER_TILE));
    return is_on_amx(p) ? AMX_INTEGER_ROWS : rows + !IS_TILE_SIZE(rows);
}

// Reads the region's panels side by side.
static void multiply_integer_streams(const product *p, region own, const long *offsets) {
    const layer *l = p->layer;
    long tiles = CEIL_DIV(own.rows, p->tile_rows), panel_bytes = quantized_panel_bytes(l), pieces = piece_count(l);
    streams w = streams_of(own, l->weight, panel_bytes);
    // The first tile reads them from memory. So that it need not wait, each of several tiles fetches a slice of the next ones.
    lookahead ahead = {w.first + (tiles > 1 ? panel_bytes : 0) + STREAM_AHEAD, CEIL_DIV(panel_bytes, pieces * tiles * w.count)};
    const char *x = p->staged + own.first_row / p->tile_rows * p->tile_bytes;
    long factors = factors_start(l), slice = panel_bytes / tiles;
    for (long row = 0; row < own.rows; row += p->tile_rows, x += p->tile_bytes, ahead.at += slice) {
        tile_sums sums[STREAMS];
        long used = MIN(p->tile_rows, own.rows - row);
        for (long s = 0; s < w.count; s++) prefetch_outputs(p, offsets + row, used, own.first_panel + s * own.panel_step);
        sum_integer_tile(l, p->tile_rows, x, w, ahead, sums);
        for (long s = 0; s < w.count; s++) {
            const char *panel = w.first + s * w.distance;
            if (l->has_offsets) add_offsets(p, x, panel, sums[s]);
            store_tile(p, offsets + row, used, own.first_panel + s * own.panel_step, (const float *)(panel + factors), sums[s]);
        }
    }
}

// Unpacks a chunk of pieces at a time into the first-level cache, for all rows.
static void multiply_on_amx(const product *p, region own, const long *offsets, long panel) {
    const layer *l = p->layer;
    long tile_rows = p->tile_rows, tiles = CEIL_DIV(own.rows, tile_rows), pieces = piece_count(l), panel_bytes = quantized_panel_bytes(l);
    const char *w = l->weight + panel * panel_bytes, *staged = p->staged + own.first_row / tile_rows * p->tile_bytes;
    const float *factors = (const float *)(w + factors_start(l));
    // Each tile fetches a slice of the next chunk.
    lookahead ahead = {w + panel_bytes * MIN(AMX_CHUNK, pieces) / pieces + FETCH_AHEAD, CEIL_DIV(panel_bytes, pieces * tiles)};
    cursor c = before_first_piece(l, w);
    unpacked_piece unpacked[AMX_CHUNK];
    vec all_sums[tiles * tile_rows][2];
    for (long first = 0; first < pieces; first += AMX_CHUNK) {
        long count = MIN(AMX_CHUNK, pieces - first), is_last = first + count == pieces;
        unpack_pieces(l, &c, count, unpacked);
        for (long tile = 0, row = 0; tile < tiles; tile++, row += tile_rows, ahead.at += count * ahead.stride) {
            const char *x = staged + tile * p->tile_bytes;
            vec(*sums)[2] = all_sums + (AMX_CHUNK < pieces ? row : 0);
            long used = MIN(tile_rows, own.rows - row);
            if (is_last) prefetch_outputs(p, offsets + row, used, panel);
            amx_sum_integer_tile(l, x, unpacked, first, count, ahead, sums);
            if (is_last && l->has_offsets) add_offsets(p, x, w, sums);
            if (is_last) store_tile(p, offsets + row, used, panel, factors, sums);
        }
    }
}

static long multiply_integers(const product *p, region own, const long *offsets) {
    if (is_on_amx(p)) amx_begin_integers();
    if (p->tasks_per_share) multiply_integer_streams(p, own, offsets);
    else for (long panel = own.first_panel; panel < own.end_panel; panel++)
        if (is_on_amx(p)) multiply_on_amx(p, own, offsets, panel);
        else multiply_integer_streams(p, (region){own.first_row, own.rows, panel, panel + 1, 1}, offsets);
    if (is_on_amx(p)) amx_end();
    return 0;
}
