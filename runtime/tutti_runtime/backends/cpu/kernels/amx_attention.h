// An encoder's attention on AMX: no mask and no cache. Keys and values are packed as a linear layer's weights are.
#pragma once
#include "amx.h"
#include "thread_pool.h"

#if COMPILES_AMX
#define AMX_TASK_QUERIES (4 * AMX_ROWS)

typedef struct {
    const float *q, *k, *v;  // [items * rows][heads][size], with their rows a stride apart.
    long q_stride, k_stride, v_stride;
    float *out;
    long queries, keys, heads, size;
    long padded_keys, padded_size;
    // For each item and head: keys [padded_keys / 32][padded_size / 2][32][2], and then values
    // [padded_size / 32][padded_keys / 2][32][2].
    uint32_t *packed;
} encoder_attention;

// 32 values of a row in bfloat16, with zeros past its `count`.
INLINE __m512i rounded_row(const float *row, long count, float scale) {
    return (__m512i)_mm512_cvtne2ps_pbh(load_partial(row + 16, count - 16) * scale, load_partial(row, count) * scale);
}

static long pack_head(const void *job, long task) {
    const encoder_attention *a = job;
    long first = task / a->heads * a->keys, offset = task % a->heads * a->size;
    uint32_t *keys = a->packed + task * a->padded_keys * a->padded_size, *values = keys + a->padded_keys * a->padded_size / 2;
    const ivec down_a_column = (ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * AMX_ROWS;
    for (long pair = 0; pair < a->padded_keys; pair += 2)
        for (long d = 0; d < a->padded_size; d += 32) {
            __m512i rows[2];
            UNROLLED for (long key = pair; key < pair + 2; key++) {
                long count = key < a->keys ? a->size - d : 0;
                uint32_t *to = keys + (key / 32 * a->padded_size + d) * 16 + key % 32;
                __m512i row = rounded_row(a->k + (first + key) * a->k_stride + offset + d, count, 1);
                _mm512_i32scatter_epi32(to, (__m512i)down_a_column, row, 4);
                rows[key - pair] = rounded_row(a->v + (first + key) * a->v_stride + offset + d, count, 1);
            }
            uint32_t *to = values + (d / 32 * a->padded_keys + pair) * 16;
#define HALF(row, half) _mm512_cvtepu16_epi32(_mm512_extracti64x4_epi64(rows[row], half))
            _mm512_storeu_si512(to, HALF(0, 0) | _mm512_slli_epi32(HALF(1, 0), 16));
            _mm512_storeu_si512(to + 16, HALF(0, 1) | _mm512_slli_epi32(HALF(1, 1), 16));
        }
    return 0;
}

// 2^x for x <= 0, within 1e-4 of its size. That is well below the rounding to bfloat16 that follows.
INLINE vec rough_exp2(vec x) {
    x = vec_max(splat(-120.f), x);  // In this order a NaN stays NaN.
    vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(((0.0780f * fraction + 0.2261f) * fraction + 0.6958f) * fraction + 0.99993f, x);
}

// Replaces scores, in powers of 2, with the softmax's numerators in bfloat16. Returns their sum.
INLINE float round_numerators(float *scores, long keys, long padded_keys) {
    for (long i = keys; i < padded_keys; i++) scores[i] = -INFINITY;
    vec highest[2] = {load(scores), load(scores + 16)}, sum = {0};
    for (long i = 32; i < padded_keys; i += 32)
        UNROLLED for (int v = 0; v < 2; v++) highest[v] = vec_max(load(scores + i + 16 * v), highest[v]);
    float top = max_lanes(vec_max(highest[0], highest[1]));
    for (long i = 0; i < padded_keys; i += 32) {
        vec low = rough_exp2(load(scores + i) - top), high = rough_exp2(load(scores + i + 16) - top);
        store(scores + i / 2, (vec)_mm512_cvtne2ps_pbh(high, low));
        sum += low + high;
    }
    return sum_lanes(sum);
}

// `count` queries of one head, from the row `first` of q.
INLINE void attend_rows(const encoder_attention *a, const char *keys, long head, long first, long count, float *scores) {
    long padded = a->padded_size, stride = a->padded_keys + 16;
    const char *values = keys + 2 * a->padded_keys * padded;
    __m512i queries[AMX_ROWS][padded / 32];
    float inverse_sums[AMX_ROWS], scale = 1.44269504f / sqrtf(a->size);
    for (long i = 0; i < count; i++)
        for (long d = 0; d < padded; d += 32)
            queries[i][d / 32] = rounded_row(a->q + (first + i) * a->q_stride + head * a->size + d, a->size - d, scale);
    for (long key = 0; key < a->padded_keys; key += 32) {
        amx_clear();
        amx_add(count, (const char *)queries, 2 * padded, keys + 2 * key * padded, padded / 2, NULL);
        amx_store(count, scores + key, stride);
    }
    for (long i = 0; i < count; i++) inverse_sums[i] = 1 / round_numerators(scores + i * stride, a->keys, a->padded_keys);
    for (long d = 0; d < padded; d += 32) {
        vec sums[AMX_ROWS][2];
        amx_clear();
        amx_add(count, (const char *)scores, 4 * stride, values + 2 * d * a->padded_keys, a->padded_keys / 2, NULL);
        amx_store(count, (float *)sums, AMX_ROWS);
        for (long i = 0; i < count; i++)
            UNROLLED for (long v = 0, at = d; v < 2; v++, at += 16)
                store_partial(a->out + ((first + i) * a->heads + head) * a->size + at, sums[i][v] * inverse_sums[i], a->size - at);
    }
}

static long encoder_attention_task(const void *job, long task) {
    const encoder_attention *a = job;
    long per_head = CEIL_DIV(a->queries, AMX_TASK_QUERIES), own = task / per_head;
    long first = task % per_head * AMX_TASK_QUERIES, end = MIN(a->queries, first + AMX_TASK_QUERIES);
    const char *keys = (const char *)(a->packed + own * a->padded_keys * a->padded_size);
    float *scores = scratch_memory(FOR_TASK, AMX_ROWS * (a->padded_keys + 16) * sizeof(float));
    if (!scores) return 1;
    amx_begin();
    for (long row = first; row < end; row += AMX_ROWS)
        attend_rows(a, keys, own % a->heads, own / a->heads * a->queries + row, MIN(AMX_ROWS, end - row), scores);
    amx_end();
    return 0;
}

// `out` is [items * queries][heads][size]. Call it only if `multiplies_tiles()`.
long attend_on_tiles(const float *q, long q_stride, const float *k, long k_stride, const float *v, long v_stride,
                     float *out, long items, long heads, long queries, long size, long keys) {
    encoder_attention a = {q, k, v, q_stride, k_stride, v_stride, out, queries, keys, heads, size,
                           ROUND_UP(keys, 32), ROUND_UP(size, 32)};
    a.packed = scratch_memory(FOR_CALLER, items * heads * a.padded_keys * a.padded_size * sizeof *a.packed);
    return !a.packed || in_parallel(pack_head, &a, items * heads)
           || in_parallel(encoder_attention_task, &a, items * heads * CEIL_DIV(queries, AMX_TASK_QUERIES));
}
#else
long attend_on_tiles(void) { __builtin_trap(); }
#endif
