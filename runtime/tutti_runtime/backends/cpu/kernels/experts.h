// A mixture of experts. Rows are sorted by expert, so that each expert's weights are read once for all of its rows.
#pragma once
#include "matmul.h"

#define MIXED_AT_ONCE 1024  // Rows. It bounds the working memory.
#define MIXING_TASK_ROWS 4

typedef struct {
    const layer *gate_up, *down;  // One of each for every expert.
    long count, per_token, normalized;
} mixture;

// One of a row's experts. `place` is the row's number among the sorted ones.
typedef struct { int32_t expert, place; float weight; } choice;

typedef struct mixing {
    const mixture *mixture;
    const float *x, *logits;
    float *out;
    long rows, hidden, ffn;
    float *sorted, *gate_up, *inner;  // [rows * per_token] rows of hidden, 2 * ffn and ffn values.
    choice *choices;                  // [rows][per_token]
    void (*each)(const struct mixing *, long row);
} mixing;

static void choose_experts(const mixing *s, long row) {
    long count = s->mixture->count, per_token = s->mixture->per_token;
    const float *logits = s->logits + row * count;
    choice *own = s->choices + row * per_token;
    char is_taken[count];
    memset(is_taken, 0, count);
    float total = 0;
    for (long k = 0; k < per_token; k++) {
        long best = -1;  // Even among NaNs, it finds an expert that is not taken.
        for (long i = 0; i < count; i++)
            if (!is_taken[i] && (best < 0 || logits[i] > logits[best] || isnan(logits[i]))) best = i;
        is_taken[best] = 1, own[k].expert = best;
        total += own[k].weight = expf(logits[best] - logits[own->expert]);
    }
    for (long i = 0; i < count && !s->mixture->normalized; i++)
        if (!is_taken[i]) total += expf(logits[i] - logits[own->expert]);
    for (long k = 0; k < per_token; k++) own[k].weight /= total;
}

// `ends` gets where each expert's rows end.
static void sort_choices(choice *choices, long count, int32_t *ends, long experts) {
    memset(ends, 0, experts * sizeof *ends);
    for (choice *c = choices; c < choices + count; c++) c->place = ends[c->expert]++;
    for (long i = 1; i < experts; i++) ends[i] += ends[i - 1];
    for (choice *c = choices; c < choices + count; c++) c->place += c->expert ? ends[c->expert - 1] : 0;
}

static void copy_to_experts(const mixing *s, long row) {
    const choice *own = s->choices + row * s->mixture->per_token;
    for (long k = 0; k < s->mixture->per_token; k++)
        memcpy(s->sorted + own[k].place * s->hidden, s->x + row * s->hidden, s->hidden * sizeof(float));
}

static void activate(const mixing *s, long row) {
    long at = row * s->mixture->per_token * s->ffn;
    swiglu(s->gate_up + 2 * at, s->inner + at, s->mixture->per_token, s->ffn);
}

static void sum_experts(const mixing *s, long row) {
    const choice *own = s->choices + row * s->mixture->per_token;
    for (long i = 0; i < s->hidden; i += LANES) {
        vec sum = {0};
        for (long k = 0; k < s->mixture->per_token; k++)
            sum += own[k].weight * load_partial(s->sorted + own[k].place * s->hidden + i, s->hidden - i);
        store_partial(s->out + row * s->hidden + i, sum, s->hidden - i);
    }
}

static long mixing_task(const void *job, long task) {
    const mixing *s = job;
    for (long row = task * MIXING_TASK_ROWS; row < MIN(s->rows, (task + 1) * MIXING_TASK_ROWS); row++) s->each(s, row);
    return 0;
}

static void for_each_row(mixing *s, void (*each)(const mixing *, long)) {
    s->each = each;
    in_parallel(mixing_task, s, CEIL_DIV(s->rows, MIXING_TASK_ROWS));
}

static long mix_rows(const mixture *m, const float *x, const float *logits, float *out, long rows) {
    mixing s = {m, x, logits, out, rows, m->down->outputs, m->down->inputs};
    long chosen = rows * m->per_token;
    s.sorted = scratch_memory(FOR_EXPERTS, chosen * ((s.hidden + 3 * s.ffn) * sizeof(float) + sizeof(choice)));
    if (!s.sorted) return 1;
    s.gate_up = s.sorted + chosen * s.hidden, s.inner = s.gate_up + chosen * 2 * s.ffn;
    s.choices = (choice *)(s.inner + chosen * s.ffn);
    int32_t ends[m->count];
    for_each_row(&s, choose_experts);
    sort_choices(s.choices, chosen, ends, m->count);
    for_each_row(&s, copy_to_experts);
    if (multiply_groups(m->gate_up, s.sorted, s.gate_up, ends, m->count)) return 1;
    for_each_row(&s, activate);
    if (multiply_groups(m->down, s.inner, s.sorted, ends, m->count)) return 1;
    for_each_row(&s, sum_experts);
    return 0;
}

// x and `out` are [rows][hidden], and the router's `logits` are [rows][experts].
long mix_experts(const mixture *m, const float *x, const float *logits, float *out, long rows) {
    for (long row = 0, hidden = m->down->outputs; row < rows; row += MIXED_AT_ONCE)
        if (mix_rows(m, x + row * hidden, logits + row * m->count, out + row * hidden, MIN(MIXED_AT_ONCE, rows - row))) return 1;
    return 0;
}
