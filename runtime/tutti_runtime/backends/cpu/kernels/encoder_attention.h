// Attention in which every query sees every key: an encoder's, and a decoder's to that encoder.
//
// A head's keys are packed as [blocks of PANEL keys][steps][PANEL], and its values as [blocks of PANEL channels][steps]
// [PANEL], so that both products run on one loop. A step is one float32, or with `is_int16` two int16 that lay LANES
// apart. Those take half the memory and half the instructions, and keep more bits than bfloat16 does.
#pragma once
#include "int16_dot.h"
#include "layer.h"

#define QUERY_TILE (REGISTERS == 32 ? 8 : 6)
#define TASK_QUERIES 48
// The largest weight and value in int16, and how many of their products fit an int32.
#define WEIGHT_LEVELS 32000.f
#define VALUE_LEVELS 511.f
#define SUMMED_KEYS 128

typedef struct {
    float *packed;      // For each item and head: its keys, its values, and then the scales of their channels.
    const float *bias;  // Added to each key's score. It is padded to whole blocks with minus infinity.
    long items, heads, keys, size, is_int16;
} packed_keys;

INLINE long half_words(const packed_keys *p) { return ROUND_UP(p->keys, PANEL) * ROUND_UP(p->size, PANEL) >> p->is_int16; }
long packed_head_words(const packed_keys *p) { return 2 * (half_words(p) + ROUND_UP(p->size, PANEL)); }

// The largest query and key in int16 whose dot product fits an int32.
INLINE float key_levels(long size) { return MIN(32000.f, 46000.f / sqrtf(size)); }

typedef struct { const packed_keys *to; const float *k, *v; long k_stride, v_stride; } key_packing;

// A scale for each channel. A NaN reaches it, since as integers its bits are larger than those of any number.
static void find_channel_scales(const float *x, long stride, long rows, long size, float levels, float *scales, float *inverses) {
    long padded = ROUND_UP(size, PANEL);
    for (long d = 0; d < padded; d += LANES) store(scales + d, splat(1e-20f));
    for (long row = 0; row < rows; row++, x += stride)
        for (long d = 0; d < size; d += LANES) {
            __builtin_prefetch(x + 8 * stride + d);
            store(scales + d, (vec)integer_max((ivec)load(scales + d), (ivec)vec_abs(load_partial(x + d, size - d))));
        }
    for (long d = 0; d < padded; d++) scales[d] /= levels, inverses[d] = 1 / scales[d];
}

// A vector of one row's channels from `d` on. Past the last row or channel it has zeros.
INLINE vec channels_of(const packed_keys *p, const float *x, long stride, long row, long d, const float *inverses) {
    return row < p->keys && d < p->size ? load_partial(x + row * stride + d, p->size - d) * load(inverses + d) : splat(0);
}

static long key_packing_task(const void *job, long task) {
    const key_packing *j = job;
    const packed_keys p = *j->to;  // A copy, which the stores cannot change.
    long head = task / 2, is_values = task % 2, stride = is_values ? j->v_stride : j->k_stride;
    long padded = ROUND_UP(p.size, PANEL), width = ROUND_UP(p.keys, PANEL), pairs = p.is_int16;
    const float *x = (is_values ? j->v : j->k) + head / p.heads * p.keys * stride + head % p.heads * p.size;
    float *start = p.packed + head * packed_head_words(&p), *to = start + is_values * half_words(&p);
    float *scales = start + 2 * half_words(&p) + is_values * padded, inverses[padded];
    if (pairs) find_channel_scales(x, stride, p.keys, p.size, is_values ? VALUE_LEVELS : key_levels(p.size), scales, inverses);
    else for (long d = 0; d < padded; d++) scales[d] = inverses[d] = 1;
    for (long step = 0; is_values && step < width >> pairs; step++)
        for (long d = 0, row = pairs ? step / LANES * PANEL + step % LANES : step; d < padded; d += LANES) {
            vec word = channels_of(&p, x, stride, row, d, inverses);
            if (pairs) word = (vec)in_int16(word, channels_of(&p, x, stride, row + LANES, d, inverses), 1);
            store(to + (d / PANEL * (width >> pairs) + step) * PANEL + d % PANEL, word);
        }
    for (long row = 0; !is_values && row < width; row++)
        for (long step = 0; step < padded >> pairs; step += LANES) {
            vec word = channels_of(&p, x, stride, row, step << pairs, inverses);
            if (pairs) word = (vec)in_int16(word, channels_of(&p, x, stride, row, 2 * step + LANES, inverses), 1);
            float *column = to + (row / PANEL * (padded >> pairs) + step) * PANEL + row % PANEL;
            UNROLLED for (int i = 0; i < LANES; i++) memcpy(column + i * PANEL, (char *)&word + 4 * i, 4);
        }
    return 0;
}

