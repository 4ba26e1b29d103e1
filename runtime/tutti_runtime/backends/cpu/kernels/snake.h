// The Snake activation of vocoders, in one pass over memory. Values are [rows][width], with the channels last.
#pragma once
#include "simd.h"
#include "thread_pool.h"

#define SNAKE_TASK_VALUES 8192

INLINE long snake_task_rows(long width) { return CEIL_DIV(SNAKE_TASK_VALUES, width); }

// Within 6e-7 for angles of up to thousands. Its period is pi, so the angle is first brought within pi / 2 of zero.
INLINE vec squared_sine(vec angle) {
    vec n = rounded(angle * 0.318309886f);
    vec r = ((angle - n * 0x1.92p1f) - n * 0x1.fb4p-11f) - n * 0x1.4442d2p-23f;  // pi in three parts.
    vec square = r * r, series = splat(-1.f / 39916800);
    const float terms[] = {1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1};
    UNROLLED for (int i = 0; i < 5; i++) series = series * square + terms[i];
    vec result = series * series * square;
    return blend(result > 1.f, splat(1), result);  // A huge angle has too few bits to be brought near zero.
}

typedef struct { const float *x, *rate, *gain; float *out; long rows, width; } snake_job;

static long snake_task(const void *job, long task) {
    const snake_job j = *(const snake_job *)job;  // A copy, which the stores cannot change.
    long first = task * snake_task_rows(j.width), end = MIN(j.rows, first + snake_task_rows(j.width));
    for (long at = first * j.width; at < end * j.width; at += j.width)
        for (long i = 0, left = j.width; left > 0; i += LANES, left -= LANES) {
            vec x = load_partial(j.x + at + i, left);
            store_partial(j.out + at + i, x + load(j.gain + i) * squared_sine(x * load(j.rate + i)), left);
        }
    return 0;
}

// x + gain * sin²(rate * x). `rate` and `gain` are padded to whole vectors.
void snake(const float *x, const float *rate, const float *gain, float *out, long rows, long width) {
    in_parallel(snake_task, &(snake_job){x, rate, gain, out, rows, width}, CEIL_DIV(rows, snake_task_rows(width)));
}
