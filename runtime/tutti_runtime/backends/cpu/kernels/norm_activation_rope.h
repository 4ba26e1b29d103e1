// Norms, activations and rotary embeddings. Each row is computed independently.
#pragma once
#include "simd.h"
#include "thread_pool.h"

// out = norm(x + residual) * weight, and sum = x + residual. Without a residual, out = norm(x) * weight.
void rms_norm(const float *x, const float *residual, float *sum, float *out, const float *weight, long rows,
              long width, double eps) {
    for (long at = 0; at < rows * width; at += width) {
        if (residual)
            for (long i = at; i < at + width; i++) sum[i] = x[i] + residual[i];
        const float *row = (residual ? sum : x) + at;
        vec squares = {0};
        for (long i = 0; i < width; i += LANES) squares += load_partial(row + i, width - i) * load_partial(row + i, width - i);
        float scale = 1 / sqrtf(sum_lanes(squares) / width + (float)eps);
        for (long i = 0; i < width; i++) out[at + i] = row[i] * scale * weight[i];
    }
}

#define NORM_TASK_ROWS 64

typedef struct { const float *x, *weight, *bias; float *out; long rows, width; double eps; } normalization;

static long layer_norm_task(const void *job, long task) {
    const normalization *n = job;
    long width = n->width;
    for (long row = task * NORM_TASK_ROWS; row < MIN(n->rows, (task + 1) * NORM_TASK_ROWS); row++) {
        const float *x = n->x + row * width;
        float *out = n->out + row * width;
        vec sum = {0};
        for (long i = 0; i < width; i += LANES) sum += load_partial(x + i, width - i);
        float mean = sum_lanes(sum) / width;
        for (long i = 0; i < width; i++) out[i] = x[i] - mean;
        rms_norm(out, NULL, NULL, out, n->weight, 1, width, n->eps);
        for (long i = 0; i < width; i++) out[i] += n->bias[i];
    }
    return 0;
}

void layer_norm(const float *x, const float *weight, const float *bias, float *out, long rows, long width, double eps) {
    in_parallel(layer_norm_task, &(normalization){x, weight, bias, out, rows, width, eps}, CEIL_DIV(rows, NORM_TASK_ROWS));
}

// The tanh form, since (1 + tanh(u)) / 2 is the sigmoid of 2u.
INLINE vec gelu(vec x) { return x / (1 + vec_exp(x * (-1.59576912f - 0.0713548163f * x * x))); }

void swiglu(const float *gate_up, float *out, long rows, long width) {
    for (long row = 0; row < rows; row++, gate_up += 2 * width, out += width)
        for (long i = 0; i < width; i += LANES) {
            vec gate = load_partial(gate_up + i, width - i), up = load_partial(gate_up + width + i, width - i);
            store_partial(out + i, gate / (1 + vec_exp(-gate)) * up, width - i);
        }
}

void elu(const float *x, float *out, long count) {
    for (long i = 0; i < count; i += LANES) {
        vec v = load_partial(x + i, count - i);
        store_partial(out + i, blend(v > 0.f, v, vec_exp(v) - 1), count - i);
    }
}

// In place, on x [rows][heads][size] whose rows lie `stride` apart.
void rotate(float *x, long stride, const float *cos, const float *sin, long rows, long heads, long size) {
    long half = size / 2;
    for (long row = 0; row < rows; row++, x += stride, cos += size, sin += size)
        for (float *head = x; head < x + heads * size; head += size)
            for (long i = 0; i < half; i += LANES) {
                vec a = load_partial(head + i, half - i), b = load_partial(head + half + i, half - i);
                vec c = load_partial(cos + i, half - i), s = load_partial(sin + i, half - i);
                store_partial(head + i, a * c - b * s, half - i);
                store_partial(head + half + i, b * c + a * s, half - i);
            }
}