// k and v are [items * keys][heads][size].
void pack_keys(const packed_keys *to, const float *k, long k_stride, const float *v, long v_stride) {
    in_parallel(key_packing_task, &(key_packing){to, k, v, k_stride, v_stride}, 2 * to->items * to->heads);
}

// out[i] = the sum over steps of x[step][i] * w[step], as float32 or as int32. In x, each LANES steps lie together.
INLINE void sum_steps(int count, int is_int16, const float *x, const float *w, long steps, float *out, long out_stride) {
    vec floats[QUERY_TILE][2];
    ivec wholes[QUERY_TILE][2];
    UNROLLED for (int i = 0; i < count; i++) floats[i][0] = floats[i][1] = splat(0), wholes[i][0] = wholes[i][1] = (ivec){0};
    for (const float *end = w + steps * PANEL; w < end; x += (count - 1) * LANES)
        _Pragma("GCC unroll 1") for (const float *last = x + LANES; x < last; x++, w += PANEL) {
            vec weights[2] = {load(w), load(w + LANES)};
            // A decode step's few queries wait for memory.
            UNROLLED for (int at = 0; at < PANEL && count < QUERY_TILE; at += 16) __builtin_prefetch(w + 512 + at);
            UNROLLED for (int i = 0; i < count; i++)
                UNROLLED for (int v = 0; v < 2; v++)
                    if (is_int16) wholes[i][v] = dot_int16(wholes[i][v], (ivec)weights[v], broadcast_word(x + i * LANES));
                    else floats[i][v] += x[i * LANES] * weights[v];
        }
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int v = 0; v < 2; v++) store(out + i * out_stride + v * LANES, is_int16 ? (vec)wholes[i][v] : floats[i][v]);
}

// Not inlined, so that the loop has all the registers.
__attribute__((noinline)) static void sum_block(long count, long is_int16, const float *x, const float *w, long steps, float *out,
                                                long out_stride) {
#define BLOCK_OF(n)                                              \
    if (is_int16) sum_steps(n, 1, x, w, steps, out, out_stride); \
    else sum_steps(n, 0, x, w, steps, out, out_stride)
    FOR_SIZE(count, QUERY_TILE, BLOCK_OF)
}

INLINE vec as_floats(vec sums, int is_int16) { return is_int16 ? __builtin_convertvector((ivec)sums, vec) : sums; }

// WEIGHT_LEVELS * e^x for x <= 0, within one part in 10,000.
INLINE vec weight_levels(vec x) {
    x = vec_max(splat(-20.f), x);
    vec whole = x * 1.44269504f + (0x1.8p23f + 127), r = x * 1.44269504f - (whole - (0x1.8p23f + 127));
    vec series = ((r * (0.0551716f * WEIGHT_LEVELS) + 0.2426111f * WEIGHT_LEVELS) * r + 0.6932610f * WEIGHT_LEVELS) * r;
    return (series + 0.9999281f * WEIGHT_LEVELS) * (vec)((uvec)whole << 23);
}

// The numerators of a softmax over one query's scores, as `sum_steps` reads them. Returns their sum.
INLINE float find_weights(int is_int16, float *scores, float scale, const float *bias, long width, float *weights, long stride) {
    vec highest[2] = {splat(-INFINITY), splat(-INFINITY)}, sum = {0};
    for (long key = 0; key < width; key += PANEL)
        UNROLLED for (int v = 0; v < 2; v++) {
            vec score = as_floats(load(scores + key + v * LANES), is_int16) * scale + load(bias + key + v * LANES);
            store(scores + key + v * LANES, score);
            highest[v] = vec_max(score, highest[v]);
        }
    float top = max_lanes(vec_max(highest[0], highest[1]));
    for (long key = 0; key < width; key += PANEL, weights += (2 - is_int16) * stride) {
        vec low = load(scores + key) - top, high = load(scores + key + LANES) - top;
        if (is_int16) low = weight_levels(low), high = weight_levels(high), store(weights, (vec)in_int16(low, high, 1));
        else low = vec_exp(low), high = vec_exp(high), store(weights, low), store(weights + stride, high);
        sum += low + high;
    }
    return sum_lanes(sum);
}

