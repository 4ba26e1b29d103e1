// The dot products of integer_matmul.h on AMX. Each piece has its own scales, so each is a tile product of its own.
// That repays the tiles' loads and stores only for pieces of 32 inputs, and on many rows.
#pragma once
#include "integer_inputs.h"

#define AMX_INTEGER_ROWS 16        // A tile's instructions take as long on fewer.
#define AMX_INTEGER_LEAST_ROWS 25
#define AMX_CHUNK 16               // Pieces that are unpacked at a time, into the first-level cache, for all rows.

typedef struct { ivec levels[MAX_PIECE / 4][2]; vec scales[2]; } unpacked_piece;

#if COMPILES_AMX
INLINE void unpack_with(int bits, cursor *from, long count, unpacked_piece *to) {
    cursor c = *from;
    for (const unpacked_piece *end = to + count; to < end; to++) {
        next_piece(&c, bits, MAX_PIECE);
        UNROLLED for (int v = 0; v < 2; v++) {
            if (c.scale_bytes) to->scales[v] = load_float16(c.scales + 2 * LANES * v);
            UNROLLED for (int step = 0; step < MAX_PIECE / 4; step++)
                to->levels[step][v] = levels_of(c.values, bits, MAX_PIECE, step / 2, step % 2, v);
        }
    }
    *from = c;
}

static void unpack_pieces(const layer *l, cursor *from, long count, unpacked_piece *to) {
    if (l->bits == 4) unpack_with(4, from, count, to);
    else if (l->bits == 5) unpack_with(5, from, count, to);
    else unpack_with(8, from, count, to);
}

// Tiles 0 to 3 hold the sums of two pieces, 4 and 5 their inputs, and 6 and 7 one piece's weights.
INLINE void amx_begin_integers(void) {
    static const tile_shapes shapes = {1, {0}, {64, 64, 64, 64, 32, 32, 64, 64}, {16, 16, 16, 16, 16, 16, 8, 8}};
    amx_configure(&shapes);
}

// A tile's number must be a literal, so these are macros.
#define MULTIPLY_PIECE(i, left, right, inputs)                    \
    do {                                                          \
        _tile_loadd(inputs, x + (i) * stride, MAX_PIECE);         \
        _tile_loadd(6, &w[i].levels[0][0], PAIR_BYTES);           \
        _tile_zero(left);                                         \
        _tile_dpbssd(left, inputs, 6);                            \
        _tile_loadd(7, &w[i].levels[0][1], PAIR_BYTES);           \
        _tile_zero(right);                                        \
        _tile_dpbssd(right, inputs, 7);                           \
    } while (0)
#define STORE_PIECE(to, left, right)                \
    do {                                            \
        _tile_stored(left, &to[0][0], PAIR_BYTES);  \
        _tile_stored(right, &to[0][1], PAIR_BYTES); \
    } while (0)

INLINE void scale_piece(vec sums[][2], int is_scaled, ivec whole[][2], const unpacked_piece *w,
                        const rounding *roundings, lookahead *ahead) {
    fetch(ahead, 1);
    _Pragma("GCC unroll 16") for (int r = 0; r < AMX_INTEGER_ROWS; r++)
        UNROLLED for (int v = 0; v < 2; v++)
            sums[r][v] += __builtin_convertvector(whole[r][v], vec) * (is_scaled ? w->scales[v] : splat(1)) * roundings[r].scale;
}

// Three pieces are under way at once: one is multiplied, one stored, and one scaled.
INLINE void amx_sum_pieces(int is_scaled, const char *x, const unpacked_piece *w, long first,
                           long count, lookahead ahead, vec result[][2]) {
    const long rows = AMX_INTEGER_ROWS, stride = staged_piece_bytes(rows, MAX_PIECE);
    vec sums[AMX_INTEGER_ROWS][2];
    ivec even[AMX_INTEGER_ROWS][2], odd[AMX_INTEGER_ROWS][2];
    x += first * stride;
    _Pragma("GCC unroll 16") for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) sums[r][v] = first ? result[r][v] : splat(0);
#define SCALE_PIECE(i, whole) scale_piece(sums, is_scaled, whole, w + (i), (const rounding *)(x + (i) * stride + rows * MAX_PIECE), &ahead)
    MULTIPLY_PIECE(0, 0, 1, 4);
    for (long i = 0; i <= count; i += 2) {
        if (i + 1 < count) MULTIPLY_PIECE(i + 1, 2, 3, 5);
        if (i < count) STORE_PIECE(even, 0, 1);
        if (i) SCALE_PIECE(i - 1, odd);
        if (i + 2 < count) MULTIPLY_PIECE(i + 2, 0, 1, 4);
        if (i + 1 < count) STORE_PIECE(odd, 2, 3);
        if (i < count) SCALE_PIECE(i, even);
    }
    _Pragma("GCC unroll 16") for (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

// Adds `count` pieces, from `first` on, to the sums of the pieces before them.
__attribute__((noinline)) static void amx_sum_integer_tile(const layer *l, const char *x, const unpacked_piece *w,
                                                           long first, long count, lookahead ahead, vec sums[][2]) {
    if (l->group) amx_sum_pieces(1, x, w, first, count, ahead, sums);
    else amx_sum_pieces(0, x, w, first, count, ahead, sums);
}
#else
#define unpack_pieces(...) __builtin_trap()
#define amx_begin_integers(...) __builtin_trap()
#define amx_sum_integer_tile(...) __builtin_trap()
#endif
