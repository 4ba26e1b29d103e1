// Rounds inputs to int8, with a scale for each piece. With one scale for a whole row, a language model's few huge
// activations would leave too few bits for the rest.
//
// They are staged in tiles of rows. For each piece, a tile has int8 [rows][piece] and then a `rounding` for each
// row. If the weight has offsets, the sums of its groups' inputs follow the last piece, as float32 [rows][groups].
#pragma once
#include "quantized_layout.h"

typedef struct { float scale; int32_t first_sum; } rounding;

INLINE long staged_piece_bytes(long rows, long piece) { return rows * (piece + sizeof(rounding)); }
INLINE long group_sums_start(const layer *l, long rows) { return piece_count(l) * staged_piece_bytes(rows, l->piece); }

INLINE long staged_tile_bytes(const layer *l, long rows) {
    return ROUND_UP(group_sums_start(l, rows) + l->has_offsets * rows * group_count(l) * sizeof(float), 64);
}

INLINE void store_int8(char *to, ivec v) {
#if X86_LANES == 8  // The compiler would move one lane at a time.
    __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    narrow = _mm_packs_epi16(narrow, narrow);
#else
    typedef int8_t narrow_vec __attribute__((vector_size(LANES)));
    narrow_vec narrow = __builtin_convertvector(v, narrow_vec);
#endif
    memcpy(to, &narrow, LANES);
}

// A NaN stays a NaN: as integers, its bits are larger than those of any number.
INLINE float largest_magnitude(const vec *x, int count, int with_pairs) {
    typedef uint64_t pairs __attribute__((vector_size(sizeof(vec))));
    union { int32_t bits; float value; } top = {0};
    ivec tops = {0};
    UNROLLED for (int v = 0; v < count; v++) {
        // The first of two neighbours is replaced by their sum.
        if (with_pairs) tops = integer_max(tops, (ivec)vec_abs(x[v] + (vec)((pairs)x[v] >> 32)));
        tops = integer_max(tops, (ivec)vec_abs(x[v]));
    }
    top.bits = max_integer_lanes(tops);
    return top.value;
}

// Returns the sum of the rounded inputs.
INLINE float round_piece(const vec *x, int piece, int offset, char *values, rounding *to) {
    float largest = largest_magnitude(x, piece / LANES, limits_pairs(offset));
    float scale = MAX(1e-30f, largest) / 127, inverse = 1 / scale;
    ivec sum = {0};
    UNROLLED for (int v = 0; v < piece / LANES; v++) {
        ivec whole = __builtin_convertvector(rounded(x[v] * inverse), ivec);
        store_int8(values + v * LANES, whole);
        sum = (ivec)((uvec)sum + (uvec)whole);
    }
    iquad totals = sum_quads(sum);
    // A NaN or an infinity reaches the result through the scale, or an overflow would go unseen.
    *to = (rounding){scale, first_sum(totals, offset)};
    return scale * sum_of(totals);
}

// One row's inputs from `first` to `end`. With no `inputs` it is a row of padding.
INLINE void round_row(const layer *l, int piece, const float *x, long inputs, long first, long end, long row, long rows, char *tile) {
    char *to = tile + first / piece * staged_piece_bytes(rows, piece);
    long per_group = pieces_per_group(l), left = per_group;
    float *group_sums = (float *)(tile + group_sums_start(l, rows)) + row * group_count(l) + first / piece / per_group, sum = 0;
    for (; first < end; first += piece, to += staged_piece_bytes(rows, piece)) {
        vec given[MAX_PIECE / LANES];
        UNROLLED for (int v = 0; v < piece / LANES; v++) given[v] = load_inputs(l, x, first + v * LANES, inputs);
        float total = round_piece(given, piece, level_offset(l->bits), to + row * piece, (rounding *)(to + rows * piece) + row);
        if (!l->has_offsets) continue;
        *group_sums = sum += total;
        if (!--left) group_sums++, sum = 0, left = per_group;
    }
}

INLINE long staged_tiles(const product *p) { return p->layer->format == INTEGERS ? CEIL_DIV(p->rows, p->tile_rows) : 0; }
INLINE long stagings_per_tile(const product *p) { return CEIL_DIV(p->layer->inputs, p->inputs_per_staging); }

static long staging_task(const product *p, long task) {
    const layer l = *p->layer;  // A copy, which the stores cannot change.
    long tile = task / stagings_per_tile(p), first = task % stagings_per_tile(p) * p->inputs_per_staging;
    long end = MIN(l.inputs, first + p->inputs_per_staging);
    char *to = p->staged + tile * p->tile_bytes;
    for (long r = 0, row = tile * p->tile_rows; r < p->tile_rows; r++, row++) {
        long inputs = row < p->rows ? l.inputs : 0;
        if (l.piece == 16) round_row(&l, 16, p->x + row * inputs, inputs, first, end, r, p->tile_rows, to);
        else round_row(&l, 32, p->x + row * inputs, inputs, first, end, r, p->tile_rows, to);
    }
    return 0;
}
