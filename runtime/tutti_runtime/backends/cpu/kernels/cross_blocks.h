// The blocks of a decoder that attends to an encoder, as Whisper's does, for several texts in one step.
#pragma once
#include "encoder_attention.h"
#include "matmul.h"

#define GELU_TASK_VALUES 8192

typedef struct { const layer *in, *out; const float *norm_weight, *norm_bias; } sublayer;
typedef struct { sublayer attention, cross_attention, mlp; } cross_block;

// One text's part in a step: `count` new rows for each of its first `beams` beams.
typedef struct {
    float *cache;             // [blocks][keys, values, cross-attention's queries][all_beams][heads][room][size]
    const packed_keys *keys;  // For each block.
    long all_beams, room, length, beams, count, first_row;
} text;

typedef struct { const text *texts; const float *in; float *out; long block, heads, size; } cross_step;

INLINE float *cached(const cross_step *s, const text *t, long plane, long beam, long head) {
    return t->cache + (((s->block * 3 + plane) * t->all_beams + beam) * s->heads + head) * t->room * s->size;
}

INLINE void attend_to_text(const float *q, const float *keys, const float *values, long seen, long size, float *out) {
    float scores[ROUND_UP(seen, LANES)], top = -INFINITY, scale = 1 / sqrtf(size);
    for (long key = 0; key < seen; key++) {
        vec sum = {0};
        for (long d = 0; d < size; d += LANES) sum += load_partial(q + d, size - d) * load_partial(keys + key * size + d, size - d);
        scores[key] = sum_lanes(sum) * scale, top = MAX(top, scores[key]);
    }
    for (long key = seen; key % LANES; key++) scores[key] = -INFINITY;
    vec total = {0};
    for (long key = 0; key < seen; key += LANES) store(scores + key, vec_exp(load(scores + key) - top)), total += load(scores + key);
    for (long d = 0; d < size; d += 4 * LANES) {
        vec sums[4] = {0};
        for (long key = 0; key < seen; key++)
            UNROLLED for (int v = 0; v < 4; v++) sums[v] += scores[key] * load_partial(values + key * size + d + v * LANES, size - d - v * LANES);
        UNROLLED for (int v = 0; v < 4; v++) store_partial(out + d + v * LANES, sums[v] / sum_lanes(total), size - d - v * LANES);
    }
}

static long text_attention_task(const void *job, long task) {
    const cross_step *s = job;
    const text *t = s->texts + task / s->heads;
    long head = task % s->heads, size = s->size, width = s->heads * size;
    for (long i = 0; i < t->beams * t->count; i++) {
        long row = t->first_row + i, at = t->length + i % t->count;
        const float *q = s->in + 3 * row * width + head * size;
        float *keys = cached(s, t, 0, i / t->count, head), *values = cached(s, t, 1, i / t->count, head);
        memcpy(keys + at * size, q + width, size * sizeof(float));
        memcpy(values + at * size, q + 2 * width, size * sizeof(float));
        // All of OpenAI's sizes have heads of 64, and a constant lets the compiler unroll.
        if (size == 64) attend_to_text(q, keys, values, at + 1, 64, s->out + row * width + head * size);
        else attend_to_text(q, keys, values, at + 1, size, s->out + row * width + head * size);
    }
    return 0;
}

static long cross_attention_task(const void *job, long task) {
    const cross_step *s = job;
    const text *t = s->texts + task / s->heads;
    long head = task % s->heads, size = s->size, width = s->heads * size, first = t->first_row * width + head * size;
    for (long i = 0; i < t->beams * t->count; i++)
        memcpy(cached(s, t, 2, i / t->count, head) + (t->length + i % t->count) * size, s->in + first + i * width, size * sizeof(float));
    return attend_head(t->keys + s->block, head, s->in + first, width, s->out + first, t->beams * t->count);
}

// The exact form, with Abramowitz and Stegun's erfc (7.1.26), which is within 1.5e-7.
INLINE vec exact_gelu(vec x) {
    vec t = 1 / (1 + 0.231641888f * vec_abs(x));
    vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    vec tail = 0.5f * series * vec_exp(-0.5f * x * x);
    return x * blend(x > 0.f, 1 - tail, tail);
}

typedef struct { const float *in; float *out; long count; } activation;

static long gelu_task(const void *job, long task) {
    const activation *a = job;
    for (long i = task * GELU_TASK_VALUES, end = MIN(a->count, i + GELU_TASK_VALUES); i < end; i += LANES)
        store_partial(a->out + i, exact_gelu(load_partial(a->in + i, end - i)), end - i);
    return 0;
}

// x is [rows][width], and gets the result.
long run_cross_blocks(const cross_block *blocks, long count, const text *texts, long text_count, float *x, long rows, long heads,
                      double eps) {
    long width = blocks->attention.in->inputs, part = ROUND_UP(rows * MAX(3 * width, blocks->mlp.in->outputs), 16);
    float *wide = scratch_memory(FOR_CALLER, (2 * part + rows * width) * sizeof(float));
    if (!wide) return 1;
    float *mixed = wide + part, *sum = mixed + part;
    cross_step s = {texts, wide, mixed, 0, heads, width / heads};
    for (; s.block < count; s.block++) {
        const cross_block *b = blocks + s.block;
        const sublayer *parts[] = {&b->attention, &b->cross_attention, &b->mlp};
        for (int i = 0; i < 3; i++) {
            activation inner = {wide, mixed, rows * parts[i]->in->outputs};
            layer_norm(x, parts[i]->norm_weight, parts[i]->norm_bias, mixed, rows, width, eps);
            hint_next_read(parts[i]->out->weight, panel_count(parts[i]->out), panel_bytes_of(parts[i]->out));
            if (multiply(parts[i]->in, mixed, wide, 1, rows, NULL, 0)
                || (i < 2 ? in_parallel(i ? cross_attention_task : text_attention_task, &s, text_count * heads)
                          : in_parallel(gelu_task, &inner, CEIL_DIV(inner.count, GELU_TASK_VALUES))))
                return 1;
            const layer *next = i < 2 ? parts[i + 1]->in : blocks[(s.block + 1) % count].attention.in;
            hint_next_read(next->weight, panel_count(next), panel_bytes_of(next));
            if (multiply(parts[i]->out, mixed, sum, 1, rows, (const float *[]){x}, 1)) return 1;
            memcpy(x, sum, rows * width * sizeof(float));
        }
    }
    return 0;
}
