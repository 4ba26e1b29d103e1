// Products with floating-point weights. A convolution sums one product per tap, on shifted rows.
//
// A panel is [taps][steps][PANEL], where a step is the inputs of one instruction.
#pragma once
#include "layer.h"

#define ROW_MULTIPLE 32       // A staged row is padded to a multiple of this many inputs.
#define STREAMED_ROWS 4       // With more, arithmetic sets the speed.
#define TURN_BYTES 512        // What is read of one stream at a time.

// AMX rounds its sums in another order, so it computes all of a layer's products, even those of one row.
INLINE int uses_amx(const layer *l) { return has_amx && l->format == BFLOAT16_PAIRS; }

INLINE long tile_rows_of(const layer *l) { return uses_amx(l) ? AMX_ROWS : TILE; }

INLINE long step_bytes(enum format format) { return PANEL * (format == BFLOAT16 || format == FLOAT16 ? 2 : 4); }

INLINE long steps_of(const layer *l, enum format format) {
    return format == BFLOAT16_PAIRS ? ROUND_UP(l->inputs, ROW_MULTIPLE) / 2 : l->inputs;
}

INLINE long float_panel_bytes(const layer *l) { return l->taps * steps_of(l, l->format) * step_bytes(l->format); }

INLINE long staged_row_bytes(const layer *l) {
    long bytes = ROUND_UP(l->inputs, ROW_MULTIPLE) * (l->format == BFLOAT16_PAIRS ? 2 : 4);
    return bytes % 1024 ? bytes : bytes + 64;  // Else a tile's rows would evict each other from the cache.
}

INLINE void add_floats(vec sums[TILE][2], int rows, enum format format, const char *x, long row_bytes, const char *w,
                       long steps, lookahead *ahead) {
    _Pragma("GCC unroll 2") for (const char *end = x + 4 * steps; x < end; x += 4, w += step_bytes(format)) {
        vec weights[2];
        if (ahead) fetch_in_order(ahead, step_bytes(format));
        if (format == BFLOAT16) {  // Packed in pairs, one for each vector, so that a shift or a mask widens them.
            weights[0] = (vec)((ivec)load(w) << 16);
            weights[1] = (vec)((ivec)load(w) & ~0xffff);
        } else {
            UNROLLED for (int v = 0; v < 2; v++)
                weights[v] = format == FLOAT16 ? load_float16(w + v * 2 * LANES) : load(w + v * 4 * LANES);
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < 2; v++)
                if (format == BFLOAT16_PAIRS) sums[r][v] = dot_pairs(sums[r][v], weights[v], broadcast_word(x + r * row_bytes));
                else sums[r][v] += *(const float *)(x + r * row_bytes) * weights[v];
    }
}

