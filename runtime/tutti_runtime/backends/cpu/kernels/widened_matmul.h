// Products of quantized weights and float32 inputs. A few weights at a time are converted to float32, for all rows.
#pragma once
#include "float_matmul.h"
#include "quantized_layout.h"

#define WIDENED_INPUTS 128  // Their weights stay in the first-level cache.

INLINE void widen_piece(int bits, int piece, int is_fp8, const cursor *c, const char *offsets, vec to[][2]) {
    UNROLLED for (int v = 0; v < 2; v++) {
        vec scale = load(c->scales + v * sizeof(vec)), offset = offsets ? load(offsets + v * sizeof(vec)) : splat(0);
        _Pragma("GCC unroll 1") for (int step = 0; step < piece / 4; step++) {
            ivec four = is_fp8 ? step_of(c->values, bits, piece, step / 2, step % 2, v)
                               : levels_of(c->values, bits, piece, step / 2, step % 2, v);
            UNROLLED for (int i = 0; i < 4; i++)
                to[4 * step + i][v] = (is_fp8 ? widen_fp8(four, i) : __builtin_convertvector(byte_of(four, i), vec)) * scale + offset;
        }
    }
}

// The weights of `count` inputs, from `first` on.
static void widen(const layer *l, const char *panel, cursor *c, long first, long count, vec to[][2]) {
    lookahead ahead = {c->values + FETCH_AHEAD, piece_bytes(l->bits, l->piece) + c->scale_bytes};
    for (long at = 0; at < count; at += l->piece) {
        const char *offsets = l->has_offsets ? panel + offsets_start(l) + (first + at) / l->group * c->scale_bytes : NULL;
        next_piece(c, l->bits, l->piece);
        fetch(&ahead, 1);
#define WIDEN(bits, piece) widen_piece(bits, piece, 0, c, offsets, to + at)
        if (l->format == WIDENED_FP8) widen_piece(8, l->piece, 1, c, offsets, to + at);
        else FOR_PIECE(l, WIDEN)
    }
}

__attribute__((noinline)) static void add_widened(long rows, const char *x, long row_bytes, vec w[][2], long count, vec sums[][2]) {
#define WIDENED_ROWS(n) add_to_tile(sums, n, FLOAT32, x, row_bytes, (const char *)w, count)
    FOR_SIZE(rows, TILE, WIDENED_ROWS)
}

static long multiply_widened(const product *p, region own, const long *offsets) {
    const layer *l = p->layer;
    long tile_rows = CEIL_DIV(own.rows, CEIL_DIV(own.rows, TILE));
    const char *x = staged_rows(p, own.first_row, own.rows);
    if (!x) return 1;
    for (long panel = own.first_panel; panel < own.end_panel; panel++) {
        const char *w = l->weight + panel * quantized_panel_bytes(l);
        cursor c = before_first_piece(l, w);
        vec sums[own.rows][2], widened[WIDENED_INPUTS][2];
        memset(sums, 0, sizeof sums);
        for (long first = 0; first < l->inputs; first += WIDENED_INPUTS) {
            long count = MIN(WIDENED_INPUTS, l->inputs - first);
            widen(l, w, &c, first, count, widened);
            for (long row = 0; row < own.rows; row += tile_rows)
                add_widened(MIN(tile_rows, own.rows - row), x + row * p->row_bytes + 4 * first, p->row_bytes, widened, count, sums + row);
        }
        store_tile(p, offsets, own.rows, panel, NULL, sums);
    }
    return 0;
}
