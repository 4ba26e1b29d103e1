// Multiplies and adds float32 as fast as one thread can, for the limit of a vocoder.
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
// Enough independent sums to hide an instruction's latency, and few enough to stay in registers.
#ifdef __aarch64__
#define SUMS 24
#else
#define SUMS 12
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));

// Returns how many multiply-adds it made.
long multiply_add(long steps) {
    volatile float unknown = 0.5f;  // So that the compiler can work nothing out ahead.
    vec sums[SUMS], factor = unknown - (vec){0}, addend = unknown - (vec){0};
    for (int i = 0; i < SUMS; i++) sums[i] = unknown - (vec){0};
    for (long step = 0; step < steps; step++)
        _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + addend;
    for (int i = 0; i < SUMS; i++) {
        volatile vec kept = sums[i];
        (void)kept;
    }
    return steps * SUMS * LANES;
}
