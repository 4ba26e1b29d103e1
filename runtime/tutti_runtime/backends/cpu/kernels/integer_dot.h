// Exact dot products of int8 inputs and integer weights, with the instructions that this CPU has for them.
#pragma once
#include "simd.h"

typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));

// The int8 in one of each lane's four bytes.
INLINE ivec byte_of(ivec v, int index) { return (ivec)((uvec)v << (24 - 8 * index)) >> 24; }

// `dot_int8` adds the products of four int8 to each lane. Where the instruction wants one side unsigned,
// weights are stored with INT8_OFFSET added.
#if X86_LANES == 16 && defined(__AVX512VNNI__)
#define INT8_OFFSET 128
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) { return (ivec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
#elif X86_LANES == 8 && defined(__AVXVNNI__)
#define INT8_OFFSET 128
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) { return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x); }
#elif X86_LANES == 16 && defined(__AVX512BW__)
#define SUMS_IN_HALVES 1
INLINE ivec dot_halves(ivec w, ivec x) { return (ivec)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
INLINE ivec sum_halves(ivec v) { return (ivec)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1)); }
#elif X86_LANES == 8
#define SUMS_IN_HALVES 1
INLINE ivec dot_halves(ivec w, ivec x) { return (ivec)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
INLINE ivec sum_halves(ivec v) { return (ivec)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1)); }
#elif LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) { return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x); }
#else
#define EMULATES_INT8 1
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) {
    UNROLLED for (int i = 0; i < 4; i++) sum += byte_of(w, i) * byte_of(x, i);
    return sum;
}
#endif

// Without VNNI, the two products of neighbouring inputs are added in an int16, which they could overflow. So inputs for
// weights of 8 bits are rounded in steps that keep the sum of two neighbours within 128: 255 * 128 fits.
#ifdef SUMS_IN_HALVES
#define INT8_OFFSET 128
INLINE ivec dot_int8(ivec sum, ivec w, ivec x) { return sum + sum_halves(dot_halves(w, x)); }
#else
#define SUMS_IN_HALVES 0
#endif
INLINE int limits_pairs(int offset) { return SUMS_IN_HALVES && offset == 128; }

#ifndef INT8_OFFSET
#define INT8_OFFSET 0
#endif
#ifndef EMULATES_INT8
#define EMULATES_INT8 0
#endif

INLINE int32_t sum_of(iquad totals) { return totals[0] + totals[1] + totals[2] + totals[3]; }

// A sum begins at `first_sum`, which cancels the offset of the weights' levels. `dot` adds to it, and `scaled_sum`
// is the result times a scale of float16's precision. `totals` are the inputs' sums, by their place in a lane.
#if SUMS_IN_HALVES
// Weights of fewer than 8 bits are summed in the two int16 of a lane, in half of the instructions.
// Those may wrap on the way, but a piece's result fits: it is at most 16 * 16 * 127 in 5 bits, and 8 * 32 * 127 in 6.
typedef uint16_t halves __attribute__((vector_size(4 * LANES)));

INLINE int32_t first_sum(iquad totals, int offset) {
    if (limits_pairs(offset)) return -offset * sum_of(totals);
    return (uint16_t)(-offset * (totals[0] + totals[1])) | (uint32_t)(-offset * (totals[2] + totals[3])) << 16;
}
INLINE ivec dot(ivec sum, ivec w, ivec x, int bits) {
    sum = bits == 8 ? dot_int8(sum, w, x) : (ivec)((halves)sum + (halves)dot_halves(w, x));
    __asm__("" : "+v"(sum));  // Else GCC makes all products before any sum, and runs out of registers.
    return sum;
}
INLINE vec scaled_sum(ivec sum, vec scale, int bits) { return __builtin_convertvector(bits == 8 ? sum : sum_halves(sum), vec) * scale; }
#else
INLINE ivec dot(ivec sum, ivec w, ivec x, int bits) { return dot_int8(sum, w, x); }
#if X86_LANES == 16 && INT8_OFFSET
// A sum that begins at the bits of 1.5 * 2^23 is that float plus the integer, which saves the conversion. That
// float times a scale is exact, so the one rounding is the same as that of the integer times the scale.
INLINE int32_t first_sum(iquad totals, int offset) { return 0x4b400000 - offset * sum_of(totals); }
INLINE vec scaled_sum(ivec sum, vec scale, int bits) { return _mm512_fmadd_ps((vec)sum, scale, scale * -0x1.8p23f); }
#else
INLINE int32_t first_sum(iquad totals, int offset) { return -offset * sum_of(totals); }
INLINE vec scaled_sum(ivec sum, vec scale, int bits) { return __builtin_convertvector(sum, vec) * scale; }
#endif
#endif
