// Rearranges a checkpoint's quantized weight as quantized_layout.h describes.
#pragma once
#include "quantized_layout.h"
#include "stored_weight.h"

// `layer` is what is written. The weight's scales and offsets are in float32.
typedef struct { const layer *layer; stored_weight from; } packing;

// The last output stands in for those past the end, whose sums are dropped.
INLINE long output_at(const layer *l, long panel, long lane) { return MIN(panel * PANEL + lane, l->outputs - 1); }

// The largest power of two in an output's scales and offsets, divided by the largest that is safe in float16.
static float factor_of(const packing *p, long output) {
    long groups = group_count(p->layer);
    if (!p->layer->group) return ((const float *)p->from.scales)[output];
    if (p->layer->format != INTEGERS) return 1;
    union { int32_t bits; float value; } top = {.value = 0x1p-100f};
    for (int i = 0; i <= p->layer->has_offsets; i++)
        for (long g = 0; g < groups; g++) {
            int32_t bits;
            memcpy(&bits, (const float *)(i ? p->from.offsets : p->from.scales) + output * groups + g, 4);
            top.bits = MAX(top.bits, bits & 0x7f800000);
        }
    return top.value * 0x1p-14f;
}

// One group's scales, or its offsets.
static void pack_scales(const layer *l, const float *given, long panel, long group, const float *factors, char *to) {
    float column[PANEL];
    long groups = group_count(l);
    for (long lane = 0; lane < PANEL; lane++) column[lane] = given[output_at(l, panel, lane) * groups + group];
    if (l->format != INTEGERS) memcpy(to, column, sizeof column);
    else for (int at = 0; at < PANEL; at += LANES) store_float16(to + 2 * at, load(column + at) / load(factors + at));
}

// Four bytes of each output, from byte `at` on, with zeros past the end of the row.
INLINE void gather_words(const packing *p, const uint8_t *const rows[PANEL], long at, uvec to[2]) {
    uint32_t words[PANEL] = {0};
    long left = p->from.row_bytes - at;
    if (left >= 4) for (int lane = 0; lane < PANEL; lane++) memcpy(words + lane, rows[lane] + at, 4);
    else if (left > 0) for (int lane = 0; lane < PANEL; lane++) memcpy(words + lane, rows[lane] + at, left);
    memcpy(to, words, sizeof words);
}

// Each of the four nibbles in the low half of a lane gets a byte.
INLINE uvec spread_nibbles(uvec x) {
    x = ((x & 0xffff) | x << 8) & 0x00ff00ff;
    return (x | x << 4) & 0x0f0f0f0f;
}

// Two steps, from the input `first` on, as `step_of` returns them.
INLINE void read_steps(const packing *p, const uint8_t *const rows[PANEL], long first, uvec steps[2][2]) {
    const layer *l = p->layer;
    uint8_t change = p->from.is_fp8 ? 0 : level_offset(l->bits) - (1 << (p->from.bits - 1));
    gather_words(p, rows, p->from.bits == 4 ? first / 2 : first, steps[0]);
    if (p->from.bits != 4) gather_words(p, rows, first + 4, steps[1]);
    for (int v = 0; v < 2; v++) {
        if (p->from.bits == 4) steps[1][v] = spread_nibbles(steps[0][v] >> 16), steps[0][v] = spread_nibbles(steps[0][v] & 0xffff);
        for (int i = 0; i < 2; i++) steps[i][v] = (uvec)((bytes)steps[i][v] + change);
    }
}

static void pack_piece(const packing *p, const uint8_t *const rows[PANEL], long first, char *to) {
    long bits = p->layer->bits, piece = p->layer->piece;
    uvec high[2] = {0};
    for (int step = 0; step < piece / 4; step += 2) {
        uvec steps[2][2], low[2];
        read_steps(p, rows, first + 4 * step, steps);
        if (bits == 8) {
            memcpy(to + step * PAIR_BYTES, steps, sizeof steps);
            continue;
        }
        for (int v = 0; v < 2; v++) {
            low[v] = (steps[0][v] & 0x0f0f0f0f) | (steps[1][v] & 0x0f0f0f0f) << 4;
            for (int i = 0; i < 2; i++) high[v] |= (steps[i][v] >> 4 & (bits == 5 ? 0x01010101 : 0x03030303)) << (step + i) * (bits - 4);
        }
        memcpy(to + step / 2 * PAIR_BYTES, low, sizeof low);
    }
    if (bits == 5 || bits == 6) memcpy(to + piece / 8 * PAIR_BYTES, high, sizeof high);
}

static long pack_panel(const void *job, long panel) {
    const packing *p = job;
    const layer *l = p->layer;
    char *start = (char *)l->weight + panel * quantized_panel_bytes(l), *offsets = start + offsets_start(l);
    float *factors = (float *)(start + factors_start(l));
    const uint8_t *rows[PANEL];
    for (long lane = 0; lane < PANEL; lane++) {
        rows[lane] = p->from.values + output_at(l, panel, lane) * p->from.row_bytes;
        factors[lane] = factor_of(p, output_at(l, panel, lane));
    }
    cursor c = before_first_piece(l, start);
    for (long first = 0, group = 0; first < l->inputs; first += l->piece) {
        if (next_piece(&c, l->bits, l->piece) && l->group) {
            pack_scales(l, p->from.scales, panel, group, factors, (char *)c.scales);
            if (l->has_offsets) pack_scales(l, p->from.offsets, panel, group, factors, offsets + group * c.scale_bytes);
            group++;
        }
        pack_piece(p, rows, first, (char *)c.values);
    }
    return 0;
}

// Fills the layer's weight, which has `weight_bytes`.
void pack_quantized(const layer *l, const stored_weight *w) {
    in_parallel(pack_panel, &(packing){l, *w}, panel_count(l));
}
