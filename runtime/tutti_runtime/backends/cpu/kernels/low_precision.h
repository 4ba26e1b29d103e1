// Arithmetic in float16 and bfloat16, with the instructions that this CPU has for it.
#pragma once
#include "simd.h"

typedef uint16_t short_vec __attribute__((vector_size(2 * LANES)));

// READS_FLOAT16 says whether one instruction converts them. The portable way takes only finite values.
#if X86_LANES && defined(__F16C__)
#define READS_FLOAT16 1
#if LANES == 16
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
#else
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
#endif
#else
#define READS_FLOAT16 0
INLINE vec load_float16(const void *from) {
    short_vec narrow;
    memcpy(&narrow, from, sizeof narrow);
    uvec bits = __builtin_convertvector(narrow, uvec);
    return (vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}
#endif

// For values in the range of float16. The product gives them its exponent's bias.
INLINE void store_float16(void *to, vec v) {
    uvec bits = (uvec)(v * 0x1p-112f);
    short_vec narrow = __builtin_convertvector((bits >> 16 & 0x8000) | ((bits + 0x1000) >> 13 & 0x7fff), short_vec);
    memcpy(to, &narrow, sizeof narrow);
}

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
INLINE void store_bfloat16(void *to, vec v) {
    uvec bits = (uvec)v, nearest = (uvec)blend(v == v, (vec)(bits + 0x7fff + (bits >> 16 & 1)), splat(NAN));
    short_vec narrow = __builtin_convertvector(nearest >> 16, short_vec);
    memcpy(to, &narrow, sizeof narrow);
}
#endif
