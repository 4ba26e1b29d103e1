// A quantized weight as checkpoints/quantized/weights.py holds it, and what is read straight from its rows.
#pragma once
#include "integer_inputs.h"

typedef struct {
    const uint8_t *values;          // [outputs][row_bytes]
    const void *scales, *offsets;   // [outputs][groups], or no offsets.
    const int64_t *order;
    long scale_format;              // FLOAT32, BFLOAT16 or FLOAT16, for the offsets too.
    long is_fp8, bits, outputs, row_bytes, inputs, group;
} stored_weight;

static float stored_float(const void *all, long format, long index) {
    if (format == FLOAT32) return ((const float *)all)[index];
    short_vec narrow = {((const uint16_t *)all)[index]};
    return format == FLOAT16 ? load_float16(&narrow)[0] : ((vec)(__builtin_convertvector(narrow, uvec) << 16))[0];
}

// The levels of a row's inputs from `at` on. Past its end, those of FP8 are zero.
INLINE vec stored_levels(const stored_weight *w, const uint8_t *row, long at) {
    uint8_t some[LANES] = {0};
    long count = MIN(LANES, w->inputs - at);
    if (w->bits == 4) for (long i = 0; i < count; i++) some[i] = row[(at + i) / 2] >> i % 2 * 4 & 15;
    else if (count == LANES) memcpy(some, row + at, LANES);
    else memcpy(some, row + at, count);
    int32_t wide[LANES];
    for (int i = 0; i < LANES; i++) wide[i] = some[i];
    ivec values = (ivec)load(wide);
    return w->is_fp8 ? widen_fp8(values, 0) : __builtin_convertvector(values - (1 << (w->bits - 1)), vec);
}

// One output's weights, in stored order. `to` has room for a vector more.
static void dequantize_row(const stored_weight *w, long output, float *to) {
    const uint8_t *row = w->values + output * w->row_bytes;
    for (long at = 0; at < w->inputs; at += LANES) store(to + at, stored_levels(w, row, at));
    for (long first = 0, index = output * CEIL_DIV(w->inputs, w->group); first < w->inputs; first += w->group, index++) {
        float scale = stored_float(w->scales, w->scale_format, index);
        float offset = w->offsets ? stored_float(w->offsets, w->scale_format, index) : 0;
        for (long at = first, end = MIN(w->inputs, first + w->group); at < end; at += LANES)
            store_partial(to + at, load(to + at) * scale + offset, end - at);
    }
}

// An embedding: `out` is [count][inputs]. Returns 1 if an id is not in the table.
long look_up(const stored_weight *w, const int64_t *ids, long count, float *out) {
    float row[w->inputs + LANES];
    for (long i = 0; i < count; i++, out += w->inputs) {
        if (ids[i] < 0 || ids[i] >= w->outputs) return 1;
        dequantize_row(w, ids[i], row);
        if (w->order) for (long at = 0; at < w->inputs; at++) out[w->order[at]] = row[at];
        else memcpy(out, row, w->inputs * sizeof(float));
    }
    return 0;
}

typedef struct { const stored_weight *weight; char *levels; float *scales; } conversion;

static long convert_row(const void *job, long output) {
    const conversion *c = job;
    long pieces = CEIL_DIV(c->weight->inputs, MAX_PIECE);
    vec row[pieces + 1][MAX_PIECE / LANES];
    memset(row[pieces - 1], 0, 2 * sizeof *row);
    dequantize_row(c->weight, output, (float *)row);
    for (long i = 0, at = output * pieces; i < pieces; i++, at++) {
        rounding found;
        round_piece(row[i], MAX_PIECE, 0, c->levels + at * MAX_PIECE, &found);
        c->scales[at] = found.scale;
    }
    return 0;
}

// Rounds FP8 to int8 `levels` [outputs][pieces][MAX_PIECE], with `scales` [outputs][pieces].
void fp8_to_int8(const stored_weight *w, char *levels, float *scales) {
    in_parallel(convert_row, &(conversion){w, levels, scales}, w->outputs);
}

// One row of a table, which has floats of `format`, or is a `stored_weight` if that is INTEGERS.
static void embed(const void *table, long format, int64_t id, long width, float *to) {
    if (format == INTEGERS) look_up(table, &id, 1, to);
    else for (long i = 0; i < width; i++) to[i] = stored_float(table, format, id * width + i);
}