// The same for sums that are in memory, and weights that are in the cache.
INLINE void add_to_tile(vec kept[][2], int rows, enum format format, const char *x, long row_bytes, const char *w, long steps) {
    vec sums[TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = kept[r][0], sums[r][1] = kept[r][1];
    add_floats(sums, rows, format, x, row_bytes, w, steps, NULL);
    UNROLLED for (int r = 0; r < rows; r++) kept[r][0] = sums[r][0], kept[r][1] = sums[r][1];
}

INLINE void sum_tile(int rows, enum format format, const product *p, const char *x, long panel, lookahead ahead,
                     vec result[TILE][2]) {
    const layer *l = p->layer;
    long steps = steps_of(l, format), tap_bytes = steps * step_bytes(format);
    vec sums[TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (long tap = 0; tap < l->taps; tap++, x += l->dilation * p->row_bytes)
        add_floats(sums, rows, format, x, p->row_bytes, l->weight + (panel * l->taps + tap) * tap_bytes, steps, &ahead);
    UNROLLED for (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

// The same sums for several panels, which take turns.
INLINE void sum_streams(int rows, enum format format, const product *p, const char *x, streams w, vec sums[][STREAMED_ROWS][2]) {
    const layer *l = p->layer;
    long steps = steps_of(l, format), turn = TURN_BYTES / step_bytes(format);
    lookahead ahead = {w.first + STREAM_AHEAD, CEIL_DIV(TURN_BYTES, w.count)};
    for (long tap = 0; tap < l->taps; tap++, x += l->dilation * p->row_bytes)
        for (long first = 0; first < steps; first += turn)
            for (long s = 0; s < w.count; s++) {
                const char *own = w.first + s * w.distance + (tap * steps + first) * step_bytes(format);
                fetch_streams(&ahead, w);
                add_to_tile(sums[s], rows, format, x + 4 * first, p->row_bytes, own, MIN(turn, steps - first));
            }
}

// Runs `call(n, format, p, ...)` with the product's format as a constant.
#define FOR_FORMAT(n, call, p, ...)                                                              \
    if (p->layer->format == FLOAT32) call(n, FLOAT32, p, __VA_ARGS__);                           \
    else if (p->layer->format == BFLOAT16) call(n, BFLOAT16, p, __VA_ARGS__);                    \
    else if (READS_FLOAT16 && p->layer->format == FLOAT16) call(n, FLOAT16, p, __VA_ARGS__);     \
    else if (MULTIPLIES_BFLOAT16) call(n, BFLOAT16_PAIRS, p, __VA_ARGS__)

// Not inlined, so that the loop has all the registers.
__attribute__((noinline)) static void compute_tile(const product *p, long rows, const char *x, long panel,
                                                   lookahead ahead, vec sums[][2]) {
#if COMPILES_AMX
    const layer *l = p->layer;
    if (uses_amx(l)) {
        long steps = steps_of(l, BFLOAT16_PAIRS);
        amx_clear();
        for (long tap = 0; tap < l->taps; tap++, x += l->dilation * p->row_bytes)
            amx_add(rows, x, p->row_bytes, l->weight + (panel * l->taps + tap) * steps * AMX_STEP_BYTES, steps, &ahead);
        amx_store(rows, (float *)sums, PANEL);
        return;
    }
#endif
    FOR_SIZE(rows, TILE, FOR_FORMAT, sum_tile, p, x, panel, ahead, sums)
}

__attribute__((noinline)) static void multiply_float_streams(const product *p, region own, const long *offsets, const char *x) {
    streams w = streams_of(own, p->layer->weight, float_panel_bytes(p->layer));
    vec sums[STREAMS][STREAMED_ROWS][2] = {0};
    for (long s = 0; s < w.count; s++) prefetch_outputs(p, offsets, own.rows, own.first_panel + s * own.panel_step);
    FOR_SIZE(own.rows, STREAMED_ROWS, FOR_FORMAT, sum_streams, p, x, w, sums)
    for (long s = 0; s < w.count; s++) store_tile(p, offsets, own.rows, own.first_panel + s * own.panel_step, NULL, sums[s]);
}

// One row as the tiles read it: after the leaky ReLU, and rounded. With no inputs it is a row of padding.
static void stage_row(const layer *shared, const float *x, long inputs, char *to) {
    const layer l = *shared;  // A copy, which the stores below cannot change.
    for (long at = 0; at < ROUND_UP(l.inputs, ROW_MULTIPLE); at += LANES) {
        vec given = load_inputs(&l, x, at, inputs);
        given *= blend(given < 0.f, splat(l.slope), splat(1));
        if (l.format == BFLOAT16_PAIRS) store_bfloat16(to + 2 * at, given);
        else store((float *)to + at, given);
    }
}

// A thread's tasks mostly read the same rows, so it keeps the rows that it staged last.
static const char *staged_rows(const product *p, long first_row, long rows) {
    static _Thread_local long number, row;
    const layer *l = p->layer;
    rows += receptive_span(l);
    char *staged = scratch_memory(FOR_TASK, (rows + AMX_ROWS) * p->row_bytes);  // AMX reads whole tiles.
    if (!staged || (number == p->number && row == first_row)) return staged;
    number = p->number, row = first_row;
    long x_rows = p->period - 2 * l->padding;
    for (long r = 0, item = row / p->period, own = row % p->period; r < rows; r++, own++) {
        if (own == p->period) item++, own = 0;
        long from = own - l->padding, inputs = 0 <= from && from < x_rows ? l->inputs : 0;
        stage_row(l, p->x + (item * x_rows + from) * inputs, inputs, staged + r * p->row_bytes);
    }
    return staged;
}

static long multiply_floats(const product *p, region own, const long *offsets) {
    const layer *l = p->layer;
    long tiles = CEIL_DIV(own.rows, tile_rows_of(l)), tile_rows = uses_amx(l) ? AMX_ROWS : CEIL_DIV(own.rows, tiles);
    long panel_bytes = float_panel_bytes(l), slice = panel_bytes / tiles;
    const char *x = staged_rows(p, own.first_row, own.rows);
    if (!x) return 1;
    if (p->tasks_per_share) {
        multiply_float_streams(p, own, offsets, x);
        return 0;
    }
    if (uses_amx(l)) amx_begin();
    for (long panel = own.first_panel; panel < own.end_panel; panel++) {
        // Only the first of several tiles reads from memory. So that it need not wait, each fetches a slice of the next panel.
        const char *next = l->weight + panel * panel_bytes + (tiles > 1 ? panel_bytes : 0) + FETCH_AHEAD;
        lookahead ahead = {next, CEIL_DIV(step_bytes(l->format), tiles)};
        for (long row = 0; row < own.rows; row += tile_rows, ahead.at += slice) {
            vec sums[AMX_ROWS][2];
            long count = MIN(tile_rows, own.rows - row);
            prefetch_outputs(p, offsets + row, count, panel);
            compute_tile(p, count, x + row * p->row_bytes, panel, ahead, sums);
            store_tile(p, offsets + row, count, panel, NULL, sums);
        }
    }
    if (uses_amx(l)) amx_end();
    return 0;
}
