// SIMD vectors of the CPU's native width, through the vector extension of GCC and Clang.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define NATIVE_LANES 16
#elif defined(__AVX2__)
#define NATIVE_LANES 8
#else
#define NATIVE_LANES 4
#endif
#ifndef LANES  // Tests set it, to run the arithmetic of other machines' widths.
#define LANES NATIVE_LANES
#endif

#if LANES == NATIVE_LANES && LANES >= 8
#include <immintrin.h>
#define X86_LANES LANES
#else
#define X86_LANES 0
#endif

#if NATIVE_LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

// Runs `call(n, ...)` with n = count as a constant, so that each size's sums are kept in registers.
#define SIZE_CASE(n, most, call, ...) case n: if (n <= most) { call(n, ##__VA_ARGS__); } break;
#define FOR_SIZE(count, ...)                                                                                   \
    switch (count) {                                                                                           \
        SIZE_CASE(1, __VA_ARGS__) SIZE_CASE(2, __VA_ARGS__) SIZE_CASE(3, __VA_ARGS__) SIZE_CASE(4, __VA_ARGS__) \
        SIZE_CASE(5, __VA_ARGS__) SIZE_CASE(6, __VA_ARGS__) SIZE_CASE(7, __VA_ARGS__) SIZE_CASE(8, __VA_ARGS__) \
    }

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE vec load(const void *from) { vec v; memcpy(&v, from, sizeof v); return v; }
INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

// These two touch only the first `count` floats, if there are fewer than a vector of them.
INLINE vec load_partial(const float *from, long count) {
    if (count >= LANES) return load(from);
    float some[LANES] = {0};
    memcpy(some, from, MAX(count, 0) * sizeof(float));
    return load(some);
}

INLINE void store_partial(float *to, vec v, long count) {
    if (count >= LANES) store(to, v);
    else for (long i = 0; i < count; i++) to[i] = v[i];
}

#if X86_LANES == 16
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
#elif X86_LANES == 8
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
#else
INLINE vec vec_max(vec a, vec b) { return blend(a > b, a, b); }
#endif
INLINE vec vec_abs(vec v) { return (vec)((ivec)v & INT32_MAX); }
// Rounds to the nearest integer: adding the constant leaves no bits for a fraction.
INLINE vec rounded(vec v) { return (v + 0x1.8p23f) - 0x1.8p23f; }

// A vector is summed up four lanes at a time.
typedef float quad __attribute__((vector_size(16)));
typedef int32_t iquad __attribute__((vector_size(16)));
typedef union { vec whole; quad quads[LANES / 4]; } quartered;

INLINE float sum_lanes(vec v) {
    quartered parts = {v};
    quad sum = parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

INLINE float max_lanes(vec v) {
    quartered parts = {v};
    quad top = parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) {
        iquad mask = top > parts.quads[i];
        top = (quad)((mask & (iquad)top) | (~mask & (iquad)parts.quads[i]));
    }
    return MAX(MAX(top[0], top[1]), MAX(top[2], top[3]));
}

#if X86_LANES == 16
INLINE ivec integer_max(ivec a, ivec b) { return (ivec)_mm512_max_epi32((__m512i)a, (__m512i)b); }
#elif X86_LANES == 8
INLINE ivec integer_max(ivec a, ivec b) { return (ivec)_mm256_max_epi32((__m256i)a, (__m256i)b); }
#else
INLINE ivec integer_max(ivec a, ivec b) { return (ivec)blend(a > b, (vec)a, (vec)b); }
#endif

INLINE int32_t max_integer_lanes(ivec v) {
#if X86_LANES == 16
    return _mm512_reduce_max_epi32((__m512i)v);
#elif X86_LANES == 8
    v = integer_max(v, (ivec)_mm256_permute4x64_epi64((__m256i)v, 0x4e));
    v = integer_max(v, (ivec)_mm256_shuffle_epi32((__m256i)v, 0x4e));
    return MAX(v[0], v[1]);
#else
    int32_t top = v[0];
    for (int i = 1; i < LANES; i++) top = MAX(top, v[i]);
    return top;
#endif
}

INLINE iquad sum_quads(ivec v) {
    quartered parts = {(vec)v};
    iquad sum = (iquad)parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += (iquad)parts.quads[i];
    return sum;
}

// e^x as 2^n e^r with |r| <= ln(2) / 2, within two units in the last place. It is 0 below -87.7.
INLINE vec vec_exp(vec x) {
    x = -vec_max(splat(-88.f), -vec_max(splat(-88.f), x));  // In this order a NaN stays NaN.
    vec n = rounded(x * 1.44269504f);
    vec r = (x - n * 0x1.62e4p-1f) - n * 0x1.7f7d1cp-20f;  // ln(2) in two parts, the first one exact.
    vec series = splat(1.f / 5040);
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return series * (vec)((__builtin_convertvector(n, ivec) + 127) << 23);
}
