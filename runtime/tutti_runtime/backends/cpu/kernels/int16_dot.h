// Exact dot products of int16, with the instructions that this CPU has for them.
#pragma once
#include "simd.h"

// `dot_int16` adds the products of two int16 to each lane.
#if X86_LANES == 16 && defined(__AVX512VNNI__)
INLINE ivec dot_int16(ivec sum, ivec w, ivec x) { return (ivec)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
#elif X86_LANES == 16 && defined(__AVX512BW__)
INLINE ivec dot_int16(ivec sum, ivec w, ivec x) { return sum + (ivec)_mm512_madd_epi16((__m512i)w, (__m512i)x); }
#elif X86_LANES == 8 && defined(__AVXVNNI__)
INLINE ivec dot_int16(ivec sum, ivec w, ivec x) { return (ivec)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x); }
#elif X86_LANES == 8
INLINE ivec dot_int16(ivec sum, ivec w, ivec x) {
    ivec products;  // Given the two instructions apart, GCC reorders them and runs out of registers.
    __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(w), "x"(x));
    return sum;
}
#else
#define EMULATES_INT16 1
INLINE ivec low_half(ivec v) { return (ivec)((uvec)v << 16) >> 16; }
INLINE ivec dot_int16(ivec sum, ivec w, ivec x) { return sum + low_half(w) * low_half(x) + (w >> 16) * (x >> 16); }
#endif
#ifndef EMULATES_INT16
#define EMULATES_INT16 0
#endif

long emulates_int16(void) { return EMULATES_INT16; }

// Adding the constant leaves the rounded value in the lowest bits.
INLINE uvec in_int16(vec low, vec high, float gain) {
    return ((uvec)(low * gain + 0x1.8p23f) & 0xffff) | (uvec)(high * gain + 0x1.8p23f) << 16;
}
