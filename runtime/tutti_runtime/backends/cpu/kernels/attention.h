// Attention over a paged cache of [blocks][kv_heads][2][BLOCK * padded], where `padded` is the head's size
// rounded up to BLOCK. Keys are stored as [padded][BLOCK] and values as [BLOCK][padded], so that both of its
// products run on one loop.
//
// With `packed_bf16` the cache holds bfloat16, and is half as large. Each four bytes hold two neighbours along the
// first of those axes, which one instruction multiplies.
#pragma once
#include "low_precision.h"
#include "thread_pool.h"

#define BLOCK 16   // Rows in a block of the cache.
#define QUERIES 6  // Computed at once, each with VECS vectors of sums.
#define VECS (LANES == 8 ? 2 : 4)
#define SPAN (VECS * LANES)

typedef struct {
    const float *cache, *q;
    float *out;
    const int64_t *tables, *runs;  // A run is (sequence, first row of q, rows, keys that its first row sees).
    long q_stride, table_width, run_count, heads, kv_heads, size, packed_bf16;
    long is_causal;  // If so, each further row of a run sees one more key.
} attention;

// Rounds in place. The result fills the first half, and `count` is rounded up to whole vectors.
INLINE void pack_bf16(float *x, long count) {
    for (long i = 0; i < count; i += LANES) store_bfloat16(x + i / 2, load(x + i));
}

void write_kv(float *cache, const float *k, long k_stride, const float *v, long v_stride, const int64_t *slots,
              long rows, long kv_heads, long size, long packed_bf16) {
    long padded = ROUND_UP(size, BLOCK), half = BLOCK * padded >> packed_bf16;
    for (long head = 0; head < kv_heads; head++)
        for (long row = 0; row < rows; row++) {
            long offset = slots[row] % BLOCK;
            float *keys = cache + (slots[row] / BLOCK * kv_heads + head) * 2 * half, key[padded], value[padded];
            for (long d = 0; d < padded; d += LANES) {
                store(key + d, load_partial(k + row * k_stride + head * size + d, size - d));
                store(value + d, load_partial(v + row * v_stride + head * size + d, size - d));
            }
            if (packed_bf16) {
                pack_bf16(key, padded), pack_bf16(value, padded);
                char *values = (char *)(keys + half + offset / 2 * padded) + offset % 2 * 2;
                for (long d = 0; d < padded; d++) memcpy(values + 4 * d, (char *)value + 2 * d, 2);
            } else {
                memcpy(keys + half + offset * padded, value, sizeof value);
            }
            for (long d = 0; d < padded >> packed_bf16; d++) memcpy(keys + d * BLOCK + offset, key + d, 4);
        }
}

// sums[i][v] += x[i][k] * w[v][k], for k from `first` to `end`. Only the `kept` bits of w count.
INLINE void accumulate(vec sums[QUERIES][VECS], int count, int packed_bf16, const float *x, long x_stride,
                  const float *const w[VECS], long w_stride, long first, long end, int32_t kept, long fetch_ahead) {
    for (long k = first; k < end; k++) {
        vec weights[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) {
            if (fetch_ahead && v * LANES % BLOCK == 0) __builtin_prefetch(w[v] + k * w_stride + fetch_ahead, 0, 2);
            weights[v] = (vec)((ivec)load(w[v] + k * w_stride) & kept);
        }
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < VECS; v++)
                if (packed_bf16) sums[i][v] = dot_pairs(sums[i][v], weights[v], broadcast_word(x + i * x_stride + k));
                else sums[i][v] += x[i * x_stride + k] * weights[v];
    }
}

// Softmax over the first `seen` scores, zeros up to `width`. Returns what they must be divided by.
INLINE float softmax_numerators(float *scores, long seen, long width, int packed_bf16) {
    for (long i = seen; i < width; i++) scores[i] = -INFINITY;
    vec highest = load(scores), sum = {0};
    for (long i = LANES; i < width; i += LANES) highest = vec_max(load(scores + i), highest);
    float top = max_lanes(highest);
    for (long i = 0; i < width; i += LANES) {
        vec weights = vec_exp(load(scores + i) - top);
        if (packed_bf16) store_bfloat16(scores + i / 2, weights);
        else store(scores + i, weights);
        sum += weights;
    }
    return sum_lanes(sum);
}

