// A language model's decode step, from token ids to logits. It follows `run_blocks`, in kernels.c.
#pragma once
#include "stored_weight.h"

#define RUN_ROWS 12  // As in native_backend.py.

typedef struct {
    const block *blocks;
    float *const *caches;
    const float *norm;
    const layer *head;
    float *logits;
    const void *table;  // The embeddings, as `embed` takes them.
    long table_format, block_count;
} text_model;

typedef struct {
    int64_t token, position;
    int64_t table;        // Where its sequence's block table begins in `tables`.
    const float *angles;  // The cos of its position, and then the sin.
} text_row;

// Each token is within the table. A row that continues the row before it, as a drafted one does, shares its run.
long run_text_step(const text_model *m, const text_row *given, const int64_t *tables, long rows) {
    long hidden = m->blocks->qkv->inputs, size = m->blocks->out->inputs / m->blocks->heads, run_count = 0;
    float *x = calloc(rows * (4 * hidden + 2 * size), sizeof(float));
    if (!x) return 1;
    float *zeros = x + rows * hidden, *result = zeros + rows * hidden, *residual = result + rows * hidden;
    float *cos = residual + rows * hidden, *sin = cos + rows * size;
    int64_t slots[rows], runs[rows][4];
    for (long i = 0; i < rows; i++) {
        const text_row *row = given + i;
        embed(m->table, m->table_format, row->token, hidden, x + i * hidden);
        memcpy(cos + i * size, row->angles, size * sizeof(float));
        memcpy(sin + i * size, row->angles + size, size * sizeof(float));
        slots[i] = tables[row->table + row->position / BLOCK] * BLOCK + row->position % BLOCK;
        int continues = i && row->table == row[-1].table && row->position == row[-1].position + 1;
        if (continues && runs[run_count - 1][2] < RUN_ROWS) runs[run_count - 1][2]++;
        else memcpy(runs[run_count++], (int64_t[]){row->table, i, 1, row->position + 1}, sizeof *runs);
    }
    long failed = run_blocks(m->blocks, m->caches, m->block_count, x, zeros, result, cos, sin, slots, tables, 1, *runs, run_count, rows);
    if (!failed) {
        rms_norm(result, residual, residual, result, m->norm, rows, hidden, m->blocks->eps);
        failed = multiply_prefetching(m->blocks->qkv, m->head, result, m->logits, rows);
    }
    free(x);
    return failed;
}
