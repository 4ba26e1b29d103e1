// Samples one id from a row of logits, as `draw` in engine/device_sampler.py does.
#pragma once
#include "thread_pool.h"

// The first of the largest logits, or -1 if one is NaN or the largest is infinite.
static long likeliest(const float *logits, long count) {
    long whole = count / LANES * LANES, at = 0, has_nan = 0;
    vec tops = splat(-INFINITY);
    ivec nans = {0};
    for (long i = 0; i < whole; i += LANES) tops = vec_max(tops, load(logits + i)), nans |= load(logits + i) != load(logits + i);
    float top = max_lanes(tops);
    for (long i = whole; i < count; i++) top = MAX(top, logits[i]), has_nan |= isnan(logits[i]);
    if (has_nan || max_integer_lanes(-nans) || !isfinite(top)) return -1;
    while (at < whole && !max_integer_lanes(-(load(logits + at) == top))) at += LANES;
    while (logits[at] != top) at++;
    return at;
}

// The sum of the weights that are at least `least`, or their number. `least` is above 0.
INLINE float total_from(const float *weights, long count, float least, int counts) {
    vec total = {0};
    for (long i = 0; i < count; i += LANES) {
        vec some = load_partial(weights + i, count - i);
        total += blend(some >= least, counts ? splat(1) : some, splat(0));
    }
    return sum_lanes(total);
}

#define LEAST_WEIGHT 0x1p-126f
typedef union { float value; int32_t bits; } weight_bits;

// The largest weight from which on that total reaches `goal`. Positive floats are ordered as their bits are.
INLINE float threshold(const float *weights, long count, float goal, int counts) {
    weight_bits low = {LEAST_WEIGHT}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits + 1) / 2;
        if (total_from(weights, count, middle.value, counts) >= goal) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

// Copies the weights that are at least `least`, and returns how many there are. They end with a whole vector.
static long copy_from(const float *weights, long count, float least, float *to) {
    long found = 0;
    for (long i = 0; i < count; i += LANES)
        if (max_integer_lanes(-(load(weights + i) >= least)))
            for (long at = i; at < i + LANES; at++) to[found] = weights[at], found += weights[at] >= least;
    return found;
}

// The smallest of the weights that top-k and then top-p keep. The largest is 1.
static float least_kept(const float *weights, long count, long top_k, float top_p, float *candidates) {
    // The search nearly always ends among the few that pass the first of these.
    const float cutoffs[] = {1e-3f, 1e-7f, LEAST_WEIGHT};
    float goal = top_k < count ? 0 : top_p * total_from(weights, count, LEAST_WEIGHT, 0);
    long found = 0;
    for (int i = 0; i < 3; i++) {
        found = copy_from(weights, count, cutoffs[i], candidates);
        if (top_k < count ? found >= top_k : total_from(candidates, found, cutoffs[i], 0) >= goal) break;
    }
    if (top_k >= count) return threshold(candidates, found, goal, 0);
    float last = threshold(candidates, found, top_k, 1), ties = MAX(0, total_from(candidates, found, last, 1) - top_k);
    if (top_p >= 1) return last;
    float least = threshold(candidates, found, top_p * (total_from(candidates, found, last, 0) - ties * last), 0);
    return MAX(last, least);
}

static long race_winner(const float *weights, const float *noise, long count, float least) {
    long winner = 0;
    float best = 0;
    for (long i = 0; i < count; i++)
        if (weights[i] >= least && weights[i] / noise[i] > best) winner = i, best = weights[i] / noise[i];
    return winner;
}

// `noise` is [2][side], or NULL for the likeliest id. Returns -1 if the logits overflowed, and -2 if memory ran out.
long sample_id(const float *logits, long count, double temperature, long top_k, double top_p, const float *noise, long side) {
    long best = likeliest(logits, count), padded = ROUND_UP(count, LANES);
    if (best < 0 || !noise) return best;
    float *weights = scratch_memory(FOR_CALLER, (2 * padded + 1) * sizeof(float)), top = logits[best], groups[side];
    if (!weights) return -2;
    for (long i = 0; i < count; i += LANES)
        store(weights + i, vec_exp((load_partial(logits + i, count - i) - top) / (float)temperature));
    memset(weights + count, 0, (padded - count) * sizeof(float));
    float least = top_k < count || top_p < 1 ? least_kept(weights, count, top_k, top_p, weights + padded) : LEAST_WEIGHT;
    for (long first = 0; first < count; first += side) groups[first / side] = total_from(weights + first, MIN(side, count - first), least, 0);
    long first = race_winner(groups, noise, CEIL_DIV(count, side), least) * side;
    return first + race_winner(weights + first, noise + side, MIN(side, count - first), least);
}
