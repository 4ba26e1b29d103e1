// Reads memory as fast as one thread can, for the limit of a decode step.
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64)));

// Some processors read several interleaved streams much faster than one.
uint64_t read_all(const line *memory, long lines, long streams, long lines_ahead) {
    line sum = {0};
    long each = lines / streams;
    for (long i = 0; i < each; i++)
        for (long stream = 0; stream < streams; stream++) {
            const line *next = memory + stream * each + i;
            __builtin_prefetch(next + lines_ahead, 0, 2);
            sum += *next;
        }
    return sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
}
