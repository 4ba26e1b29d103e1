// A linear layer or a convolution, and what all of its products share.
#pragma once
#include "amx.h"
#include "norm_activation_rope.h"

// How weights are stored, and so how they are multiplied.
enum format {
    FLOAT32, BFLOAT16, FLOAT16,      // Converted to float32, as the inputs are.
    BFLOAT16_PAIRS,                  // The inputs are rounded to bfloat16, and two are multiplied at a time.
    INTEGERS,                        // Quantized. The inputs are rounded to int8, and four are multiplied at a time.
    WIDENED_INTEGERS, WIDENED_FP8,   // Quantized, and converted to float32.
    JOINED,                          // Other layers on the same input, with their outputs side by side.
    INT16,                           // Only for int16_convolution.h.
};

#define PANEL (2 * LANES)               // Outputs computed at once.
#define TILE (REGISTERS == 32 ? 8 : 6)  // Rows computed at once. Their sums, the weights and an input fit the registers.

typedef struct layer {
    const char *weight;    // One panel after another.
    const float *bias;     // [panels * PANEL], or NULL.
    const int64_t *order;  // If not NULL, the weights' input i is x[order[i]].
    long format, inputs, outputs;
    long bits, piece, group, has_offsets;  // See quantized_layout.h.
    long taps, dilation, padding;
    double slope;  // Of a leaky ReLU on the inputs. 1 is none.
    long gelu;     // Whether a GELU follows the bias.
    const struct layer *parts;
    long part_count;
} layer;

typedef struct {
    const layer *layer;
    const float *x, *const *addends;
    float *out;
    long width;         // Of a row of `out` and of the addends.
    long period, rows;  // Batch items are concatenated with their padding, `period` rows apart: `rows` in total.
    long addend_count, number, row_bytes, rows_per_task, panels_per_task, tasks_across;
    long tasks_per_share;  // If not 0, each thread's share of the panels is read as streams, and a task has a panel of each.
    // Only for INTEGERS, whose inputs are staged once for all threads.
    long tile_rows, tile_bytes, inputs_per_staging;
    char *staged;
} product;

// One task's part of a product: every `panel_step`th panel of a range.
typedef struct { long first_row, rows, first_panel, end_panel, panel_step; } region;

INLINE streams streams_of(region own, const char *weight, long panel_bytes) {
    long count = CEIL_DIV(own.end_panel - own.first_panel, own.panel_step);
    return (streams){weight + own.first_panel * panel_bytes, own.panel_step * panel_bytes, count};
}

INLINE long panel_count(const layer *l) { return CEIL_DIV(l->outputs, PANEL); }
INLINE long receptive_span(const layer *l) { return (l->taps - 1) * l->dilation; }

// A row whose taps reach into the next item has no output, and gets the offset -1.
static void find_offsets(const product *p, long row, long rows, long *offsets) {
    long out_rows = p->period - receptive_span(p->layer);
    for (long r = 0, item = row / p->period, own = row % p->period; r < rows; r++, own++) {
        if (own == p->period) item++, own = 0;
        offsets[r] = own < out_rows ? (item * out_rows + own) * p->width : -1;
    }
}

INLINE void prefetch_outputs(const product *p, const long *offsets, long rows, long panel) {
    for (long r = 0; r < rows; r++)
        UNROLLED for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(p->out + offsets[r] + panel * PANEL + i, 1);
}

// `offsets` says where each row lies in the result. `scales` has one for each output of the panel, or is NULL.
INLINE void store_tile(const product *p, const long *offsets, long rows, long panel, const float *scales, vec sums[][2]) {
    const layer *l = p->layer;
    float *out = p->out;
    for (long v = 0, first = panel * PANEL; v < 2 && first < l->outputs; v++, first += LANES) {
        long count = l->outputs - first, addend_count = p->addend_count, has_gelu = l->gelu;
        vec bias = l->bias ? load(l->bias + first) : splat(0), scale = scales ? load(scales + v * LANES) : splat(1);
        for (long r = 0; r < rows; r++) {
            if (offsets[r] < 0) continue;
            vec sum = sums[r][v] * scale + bias;
            if (has_gelu) sum = gelu(sum);
            for (long i = 0; i < addend_count; i++) sum += load_partial(p->addends[i] + offsets[r] + first, count);
            store_partial(out + offsets[r] + first, sum, count);
        }
    }
}

// The inputs of one row from the weights' input `at` on, with zeros past the first `inputs`.
INLINE vec load_inputs(const layer *l, const float *x, long at, long inputs) {
    if (!l->order) return at < inputs ? load_partial(x + at, inputs - at) : splat(0);
    float some[LANES] = {0};
    for (long i = 0; i < MIN(LANES, inputs - at); i++) some[i] = x[l->order[at + i]];
    return load(some);
}
