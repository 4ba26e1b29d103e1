// The CPU's kernels. Values are float32; weights keep the smallest type that they can.
//
// Every output is summed in one fixed order, whatever else is in the batch and however many threads run.
// So a row's result is bit-identical alone, in a batch, in chunks, and after a cache hit.
#include "amx_attention.h"
#include "attention.h"
#include "cross_blocks.h"
#include "experts.h"
#include "int16_convolution.h"
#include "matmul.h"
#include "norm_activation_rope.h"
#include "quantized_packing.h"
#include "snake.h"

long panel_width(void) { return PANEL; }
long reads_float16(void) { return READS_FLOAT16; }
long multiplies_bfloat16(void) { return MULTIPLIES_BFLOAT16; }
long multiplies_tiles(void) { return has_amx; }
long emulates_int8(void) { return EMULATES_INT8; }
long limits_int8_pairs(void) { return limits_pairs(level_offset(8)); }

// Whole decoder blocks. In Python, the calls between their matmuls would take as long as a small model's step.

#define MAX_TASK_ROWS 16

typedef struct {
    const layer *qkv, *out, *gate_up, *down;
    // In a block with experts, the MLP above is their shared expert, or NULL.
    const mixture *experts;
    const layer *router, *shared_gate;
    const float *attention_norm, *mlp_norm, *q_norm, *k_norm;
    long heads, kv_heads, packed_bf16;
    double eps;
} block;

typedef struct {
    const block *block;
    const float *x, *residual, *cos, *sin;
    float *sum, *in, *out, *cache;  // Each layer reads `in` and writes `out`.
    const int64_t *slots;
    float *result, *gates;
    long rows, task_rows, hidden, size;
} step;

static long rows_from(const step *s, long task) { return MIN(s->task_rows, s->rows - task * s->task_rows); }

static long before_attention(const void *job, long task) {
    const step *s = job;
    long at = task * s->task_rows * s->hidden;
    rms_norm(s->x + at, s->residual + at, s->sum + at, s->in + at, s->block->attention_norm, rows_from(s, task),
             s->hidden, s->block->eps);
    return 0;
}

static long rotate_and_cache(const void *job, long task) {
    const step *s = job;
    const block *b = s->block;
    long first = task * s->task_rows, rows = rows_from(s, task), width = b->qkv->outputs, size = s->size;
    float *q = s->out + first * width, *k = q + b->heads * size, *v = k + b->kv_heads * size;
    for (long at = 0; b->q_norm && at < rows * width; at += width) {
        rms_norm(q + at, NULL, NULL, q + at, b->q_norm, b->heads, size, b->eps);
        rms_norm(k + at, NULL, NULL, k + at, b->k_norm, b->kv_heads, size, b->eps);
    }
    rotate(q, width, s->cos + first * size, s->sin + first * size, rows, b->heads + b->kv_heads, size);
    write_kv(s->cache, k, width, v, width, s->slots + first, rows, b->kv_heads, size, b->packed_bf16);
    return 0;
}

static long before_mlp(const void *job, long task) {
    const step *s = job;
    long at = task * s->task_rows * s->hidden;
    rms_norm(s->out + at, s->sum + at, s->sum + at, s->in + at, s->block->mlp_norm, rows_from(s, task), s->hidden,
             s->block->eps);
    return 0;
}

static long inside_mlp(const void *job, long task) {
    const step *s = job;
    long width = s->block->down->inputs, at = task * s->task_rows * width;
    swiglu(s->out + 2 * at, s->in + at, rows_from(s, task), width);
    return 0;
}

static long add_shared_expert(const void *job, long task) {
    const step *s = job;
    for (long row = task * s->task_rows; row < task * s->task_rows + rows_from(s, task); row++) {
        float share = 1 / (1 + expf(-s->gates[row]));
        for (long i = row * s->hidden; i < (row + 1) * s->hidden; i++) s->result[i] += share * s->out[i];
    }
    return 0;
}

static long multiply_prefetching(const layer *next, const layer *l, const float *x, float *out, long rows) {
    if (next && next->format == JOINED) next = next->parts;
    if (next) hint_next_read(next->weight, panel_count(next), panel_bytes_of(next));
    return multiply(l, x, out, 1, rows, NULL, 0);
}

static long for_all_rows(task_fn run, const step *s) { return in_parallel(run, s, CEIL_DIV(s->rows, s->task_rows)); }

static long run_mlp(const step *s, const layer *next, float *to) {
    const block *b = s->block;
    return multiply_prefetching(b->down, b->gate_up, s->in, s->out, s->rows)
           || for_all_rows(inside_mlp, s)
           || multiply_prefetching(next, b->down, s->in, to, s->rows);
}

static long run_experts(const step *s, const layer *next) {
    const block *b = s->block;
    if (multiply_prefetching(NULL, b->router, s->in, s->out, s->rows) || mix_experts(b->experts, s->in, s->out, s->result, s->rows))
        return 1;
    return b->gate_up && (multiply_prefetching(b->gate_up, b->shared_gate, s->in, s->gates, s->rows)
                          || run_mlp(s, next, s->out)
                          || for_all_rows(add_shared_expert, s));
}

// The most values that a row has in any of the block's layers.
static long widest_row(const block *b) {
    long mlp = MAX(b->gate_up ? b->gate_up->outputs : 0, b->router ? b->router->outputs : 0);
    return MAX(mlp, MAX(b->qkv->inputs, b->qkv->outputs));
}

// `result` gets the last block's x [rows][hidden], and then its residual.
// With no runs, it only fills the first block's KV cache.
long run_blocks(const block *blocks, float *const *caches, long count, const float *x, const float *residual,
                float *result, const float *cos, const float *sin, const int64_t *slots, const int64_t *tables,
                long table_width, const int64_t *runs, long run_count, long rows) {
    long hidden = blocks->qkv->inputs, failed = 0;
    step s = {NULL, x, residual, cos, sin, result + rows * hidden, .slots = slots, .result = result, .rows = rows, .hidden = hidden};
    s.task_rows = MAX(2, MIN(MAX_TASK_ROWS, CEIL_DIV(rows, pool.workers + 1)));
    for (const block *b = blocks; b < blocks + count && !failed; b++, s.x = result, s.residual = s.sum) {
        const layer *next = b + 1 < blocks + count ? b[1].qkv : NULL;
        long half = ROUND_UP(rows * widest_row(b), 16);
        if (!(s.in = scratch_memory(FOR_CALLER, (2 * half + rows) * sizeof(float)))) return 1;
        s.block = b, s.out = s.in + half, s.gates = s.out + half, s.cache = *caches++, s.size = b->out->inputs / b->heads;
        failed = for_all_rows(before_attention, &s)
                 || multiply_prefetching(b->out, b->qkv, s.in, s.out, rows)
                 || for_all_rows(rotate_and_cache, &s);
        if (!run_count) break;
        failed = failed
                 || attend(s.cache, s.out, b->qkv->outputs, s.in, tables, table_width, runs, run_count, b->heads,
                           b->kv_heads, s.size, b->packed_bf16)
                 || multiply_prefetching(b->experts ? b->router : b->gate_up, b->out, s.in, s.out, rows)
                 || for_all_rows(before_mlp, &s)
                 || (b->experts ? run_experts(&s, next) : run_mlp(&s, next, result));
    }
    return failed;
}

#include "predictor.h"
#include "text_step.h"
