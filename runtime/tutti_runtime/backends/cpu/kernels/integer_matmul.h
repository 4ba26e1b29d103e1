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

// A whole panel's sums. `is_scaled` says whether its groups have scales.
INLINE void sum_pieces(const layer *l, int rows, int bits, int piece, int is_scaled, const char *x, const char *panel,
                       lookahead ahead, vec result[][2]) {
    vec sums[INTEGER_TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    cursor c = before_first_piece(l, panel);
    for (const char *end = x + group_sums_start(l, rows); x < end; x += staged_piece_bytes(rows, piece)) {
        const rounding *roundings = (const rounding *)(x + rows * piece);
        ivec whole[INTEGER_TILE][2];
        next_piece(&c, bits, piece);
        fetch(&ahead, 1);
        UNROLLED for (int r = 0; r < rows; r++)
            whole[r][0] = whole[r][1] = (level_offset(bits) ? roundings[r].first_sum : 0) - (ivec){0};
        _Pragma("GCC unroll 1") for (long pair = 0; pair < piece / 8; pair++)
            UNROLLED for (int half = 0; half < 2; half++) {
                ivec weights[2] = {step_of(c.values, bits, piece, pair, half, 0), step_of(c.values, bits, piece, pair, half, 1)};
                UNROLLED for (int r = 0; r < rows; r++)
                    UNROLLED for (int v = 0; v < 2; v++)
                        whole[r][v] = dot(whole[r][v], weights[v], broadcast_word(x + r * piece + 8 * pair + 4 * half), bits);
            }
        UNROLLED for (int v = 0; v < 2; v++) {
            vec scale = is_scaled ? load_float16(c.scales + 2 * LANES * v) : splat(1);
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r][v] += scaled_sum(whole[r][v], scale, bits) * roundings[r].scale;
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

__attribute__((noinline)) static void sum_integer_tile(const layer *l, long rows, const char *x, const char *panel,
                                                       lookahead ahead, vec sums[][2]) {
#define SCALED_ROWS(n, bits, piece) if (IS_TILE_SIZE(n)) sum_pieces(l, n, bits, piece, 1, x, panel, ahead, sums)
#define SCALED(bits, piece) FOR_SIZE(rows, INTEGER_TILE, SCALED_ROWS, bits, piece)
#define UNSCALED_ROWS(n) if (IS_TILE_SIZE(n)) sum_pieces(l, n, 8, 32, 0, x, panel, ahead, sums)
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

static void multiply_panel(const product *p, region own, const long *offsets, long panel) {
    const layer *l = p->layer;
    long tile_rows = p->tile_rows, tiles = CEIL_DIV(own.rows, tile_rows), pieces = piece_count(l);
    long panel_bytes = quantized_panel_bytes(l), chunk = is_on_amx(p) ? AMX_CHUNK : pieces;
    const char *w = l->weight + panel * panel_bytes, *staged = p->staged + own.first_row / tile_rows * p->tile_bytes;
    // A chunk's first tile reads it from memory. So that it need not wait, each tile fetches a slice of the next chunk.
    long distance = is_on_amx(p) || tiles > 1 ? panel_bytes * MIN(chunk, pieces) / pieces : 0;
    lookahead ahead = {w + distance + FETCH_AHEAD, CEIL_DIV(panel_bytes, pieces * tiles)};
    cursor c = before_first_piece(l, w);
    unpacked_piece unpacked[AMX_CHUNK];
    vec all_sums[tiles * tile_rows][2];
    for (long first = 0; first < pieces; first += chunk) {
        long count = MIN(chunk, pieces - first), is_last = first + count == pieces;
        if (is_on_amx(p)) unpack_pieces(l, &c, count, unpacked);
        for (long tile = 0, row = 0; tile < tiles; tile++, row += tile_rows, ahead.at += count * ahead.stride) {
            const char *x = staged + tile * p->tile_bytes;
            vec(*sums)[2] = all_sums + (chunk < pieces ? row : 0);
            long used = MIN(tile_rows, own.rows - row);
            if (is_last) prefetch_outputs(p, offsets + row, used, panel);
            if (is_on_amx(p)) amx_sum_integer_tile(l, x, unpacked, first, count, ahead, sums);
            else sum_integer_tile(l, tile_rows, x, w, ahead, sums);
            if (is_last && l->has_offsets) add_offsets(p, x, w, sums);
            if (is_last) store_tile(p, offsets + row, used, panel, (const float *)(w + factors_start(l)), sums);
        }
    }
}

static long multiply_integers(const product *p, region own, const long *offsets) {
    if (is_on_amx(p)) amx_begin_integers();
    for (long panel = own.first_panel; panel < own.end_panel; panel++) multiply_panel(p, own, offsets, panel);
    if (is_on_amx(p)) amx_end();
    return 0;
}
