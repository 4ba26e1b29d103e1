// Attention over a paged cache of [blocks][kv_heads][2][BLOCK * padded], where `padded` is the head's size
// rounded up to BLOCK. Keys are stored as [padded][BLOCK] and values as [BLOCK][padded], so that both of its
// products run on one loop.
//
// With `packed_bf16` the cache holds bfloat16, and is half as large. Each four bytes hold two neighbours along the
// first of those axes, which one instruction multiplies. A CPU without it widens them to float32.
//
// Keys are taken in segments, whose results are merged in order. A segment stays in the second-level cache for all of
// a run's queries, and the segments of a long context can go to different threads, with the same result.
#pragma once
#include "low_precision.h"
#include "thread_pool.h"

#define BLOCK 16   // Rows in a block of the cache.
#define QUERIES 6  // Computed at once, each with VECS vectors of sums.
#define VECS (LANES == 8 ? 2 : 4)
#define SPAN (VECS * LANES)
#define SEGMENT 256  // Keys.
#define MAX_SPLIT_BYTES (16 << 20)  // Of segments' results that wait to be merged.

typedef struct {
    const float *cache, *q;
    float *out;
    const int64_t *tables, *runs;  // A run is (sequence, first row of q, rows, keys that its first row sees).
    long q_stride, table_width, run_count, heads, kv_heads, size, packed_bf16;
    // Set if the segments are computed first, each as a task. It is [kv_heads][runs][segments][queries], all at their most.
    char *partials;
    long most_segments, most_queries;
} attention;

// One query's result for some of its keys: their highest score, and the sums of e^(score - top), alone and times values.
typedef struct { float top, sum; _Alignas(64) float values[]; } partial;

INLINE long partial_bytes(const attention *a) { return sizeof(partial) + ROUND_UP(a->size, SPAN) * sizeof(float); }
INLINE partial *partial_at(const attention *a, char *partials, long query) { return (partial *)(partials + query * partial_bytes(a)); }

// A run's queries are counted over its rows, and in each row over the heads that share a KV head.
INLINE long query_count(const attention *a, const int64_t *run) { return run[2] * (a->heads / a->kv_heads); }
INLINE long keys_of_row(const int64_t *run, long row) { return run[3] + row; }
INLINE long segment_count(const int64_t *run) { return CEIL_DIV(keys_of_row(run, run[2] - 1), SEGMENT); }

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

// Whether the queries and the softmax's weights are in bfloat16 too.
INLINE int multiplies_pairs(int packed_bf16) { return MULTIPLIES_BFLOAT16 && packed_bf16; }

INLINE void add_widened_pairs(vec sums[QUERIES][VECS], int count, const float *x, long x_stride, const float *const w[VECS],
                              long at, int32_t kept) {
    UNROLLED for (int second = 0; second < 2; second++) {
        vec weights[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) weights[v] = (vec)(second ? (uvec)load(w[v] + at) & (kept & ~0xffffu) : (uvec)load(w[v] + at) << 16);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < VECS; v++) sums[i][v] += x[i * x_stride + second] * weights[v];
        __asm__("" ::: "memory");  // Loading the pairs again costs less than the registers that would keep them.
    }
}

// sums[i][v] += x[i][k] * w[v][k], for k from `first` to `end`. Only the `kept` bits of w count.
// `fetched` is NULL, or two distances from w at which to prefetch.
INLINE void accumulate(vec sums[QUERIES][VECS], int count, int packed_bf16, const float *x, long x_stride,
                  const float *const w[VECS], long w_stride, long first, long end, int32_t kept, const long *fetched) {
    for (long k = first; k < end; k++) {
        vec weights[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) {
            if (fetched && v * LANES % BLOCK == 0)
                UNROLLED for (int i = 0; i < 2; i++) __builtin_prefetch(w[v] + k * w_stride + fetched[i]);
            weights[v] = (vec)((ivec)load(w[v] + k * w_stride) & kept);
        }
        if (packed_bf16 && !MULTIPLIES_BFLOAT16) add_widened_pairs(sums, count, x + 2 * k, x_stride, w, k * w_stride, kept);
        else UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < VECS; v++)
                if (packed_bf16) sums[i][v] = dot_pairs(sums[i][v], weights[v], broadcast_word(x + i * x_stride + k));
                else sums[i][v] += x[i * x_stride + k] * weights[v];
    }
}

