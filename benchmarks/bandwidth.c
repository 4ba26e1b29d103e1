// Reads memory as fast as one thread can, for the limit of a decode step.
#include <stdint.h>

// Reading one word brings in its whole cache line, so no CPU is limited by the width of its vectors.
typedef struct { uint64_t words[8]; } line;

// Some processors read several interleaved streams much faster than one.
uint64_t read_all(const line *memory, long lines, long streams, long lines_ahead) {
    uint64_t sum = 0;
    long each = lines / streams;
    for (long i = 0; i < each; i++)
        for (long stream = 0; stream < streams; stream++) {
            const line *next = memory + stream * each + i;
            __builtin_prefetch(next + lines_ahead, 0, 2);
            sum += next->words[0];
        }
    return sum;
}
