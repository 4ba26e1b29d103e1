// Matrix products for linear layers and convolutions. A convolution sums one product per tap, on shifted rows.
#pragma once
#include "amx.h"
#include "norm_activation_rope.h"
#include "thread_pool.h"

// How weights are stored. The first three are converted to float32, as the inputs are. For the last two, the
// inputs are rounded to the weights' type, and the machine multiplies two or four at a time.
enum format { FLOAT32, BFLOAT16, FLOAT16, BFLOAT16_PAIRS, INT8 };

#define PANEL (2 * LANES)               // Outputs computed at once.
#define TILE (REGISTERS == 32 ? 8 : 6)  // Rows computed at once. Their sums, the weights and an input fit the registers.
#define INT8_TILE (REGISTERS == 32 ? 8 : 4)
#define FETCH_AHEAD 8192           // Bytes. The hardware's own prefetcher stops at the end of each page.
#define TASK_WEIGHTS 32768         // Enough to repay a task's overhead, and few enough to balance the threads.
#define STAGED_BYTES (192 * 1024)  // A task's inputs stay in the second-level cache.
#define AMX_STAGED_BYTES (768 * 1024)  // That cache is larger in a CPU with AMX, which needs more rows for each weight.

typedef struct {
    const char *weight;         // [panels][taps][steps][PANEL], where a step is the inputs of one instruction.
    const float *bias, *scale;  // [panels * PANEL]. Only INT8 has a scale.
    long format, inputs, outputs, taps, dilation, padding;
    double slope;  // Of a leaky ReLU on the inputs. 1 is none.
    long gelu;     // Whether a GELU follows the bias.
} layer;

typedef struct {
    const layer *layer;
    const float *x, *const *addends;
    float *out;
    long period, rows;  // Batch items are concatenated with their padding, `period` rows apart: `rows` in total.
    long addend_count, number, row_bytes, rows_per_task, panels_per_task, tasks_across;
} product;

// AMX rounds its sums in another order, so it computes all of a layer's products, even those of one row.
INLINE int uses_amx(const layer *l) { return has_amx && l->format == BFLOAT16_PAIRS; }

INLINE long tile_rows_of(const layer *l) { return uses_amx(l) ? AMX_ROWS : l->format == INT8 ? INT8_TILE : TILE; }

INLINE long step_bytes(enum format format) { return PANEL * (format == BFLOAT16 || format == FLOAT16 ? 2 : 4); }

INLINE long receptive_span(const layer *l) { return (l->taps - 1) * l->dilation; }

INLINE long steps_of(const layer *l, enum format format) {
    return format < BFLOAT16_PAIRS ? l->inputs : ROUND_UP(l->inputs, GROUP) / (format == INT8 ? 4 : 2);
}

INLINE long panel_bytes_of(const layer *l) { return l->taps * steps_of(l, l->format) * step_bytes(l->format); }

INLINE void fetch(lookahead *ahead, enum format format) {
    UNROLLED for (long line = 0; line < step_bytes(format); line += 64) __builtin_prefetch(ahead->at + line, 0, 2);
    ahead->at += ahead->stride;
}