// Queries `first` onward of a run, counting each row's query heads that share `kv_head`.
INLINE void attention_tile(const attention *a, int count, int packed_bf16, const int64_t *run, long kv_head, long first,
                           float *scores) {
    long group = a->heads / a->kv_heads, size = a->size, padded = ROUND_UP(size, BLOCK), half = BLOCK * padded >> packed_bf16;
    long keys = run[3] + a->is_causal * (first + count - 1) / group, blocks = CEIL_DIV(keys, BLOCK);
    long width = blocks * BLOCK, stride = ROUND_UP(width, SPAN) + BLOCK, block_stride = a->kv_heads * 2 * half;
    const int64_t *table = a->tables + run[0] * a->table_width;
    const float *cache = a->cache + kv_head * 2 * half, *w[VECS];
    float queries[QUERIES * padded], inverse_sums[QUERIES], *out[QUERIES], scale = 1 / sqrtf(size);
    for (int i = 0; i < count; i++) {
        long row = run[1] + (first + i) / group, head = kv_head * group + (first + i) % group;
        for (long d = 0; d < padded; d += LANES)
            store(queries + i * padded + d, load_partial(a->q + row * a->q_stride + head * size + d, size - d) * scale);
        if (packed_bf16) pack_bf16(queries + i * padded, padded);
        out[i] = a->out + (row * a->heads + head) * size;
    }
    // Vectors past the end, of the keys here and of a value below, read the last one again and are dropped.
    for (long key = 0; key < width; key += SPAN) {
        vec sums[QUERIES][VECS] = {0};
        UNROLLED for (int v = 0; v < VECS; v++)
            w[v] = cache + table[MIN(blocks - 1, (key + v * LANES) / BLOCK)] * block_stride + v * LANES % BLOCK;
        // A decode step's few queries wait for memory, so they fetch the values while they read the keys.
        accumulate(sums, count, packed_bf16, queries, padded, w, BLOCK, 0, padded >> packed_bf16, -1, count < QUERIES ? half : 0);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < VECS; v++) store(scores + i * stride + key + v * LANES, sums[i][v]);
    }
    for (int i = 0; i < count; i++)
        inverse_sums[i] = 1 / softmax_numerators(scores + i * stride, run[3] + a->is_causal * (first + i) / group, width, packed_bf16);
    for (long d = 0; d < size; d += SPAN) {
        vec sums[QUERIES][VECS] = {0};
        for (long b = 0; b < blocks; b++) {
            long used = MIN(BLOCK, keys - b * BLOCK), steps = used >> packed_bf16;
            const float *x = scores + (b * BLOCK >> packed_bf16);
            UNROLLED for (int v = 0; v < VECS; v++)
                w[v] = cache + table[b] * block_stride + half + MIN(d + v * LANES, padded - LANES);
            accumulate(sums, count, packed_bf16, x, stride, w, padded, 0, steps, -1, 0);
            // The other half of the last pair may be a NaN that another request left there.
            if (packed_bf16 && used % 2) accumulate(sums, count, packed_bf16, x, stride, w, padded, steps, steps + 1, 0xffff, 0);
        }
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < VECS; v++)
                store_partial(out[i] + d + v * LANES, sums[i][v] * inverse_sums[i], size - d - v * LANES);
    }
}

static long attention_task(const void *job, long task) {
    const attention *a = job;
    const int64_t *run = a->runs + 4 * (task % a->run_count);
    long queries = run[2] * (a->heads / a->kv_heads), kv_head = task / a->run_count;
    float *scores = scratch_memory(FOR_TASK, QUERIES * (run[3] + run[2] + 2 * SPAN) * sizeof(float));
    if (!scores) return 1;
    for (long first = 0; first < queries; first += QUERIES) {
#define QUERIES_OF(n)                                                                             \
    if (MULTIPLIES_BFLOAT16 && a->packed_bf16) attention_tile(a, n, 1, run, kv_head, first, scores); \
    else attention_tile(a, n, 0, run, kv_head, first, scores)
        FOR_SIZE(MIN(QUERIES, queries - first), QUERIES, QUERIES_OF)
    }
    return 0;
}

long attend(const float *cache, const float *q, long q_stride, float *out, const int64_t *tables, long table_width,
            const int64_t *runs, long run_count, long heads, long kv_heads, long size, long packed_bf16, long is_causal) {
    attention a = {cache, q, out, tables, runs, q_stride, table_width, run_count, heads, kv_heads, size, packed_bf16, is_causal};
    return in_parallel(attention_task, &a, run_count * kv_heads);
}