// Softmax over the first `seen` scores, zeros up to `width`, but not yet divided by their sum.
INLINE void softmax_numerators(float *scores, long seen, long width, int packed_bf16, partial *to) {
    for (long i = seen; i < width; i++) scores[i] = -INFINITY;
    vec highest = load(scores), sum = {0};
    for (long i = LANES; i < width; i += LANES) highest = vec_max(load(scores + i), highest);
    float top = max_lanes(highest);
    for (long i = 0; i < width; i += LANES) {
        vec weights = vec_exp(load(scores + i) - top);
        if (multiplies_pairs(packed_bf16)) store_bfloat16(scores + i / 2, weights);
        else store(scores + i, weights);
        sum += weights;
    }
    to->top = top, to->sum = sum_lanes(sum);
}

// The scores of `count` queries against whole blocks of keys. Vectors past the end read the last block again.
INLINE void score_keys(int count, int packed_bf16, const float *queries, long padded, const float *cache, long block_stride,
                       const int64_t *table, long blocks, int is_first, float scores[][SEGMENT + BLOCK]) {
    for (long key = 0; key < blocks * BLOCK; key += SPAN) {
        vec sums[QUERIES][VECS] = {0};
        const float *w[VECS];
        UNROLLED for (int v = 0; v < VECS; v++)
            w[v] = cache + table[MIN(blocks - 1, (key + v * LANES) / BLOCK)] * block_stride + v * LANES % BLOCK;
        // The first tile waits for memory, so it fetches these keys' values, and later keys.
        long fetched[2] = {BLOCK * padded >> packed_bf16, cache + table[MIN(blocks - 1, (key + MAX(SPAN, 2 * BLOCK)) / BLOCK)] * block_stride - w[0]};
        accumulate(sums, count, packed_bf16, queries, padded, w, BLOCK, 0, padded >> packed_bf16, -1, is_first ? fetched : NULL);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < VECS; v++) store(scores[i] + key + v * LANES, sums[i][v]);
    }
}

// The weighted sums of the values' dimensions from `d` on. Vectors past their end read the last one again.
INLINE void sum_values(int count, int packed_bf16, float weights[][SEGMENT + BLOCK], long padded, const float *values, long block_stride,
                       const int64_t *table, long keys, long d, vec sums[QUERIES][VECS]) {
    for (long b = 0; b * BLOCK < keys; b++) {
        long used = MIN(BLOCK, keys - b * BLOCK), steps = used >> packed_bf16;
        const float *x = weights[0] + (b * BLOCK >> multiplies_pairs(packed_bf16)), *w[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) w[v] = values + table[b] * block_stride + MIN(d + v * LANES, padded - LANES);
        accumulate(sums, count, packed_bf16, x, SEGMENT + BLOCK, w, padded, 0, steps, -1, NULL);
        // The other half of the last pair may be a NaN that another request left there.
        if (packed_bf16 && used % 2) accumulate(sums, count, packed_bf16, x, SEGMENT + BLOCK, w, padded, steps, steps + 1, 0xffff, NULL);
    }
}

// `count` queries of a run from `first` on, against one segment. A query that sees none of it gets no valid result.
INLINE void attention_tile(int count, int packed_bf16, const attention *a, const int64_t *run, long kv_head, long segment,
                           long first, char *partials) {
    long group = a->heads / a->kv_heads, size = a->size, padded = ROUND_UP(size, BLOCK), half = BLOCK * padded >> packed_bf16;
    long start = segment * SEGMENT, keys = MIN(SEGMENT, keys_of_row(run, (first + count - 1) / group) - start);
    if (keys <= 0) return;
    const int64_t *table = a->tables + run[0] * a->table_width + start / BLOCK;
    const float *cache = a->cache + kv_head * 2 * half;
    long block_stride = a->kv_heads * 2 * half, seen[QUERIES];
    _Alignas(64) float scores[QUERIES][SEGMENT + BLOCK];
    float queries[QUERIES * padded], scale = 1 / sqrtf(size);
    for (int i = 0; i < count; i++) {
        long row = (first + i) / group, head = kv_head * group + (first + i) % group;
        const float *q = a->q + (run[1] + row) * a->q_stride + head * size;
        for (long d = 0; d < padded; d += LANES) store(queries + i * padded + d, load_partial(q + d, size - d) * scale);
        if (multiplies_pairs(packed_bf16)) pack_bf16(queries + i * padded, padded);
        seen[i] = MAX(1, MIN(keys, keys_of_row(run, row) - start));
    }
    score_keys(count, packed_bf16, queries, padded, cache, block_stride, table, CEIL_DIV(keys, BLOCK), !first, scores);
    for (int i = 0; i < count; i++)
        softmax_numerators(scores[i], seen[i], ROUND_UP(keys, BLOCK), packed_bf16, partial_at(a, partials, first + i));
    for (long d = 0; d < size; d += SPAN) {
        vec sums[QUERIES][VECS] = {0};
        sum_values(count, packed_bf16, scores, padded, cache + half, block_stride, table, keys, d, sums);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < VECS; v++) store(partial_at(a, partials, first + i)->values + d + v * LANES, sums[i][v]);
    }
}