// One query as `sum_steps` reads it, times the keys' scales. Returns its own scale.
INLINE float stage_query(const packed_keys *p, const float *q, const float *key_scales, float *to, long stride) {
    long vectors = ROUND_UP(p->size, PANEL) / LANES;
    vec scaled[vectors], largest = splat(1e-30f);
    for (long v = 0; v < vectors; v++) {
        scaled[v] = load_partial(q + v * LANES, p->size - v * LANES) * load(key_scales + v * LANES);
        largest = (vec)integer_max((ivec)largest, (ivec)vec_abs(scaled[v]));
    }
    union { int32_t bits; float value; } top = {max_integer_lanes((ivec)largest)};
    float scale = p->is_int16 ? top.value / key_levels(p->size) : 1, inverse = 1 / scale;
    for (long v = 0; v < vectors >> p->is_int16; v++)
        store(to + v * stride, p->is_int16 ? (vec)in_int16(scaled[2 * v], scaled[2 * v + 1], inverse) : scaled[v]);
    return scale / sqrtf(p->size);
}

// `rows` queries of one head, counting the heads of all items.
static long attend_head(const packed_keys *p, long head, const float *q, long q_stride, float *out, long rows) {
    long padded = ROUND_UP(p->size, PANEL), width = ROUND_UP(p->keys, PANEL), pairs = p->is_int16, stride = width + 16;
    const float *keys = p->packed + head * packed_head_words(p), *values = keys + half_words(p), *scales = values + half_words(p);
    float *scores = scratch_memory(FOR_TASK, 2 * QUERY_TILE * stride * sizeof(float));
    if (!scores) return 1;
    float *weights = scores + QUERY_TILE * stride, queries[QUERY_TILE * padded], factors[QUERY_TILE];
    for (long first = 0; first < rows; first += QUERY_TILE) {
        long count = MIN(QUERY_TILE, rows - first);
        for (long i = 0; i < count; i++) factors[i] = stage_query(p, q + (first + i) * q_stride, scales, queries + i * LANES, count * LANES);
        for (long key = 0; key < width; key += PANEL)
            sum_block(count, pairs, queries, keys + key * (padded >> pairs), padded >> pairs, scores + key, stride);
        for (long i = 0; i < count; i++) {
            float *own = scores + i * stride, *to = weights + i * LANES;
            factors[i] = 1 / (pairs ? find_weights(1, own, factors[i], p->bias, width, to, count * LANES)
                                    : find_weights(0, own, factors[i], p->bias, width, to, count * LANES));
        }
        for (long d = 0; d < p->size; d += PANEL) {
            vec sums[QUERY_TILE][2] = {0}, part[QUERY_TILE][2];
            for (long key = 0; key < width; key += SUMMED_KEYS) {
                const float *w = values + ((d * width + key * PANEL) >> pairs);
                sum_block(count, pairs, weights + (key * count >> pairs), w, MIN(SUMMED_KEYS, width - key) >> pairs, (float *)part, PANEL);
                for (long i = 0; i < count; i++) sums[i][0] += as_floats(part[i][0], pairs), sums[i][1] += as_floats(part[i][1], pairs);
            }
            for (long i = 0; i < count; i++)
                for (long v = 0, at = d; v < 2; v++, at += LANES)
                    store_partial(out + (first + i) * p->heads * p->size + at, sums[i][v] * load(scales + padded + at) * factors[i], p->size - at);
        }
    }
    return 0;
}

typedef struct { const packed_keys *keys; const float *q; float *out; long q_stride, queries; } key_reading;

static long key_reading_task(const void *job, long task) {
    const key_reading *j = job;
    const packed_keys *p = j->keys;
    long runs = CEIL_DIV(j->queries, TASK_QUERIES), head = task / runs, first = task % runs * TASK_QUERIES;
    long row = head / p->heads * j->queries + first, column = head % p->heads * p->size;
    return attend_head(p, head, j->q + row * j->q_stride + column, j->q_stride, j->out + row * p->heads * p->size + column,
                       MIN(TASK_QUERIES, j->queries - first));
}

// q and out are [items * queries][heads][size].
long attend_packed(const packed_keys *keys, const float *q, long q_stride, float *out, long queries) {
    long tasks = keys->items * keys->heads * CEIL_DIV(queries, TASK_QUERIES);
    return in_parallel(key_reading_task, &(key_reading){keys, q, out, q_stride, queries}, tasks);
}
