// Splits matrix products into tasks for the threads.
#pragma once
#include "float_matmul.h"
#include "integer_matmul.h"
#include "widened_matmul.h"

#define TASK_WEIGHTS 32768             // Enough to repay a task's overhead, and few enough to balance the threads.
#define TASK_INPUTS 4096               // The same for a task that rounds inputs.
#define TASKS_PER_THREAD 3             // Enough that the last ones leave few threads idle for long.
#define LEAST_TASK_ROWS (4 * TILE)     // Enough to repay reading the weights again.
#define STAGED_BYTES (192 * 1024)      // A task's inputs stay in the second-level cache.
#define AMX_STAGED_BYTES (768 * 1024)  // That cache is larger in a CPU with AMX, which needs more rows for each weight.

static long panel_bytes_of(const layer *l) { return l->format < INTEGERS ? float_panel_bytes(l) : quantized_panel_bytes(l); }
long weight_bytes(const layer *l) { return panel_count(l) * panel_bytes_of(l); }

static void plan_staging(product *p) {
    const layer *l = p->layer;
    p->tile_rows = integer_tile_rows(p);
    p->tile_bytes = staged_tile_bytes(l, p->tile_rows), p->row_bytes = p->tile_bytes / p->tile_rows;
    // One task sums all of a group's inputs.
    p->inputs_per_staging = ROUND_UP(TASK_INPUTS / p->tile_rows, l->has_offsets ? l->group : l->piece);
}

// Rows are split so that a task's inputs stay in the cache, and further if the panels are too few for the threads.
static long row_blocks(const product *p) {
    int is_amx = p->layer->format == INTEGERS ? is_on_amx(p) : uses_amx(p->layer);
    long cached_rows = (is_amx ? AMX_STAGED_BYTES : STAGED_BYTES) / p->row_bytes;
    long for_cache = CEIL_DIV(p->rows, MIN(256, MAX(LEAST_TASK_ROWS, cached_rows)));
    long for_threads = MIN(p->rows / LEAST_TASK_ROWS, CEIL_DIV(TASKS_PER_THREAD * (pool.workers + 1), p->tasks_across));
    return MAX(for_cache, for_threads);
}

// Whether its rows are so few that reading the weights sets its speed.
static int reads_streams(const product *p) {
    if (p->layer->format == INTEGERS) return p->rows <= p->tile_rows;
    return p->layer->format < INTEGERS && p->rows <= STREAMED_ROWS && !uses_amx(p->layer);
}

// It has at least one row.
static product plan_matmul(const layer *l, const float *x, float *out, long width, long items, long x_rows) {
    static atomic_long count;
    long period = x_rows + 2 * l->padding;
    product p = {l, x, NULL, out, width, period, items * period - receptive_span(l), .number = ++count};
    if (l->format == INTEGERS) plan_staging(&p);
    else p.tile_rows = tile_rows_of(l), p.row_bytes = staged_row_bytes(l);
    p.panels_per_task = CEIL_DIV(TASK_WEIGHTS, l->taps * l->inputs * PANEL);
    p.tasks_across = CEIL_DIV(l->outputs, PANEL * p.panels_per_task);
    p.rows_per_task = ROUND_UP(CEIL_DIV(p.rows, row_blocks(&p)), p.tile_rows);
    if (reads_streams(&p)) {
        long shares = MIN(pool.workers + 1, p.tasks_across);
        p.tasks_per_share = CEIL_DIV(panel_count(l), STREAMS * shares), p.tasks_across = shares * p.tasks_per_share;
    }
    return p;
}

static region region_of(const product *p, long task) {
    long panels = panel_count(p->layer), step = p->tasks_per_share;
    if (step) {  // A share's next task goes on with each of its streams.
        long share = task / step, shares = p->tasks_across / step;
        return (region){0, p->rows, panels * share / shares + task % step, panels * (share + 1) / shares, step};
    }
    long first_row = task / p->tasks_across * p->rows_per_task, first_panel = task % p->tasks_across * p->panels_per_task;
    return (region){first_row, MIN(p->rows - first_row, p->rows_per_task), first_panel, MIN(panels, first_panel + p->panels_per_task), 1};
}

static long matmul_task(const product *p, long task) {
    region own = region_of(p, task);
    long offsets[own.rows], format = p->layer->format;
    if (own.first_panel >= own.end_panel) return 0;
    find_offsets(p, own.first_row, own.rows, offsets);
    return (format < INTEGERS ? multiply_floats : format == INTEGERS ? multiply_integers : multiply_widened)(p, own, offsets);
}

// The tasks of several products, as one job. `ends` says where those of each product end.
typedef struct { long (*run)(const product *, long task); const product *products; const long *ends; } product_job;

static long product_task(const void *job, long task) {
    const product_job *j = job;
    long i = 0;
    while (task >= j->ends[i]) i++;
    return j->run(j->products + i, task - (i ? j->ends[i - 1] : 0));
}

static long run_products(product *products, long count) {
    long staging_ends[count + 1], ends[count + 1], staging_tasks = 0, tasks = 0, bytes = 0;
    for (const product *p = products; p < products + count; p++) {
        staging_ends[p - products] = staging_tasks += p->tile_bytes ? staged_tiles(p) * stagings_per_tile(p) : 0;
        ends[p - products] = tasks += p->tasks_across * CEIL_DIV(p->rows, p->rows_per_task);
        bytes += staged_tiles(p) * p->tile_bytes;
    }
    char *staged = scratch_memory(FOR_STAGING, bytes);
    if (bytes && !staged) return 1;
    for (product *p = products; p < products + count; p++) p->staged = staged, staged += staged_tiles(p) * p->tile_bytes;
    return in_parallel(product_task, &(product_job){staging_task, products, staging_ends}, staging_tasks)
           || in_parallel(product_task, &(product_job){matmul_task, products, ends}, tasks);
}

// x is [items][x_rows][inputs]. `out`, and each of the addends that are added to it, is [items][rows][outputs].
long multiply(const layer *l, const float *x, float *out, long items, long x_rows, const float *const *addends,
              long addend_count) {
    const layer *parts = l->format == JOINED ? l->parts : l;
    long count = l->format == JOINED ? l->part_count : 1;
    if (!l->outputs || items * (x_rows + 2 * l->padding) <= receptive_span(parts)) return 0;
    product products[count];
    const float *shifted[count][addend_count + 1];
    for (long i = 0, first = 0; i < count; first += parts[i++].outputs) {
        for (long a = 0; a < addend_count; a++) shifted[i][a] = addends[a] + first;
        products[i] = plan_matmul(parts + i, x, out + first, l->outputs, items, x_rows);
        products[i].addends = shifted[i], products[i].addend_count = addend_count;
    }
    return run_products(products, count);
}

// Each of `count` layers of one shape, on its own run of rows. `ends` says where each run ends.
long multiply_groups(const layer *layers, const float *x, float *out, const int32_t *ends, long count) {
    product products[count];
    long used = 0;
    for (long i = 0, start = 0; i < count; start = ends[i++]) {
        const layer *l = layers + i;
        if (ends[i] > start)
            products[used++] = plan_matmul(l, x + start * l->inputs, out + start * l->outputs, l->outputs, 1, ends[i] - start);
    }
    return run_products(products, used);
}