INLINE void add_floats(vec sums[TILE][2], int rows, enum format format, const char *x, long row_bytes, const char *w,
                       long steps, lookahead *ahead) {
    _Pragma("GCC unroll 2") for (const char *end = x + 4 * steps; x < end; x += 4, w += step_bytes(format)) {
        vec weights[2];
        fetch(ahead, format);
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

INLINE void add_int8(vec sums[TILE][2], int rows, const char *x, long row_bytes, const char *w, long steps,
                     lookahead *ahead) {
    for (long first = 0; first < steps; first += GROUP / 4, x += sizeof(int8_group)) {
#define GROUP_OF(r) ((const int8_group *)(x + r * row_bytes))
        ivec whole[TILE][2];
        UNROLLED for (int r = 0; r < rows; r++)
            whole[r][0] = whole[r][1] = (INT8_OFFSET ? GROUP_OF(r)->correction : 0) - (ivec){0};
        _Pragma("GCC unroll 1") for (int k = 0; k < GROUP; k += 4, w += step_bytes(INT8)) {
            ivec weights[2] = {(ivec)load(w), (ivec)load(w + 4 * LANES)};
            fetch(ahead, INT8);
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < 2; v++)
                    whole[r][v] = dot_int8(whole[r][v], weights[v], broadcast_word(GROUP_OF(r)->values + k));
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < 2; v++) sums[r][v] += __builtin_convertvector(whole[r][v], vec) * GROUP_OF(r)->scale;
    }
}

INLINE void sum_tile(const product *p, int rows, enum format format, const char *x, long panel, lookahead ahead,
                     vec result[TILE][2]) {
    const layer *l = p->layer;
    long steps = steps_of(l, format), tap_bytes = steps * step_bytes(format);
    vec sums[TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (long tap = 0; tap < l->taps; tap++, x += l->dilation * p->row_bytes) {
        const char *w = l->weight + (panel * l->taps + tap) * tap_bytes;
        if (format == INT8) add_int8(sums, rows, x, p->row_bytes, w, steps, &ahead);
        else add_floats(sums, rows, format, x, p->row_bytes, w, steps, &ahead);
    }
    UNROLLED for (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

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
#define TILE_OF(n)                                                                                             \
    if (p->layer->format == FLOAT32) sum_tile(p, n, FLOAT32, x, panel, ahead, sums);                           \
    else if (p->layer->format == BFLOAT16) sum_tile(p, n, BFLOAT16, x, panel, ahead, sums);                    \
    else if (READS_FLOAT16 && p->layer->format == FLOAT16) sum_tile(p, n, FLOAT16, x, panel, ahead, sums);     \
    else if (n <= INT8_TILE && p->layer->format == INT8) sum_tile(p, n, INT8, x, panel, ahead, sums);          \
    else if (MULTIPLIES_BFLOAT16) sum_tile(p, n, BFLOAT16_PAIRS, x, panel, ahead, sums)
    FOR_SIZE(rows, TILE, TILE_OF)
}

// `offsets` says where each row lies in the result.
INLINE void store_tile(const product *p, const long *offsets, long rows, long panel, vec sums[][2]) {
    const layer *l = p->layer;
    float *out = p->out;
    for (long v = 0, first = panel * PANEL; v < 2 && first < l->outputs; v++, first += LANES) {
        long count = l->outputs - first, addend_count = p->addend_count, has_gelu = l->gelu;
        vec bias = load(l->bias + first), scale = l->scale ? load(l->scale + first) : splat(1);
        for (long r = 0; r < rows; r++) {
            if (offsets[r] < 0) continue;
            vec sum = sums[r][v] * scale + bias;
            if (has_gelu) sum = gelu(sum);
            for (long i = 0; i < addend_count; i++) sum += load_partial(p->addends[i] + offsets[r] + first, count);
            store_partial(out + offsets[r] + first, sum, count);
        }
    }
}

// A row whose taps reach into the next item has no output, and gets the offset -1.
static void find_offsets(const product *p, long row, long rows, long *offsets) {
    long out_rows = p->period - receptive_span(p->layer);
    for (long r = 0, item = row / p->period, own = row % p->period; r < rows; r++, own++) {
        if (own == p->period) item++, own = 0;
        offsets[r] = own < out_rows ? (item * out_rows + own) * p->layer->outputs : -1;
    }
}

// One row as the tiles read it: after the leaky ReLU, and rounded. With no inputs it is a row of padding.
static void stage_row(const layer *l, const float *x, long inputs, char *to) {
    long format = l->format, end = l->inputs;
    float slope = l->slope;
    for (long first = 0; first < end; first += GROUP) {
        vec group[GROUP / LANES];
        UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
            long at = first + v * LANES;
            vec given = at < inputs ? load_partial(x + at, inputs - at) : splat(0);
            group[v] = given * blend(given < 0.f, splat(slope), splat(1));
            if (format < BFLOAT16_PAIRS) store((float *)to + at, group[v]);
            else if (format == BFLOAT16_PAIRS) store_bfloat16(to + 2 * at, group[v]);
        }
        if (format == INT8) round_group((int8_group *)to + first / GROUP, group);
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

static long matmul_task(const void *job, long task) {
    const product *p = job;
    const layer *l = p->layer;
    long first_row = task / p->tasks_across * p->rows_per_task, rows = MIN(p->rows - first_row, p->rows_per_task);
    long first_panel = task % p->tasks_across * p->panels_per_task;
    long end_panel = MIN(CEIL_DIV(l->outputs, PANEL), first_panel + p->panels_per_task);
    long tiles = CEIL_DIV(rows, tile_rows_of(l)), tile_rows = uses_amx(l) ? AMX_ROWS : CEIL_DIV(rows, tiles);
    long panel_bytes = panel_bytes_of(l), slice = panel_bytes / tiles;
    const char *x = staged_rows(p, first_row, rows);
    if (!x) return 1;
    long offsets[rows];
    find_offsets(p, first_row, rows, offsets);
    if (uses_amx(l)) amx_begin();
    for (long panel = first_panel; panel < end_panel; panel++) {
        // Only the first of several tiles reads from memory. So that it need not wait, each fetches a slice of the next panel.
        const char *next = l->weight + panel * panel_bytes + (tiles > 1 ? panel_bytes : FETCH_AHEAD);
        lookahead ahead = {next, CEIL_DIV(step_bytes(l->format), tiles)};
        for (long row = 0; row < rows; row += tile_rows, ahead.at += slice) {
            vec sums[AMX_ROWS][2];
            long count = MIN(tile_rows, rows - row);
            for (long r = row; r < row + count; r++)
                UNROLLED for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(p->out + offsets[r] + panel * PANEL + i, 1);
            compute_tile(p, count, x + row * p->row_bytes, panel, ahead, sums);
            store_tile(p, offsets + row, count, panel, sums);
        }
    }
    if (uses_amx(l)) amx_end();
    return 0;
}

static product plan_matmul(const layer *l, const float *x, float *out, long items, long x_rows) {
    static atomic_long count;
    long period = x_rows + 2 * l->padding;
    product p = {l, x, NULL, out, period, MAX(0, items * period - receptive_span(l)), .number = ++count};
    long group_bytes = l->format == INT8 ? sizeof(int8_group) : GROUP * (l->format == BFLOAT16_PAIRS ? 2 : 4);
    p.row_bytes = ROUND_UP(CEIL_DIV(l->inputs, GROUP) * group_bytes, 64);
    if (p.row_bytes % 1024 == 0) p.row_bytes += 64;  // Else a tile's rows would evict each other from the cache.
    long staged_rows = (uses_amx(l) ? AMX_STAGED_BYTES : STAGED_BYTES) / p.row_bytes;
    long blocks = CEIL_DIV(MAX(1, p.rows), MIN(256, MAX(4 * TILE, staged_rows)));
    p.rows_per_task = ROUND_UP(CEIL_DIV(MAX(1, p.rows), blocks), uses_amx(l) ? AMX_ROWS : TILE);
    p.panels_per_task = CEIL_DIV(TASK_WEIGHTS, l->taps * l->inputs * PANEL);
    p.tasks_across = CEIL_DIV(l->outputs, PANEL * p.panels_per_task);
    return p;
}

static long task_count(const product *p) { return p->tasks_across * CEIL_DIV(p->rows, p->rows_per_task); }

// x is [items][x_rows][inputs]. `out`, and each of the addends that are added to it, is [items][rows][outputs].
long multiply(const layer *l, const float *x, float *out, long items, long x_rows, const float *const *addends,
              long addend_count) {
    product p = plan_matmul(l, x, out, items, x_rows);
    p.addends = addends, p.addend_count = addend_count;
    return in_parallel(matmul_task, &p, task_count(&p));
}

static long group_task(const void *job, long task) {
    const product *p = job;
    for (; task >= task_count(p); p++) task -= task_count(p);
    return matmul_task(p, task);
}

// Each of `count` layers of one shape, on its own run of rows. `ends` says where each run ends.
long multiply_groups(const layer *layers, const float *x, float *out, const int32_t *ends, long count) {
    product products[count];
    long used = 0, tasks = 0;
    for (long i = 0, start = 0; i < count; start = ends[i++])
        if (ends[i] > start) {
            const layer *l = layers + i;
            products[used] = plan_matmul(l, x + start * l->inputs, out + start * l->outputs, 1, ends[i] - start);
            tasks += task_count(products + used++);
        }
    return in_parallel(group_task, products, tasks);
}
