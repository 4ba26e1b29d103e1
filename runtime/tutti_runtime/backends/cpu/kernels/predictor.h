// A code predictor: a small decoder that samples a codec frame's codes one after another, each from its own head.
// It follows `run_blocks`, in kernels.c. Python between its many short passes would take a fifth of the time.
#pragma once
#include "sampling.h"
#include "stored_weight.h"

typedef struct {
    const block *blocks;
    const layer *const *heads;
    const float *norm, *cos, *sin;  // The angles are [positions][size].
    const void *table;              // The embeddings, as `embed` takes them.
    const int64_t *starts;          // For each pass, the table's row for the code 0.
    long block_count, passes, table_format, top_k;
} predictor;

// Runs the blocks on x, which has `rows` rows for each of `count` positions. Each row owns a run of the cache's blocks.
static long run_pass(const predictor *p, float *const *caches, const float *x, float *result, long position, long count, long rows) {
    long hidden = p->blocks->qkv->inputs, size = p->blocks->out->inputs / p->blocks->heads;
    long all = count * rows, each = CEIL_DIV(p->passes + 1, BLOCK);
    float *cos = result + 2 * all * hidden, *sin = cos + all * size, *zeros = sin + all * size;
    int64_t slots[all], tables[rows * each], runs[all][4];
    for (long i = 0; i < rows * each; i++) tables[i] = i;
    for (long i = 0; i < all; i++) {
        long row = i % rows, at = position + i / rows;
        slots[i] = row * each * BLOCK + at;
        runs[i][0] = row, runs[i][1] = i, runs[i][2] = 1, runs[i][3] = at + 1;
        memcpy(cos + i * size, p->cos + at * size, size * sizeof(float));
        memcpy(sin + i * size, p->sin + at * size, size * sizeof(float));
    }
    memset(zeros, 0, all * hidden * sizeof(float));
    return run_blocks(p->blocks, caches, p->block_count, x, zeros, result, cos, sin, slots, tables, each, *runs, all, all);
}

// The first pass reads `states` [rows][hidden] and then the `first` codes. `noise` is [rows][passes][2][side], and
// `codes` gets [rows][passes]. `logits` gets [passes][rows][codes in a codebook], unless it is NULL.
long predict_codes(const predictor *p, float *const *caches, const float *states, const int64_t *first, const float *top_p,
                   const float *noise, int64_t *codes, float *logits, long side, long rows) {
    long hidden = p->blocks->qkv->inputs, size = p->blocks->out->inputs / p->blocks->heads, width = p->heads[0]->outputs;
    float *x = malloc(rows * (8 * hidden + 4 * size + width) * sizeof(float));
    if (!x) return 1;
    float *embedded = x + rows * hidden, *scores = embedded + rows * hidden, *result = scores + rows * width;
    memcpy(x, states, rows * hidden * sizeof(float));
    long failed = 0;
    for (long pass = 0; pass < p->passes && !failed; pass++) {
        for (long row = 0; row < rows; row++) {
            long code = pass ? codes[row * p->passes + pass - 1] : first[row];
            embed(p->table, p->table_format, p->starts[pass] + code, hidden, embedded + row * hidden);
        }
        long positions = pass ? 1 : 2;
        if ((failed = run_pass(p, caches, pass ? embedded : x, result, pass ? pass + 1 : 0, positions, rows))) break;
        float *last = result + (positions - 1) * rows * hidden, *residual = last + positions * rows * hidden;
        rms_norm(last, residual, residual, last, p->norm, rows, hidden, p->blocks->eps);
        failed = multiply_prefetching(p->blocks->qkv, p->heads[pass], last, scores, rows);
        if (logits) memcpy(logits + pass * rows * width, scores, rows * width * sizeof(float));
        for (long row = 0, at = pass; row < rows && !failed; row++, at += p->passes) {
            long code = sample_id(scores + row * width, width, 1, p->top_k, top_p[row], noise + at * 2 * side, side);
            codes[at] = MAX(code, 0), failed = code < -1;  // A valid id, even for NaN.
        }
    }
    free(x);
    return failed;
}