__attribute__((noinline)) static void attend_to_segment(const attention *a, const int64_t *run, long kv_head, long segment, char *partials) {
    for (long first = 0, queries = query_count(a, run); first < queries; first += QUERIES) {
#define QUERIES_OF(n)                                                                    \
    if (a->packed_bf16) attention_tile(n, 1, a, run, kv_head, segment, first, partials); \
    else attention_tile(n, 0, a, run, kv_head, segment, first, partials)
        FOR_SIZE(MIN(QUERIES, queries - first), QUERIES, QUERIES_OF)
    }
}

static void merge_segment(const attention *a, const int64_t *run, long segment, char *totals, char *partials) {
    long group = a->heads / a->kv_heads;
    for (long row = 0; row < run[2]; row++)
        for (long query = row * group; keys_of_row(run, row) > segment * SEGMENT && query < (row + 1) * group; query++) {
            partial *total = partial_at(a, totals, query), *part = partial_at(a, partials, query);
            float top = MAX(total->top, part->top);
            vec shares = vec_exp((vec){total->top - top, part->top - top});
            total->top = top, total->sum = total->sum * shares[0] + part->sum * shares[1];
            for (long d = 0; d < a->size; d += LANES)
                store(total->values + d, load(total->values + d) * shares[0] + load(part->values + d) * shares[1]);
        }
}

INLINE long segment_bytes(const attention *a) { return a->most_queries * partial_bytes(a); }

static long segment_task(const void *job, long task) {
    const attention *a = job;
    long segment = task % a->most_segments, which = task / a->most_segments;
    const int64_t *run = a->runs + 4 * (which % a->run_count);
    attend_to_segment(a, run, which / a->run_count, segment, a->partials + task * segment_bytes(a));
    return 0;
}

// One run's queries for one KV head. It computes their segments, unless `segment_task` has.
static long attention_task(const void *job, long task) {
    const attention *a = job;
    const int64_t *run = a->runs + 4 * (task % a->run_count);
    long kv_head = task / a->run_count, group = a->heads / a->kv_heads, bytes = segment_bytes(a);
    char *totals = a->partials ? a->partials + task * a->most_segments * bytes : scratch_memory(FOR_TASK, 2 * bytes);
    if (!totals) return 1;
    for (long segment = 0; segment < segment_count(run); segment++) {
        char *partials = totals + (a->partials ? segment : segment > 0) * bytes;
        if (!a->partials) attend_to_segment(a, run, kv_head, segment, partials);
        if (segment) merge_segment(a, run, segment, totals, partials);
    }
    for (long row = 0; row < run[2]; row++)
        for (long head = 0; head < group; head++) {
            const partial *total = partial_at(a, totals, row * group + head);
            float *out = a->out + ((run[1] + row) * a->heads + kv_head * group + head) * a->size, inverse = 1 / total->sum;
            for (long d = 0; d < a->size; d += LANES) store_partial(out + d, load(total->values + d) * inverse, a->size - d);
        }
    return 0;
}

long attend(const float *cache, const float *q, long q_stride, float *out, const int64_t *tables, long table_width,
            const int64_t *runs, long run_count, long heads, long kv_heads, long size, long packed_bf16) {
    attention a = {cache, q, out, tables, runs, q_stride, table_width, run_count, heads, kv_heads, size, packed_bf16};
    for (const int64_t *run = runs; run < runs + 4 * run_count; run += 4)
        a.most_segments = MAX(a.most_segments, segment_count(run)), a.most_queries = MAX(a.most_queries, query_count(&a, run));
    long tasks = run_count * kv_heads, bytes = tasks * a.most_segments * segment_bytes(&a);
    // One client's decode step has only a task for each KV head, which would leave most threads idle.
    if (a.most_segments > 1 && tasks < 2 * (pool.workers + 1) && bytes <= MAX_SPLIT_BYTES) {
        if (!(a.partials = scratch_memory(FOR_STAGING, bytes))) return 1;
        in_parallel(segment_task, &a, tasks * a.most_segments);
    }
    return in_parallel(attention_task, &a, tasks);
}
