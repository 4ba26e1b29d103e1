// Arithmetic in float16, bfloat16 and int8, with the instructions that this CPU has for it.
#pragma once
#include "simd.h"

#if X86_LANES && defined(__F16C__)
#define READS_FLOAT16 1
#if LANES == 16
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
#else
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
#endif
#else
#define READS_FLOAT16 0
INLINE vec load_float16(const void *from) { __builtin_trap(); }
#endif

// Copies four bytes to every SIMD lane.
INLINE ivec broadcast_word(const void *from) { int32_t x; memcpy(&x, from, 4); return x - (ivec){0}; }

// `dot_pairs` adds the products of two bfloat16 to each lane.
#if X86_LANES == 16 && defined(__AVX512BF16__)
#define MULTIPLIES_BFLOAT16 1
INLINE vec dot_pairs(vec sum, vec w, ivec x) { return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x); }
INLINE void store_bfloat16(void *to, vec v) { _mm256_storeu_si256(to, (__m256i)_mm512_cvtneps_pbh(v)); }
#else
#define MULTIPLIES_BFLOAT16 0
INLINE vec dot_pairs(vec sum, vec w, ivec x) { __builtin_trap(); }
INLINE void store_bfloat16(void *to, vec v) { __builtin_trap(); }
#endif

// `dot_int8` adds the products of four int8 to each lane. Where the instruction wants one side unsigned,
// weights are stored with INT8_OFFSET added. Neither side is ever -128, so no variant overflows.
#if X86_LANES == 16 && defined(__AVX512VNNI__)
#define INT8_OFFSET 128
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) { return (ivec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
#elif X86_LANES == 8 && defined(__AVXVNNI__)
#define INT8_OFFSET 128
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) { return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x); }
#elif X86_LANES == 16 && defined(__AVX512BW__)
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) {
    __m512i signed_x = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w), (__m512i){0}, (__m512i)x);
    return sum + (ivec)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w), signed_x), _mm512_set1_epi16(1));
}
#elif X86_LANES == 8
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), _mm256_sign_epi8((__m256i)x, (__m256i)w));
    return sum + (ivec)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#elif LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) { return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x); }
#else
#define EMULATES_INT8 1
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
INLINE ivec byte_of(ivec v, int index) { return (ivec)((uvec)v << (24 - 8 * index)) >> 24; }
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) {
    UNROLLED for (int i = 0; i < 4; i++) sum += byte_of(w, i) * byte_of(x, i);
    return sum;
}
#endif
#ifndef INT8_OFFSET
#define INT8_OFFSET 0
#endif
#ifndef EMULATES_INT8
#define EMULATES_INT8 0
#endif

// Inputs are rounded to int8 in groups, each with a scale of its own. With one scale for a whole row, a
// language model's few huge activations would leave too few bits for the rest.
#define GROUP 32

typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t correction;  // Removes the effect of INT8_OFFSET from a sum.
} int8_group;

INLINE void round_group(int8_group *to, const vec x[GROUP / LANES]) {
    typedef int8_t bytes __attribute__((vector_size(LANES)));
    vec top = {0}, sum = {0};
    UNROLLED for (int v = 0; v < GROUP / LANES; v++) top = vec_max(vec_abs(x[v]), top);
    float scale = MAX(max_lanes(top), 1e-30f) / 127, inverse = 1 / scale;
    UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
        vec whole = rounded(x[v] * inverse);
        bytes narrow = __builtin_convertvector(__builtin_convertvector(whole, ivec), bytes);
        memcpy(to->values + v * LANES, &narrow, LANES);
        sum += whole;
    }
    float total = sum_lanes(sum);
    // A NaN or an infinity must reach the result, or an overflow would go unseen.
    to->scale = isnan(total) ? NAN : scale;
    to->correction = isnan(total) ? 0 : -INT8_OFFSET * (int32_t)total;
}
