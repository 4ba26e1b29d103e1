// Reads memory as fast as one thread can, for the limit of a decode step.
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64)));

uint64_t read_all(const line *memory, long lines, long lines_ahead) {
    line sum = {0};
    for (long i = 0; i < lines; i++) {
        __builtin_prefetch(memory + i + lines_ahead, 0, 2);
        sum += memory[i];
    }
    return sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
}
