// Winograd's minimal filtering at the points 0, 1, -1, 2, -2, 1/2, -1/2 and infinity (Lavin and Gray, 2015).
//
// With r taps, 8 neighbouring inputs give 9 - r outputs for 8 multiplications. packing.py transforms the weights.
#pragma once
#include "simd.h"

#define POINTS 8
#define MOST_TILE_OUTPUTS 7

INLINE void transform_inputs(const vec d[POINTS], vec t[POINTS]) {
    t[0] = d[6] - d[0] + 5.25f * (d[2] - d[4]);
    t[7] = d[7] - d[1] + 5.25f * (d[3] - d[5]);
    vec even = d[2] + d[6] - 4.25f * d[4], odd = d[1] + d[5] - 4.25f * d[3];
    t[1] = even + odd, t[2] = even - odd;
    even = d[6] + 0.25f * d[2] - 1.25f * d[4], odd = d[5] + 0.25f * d[1] - 1.25f * d[3];
    t[3] = even + 2 * odd, t[4] = even - 2 * odd;
    even = d[6] + 4 * d[2] - 5 * d[4], odd = d[5] + 4 * d[1] - 5 * d[3];
    t[5] = even + 0.5f * odd, t[6] = even - 0.5f * odd;
}

// Output j is the sum of each point's product times the point to the power of j.
INLINE void transform_outputs(const vec m[POINTS], int outputs, vec y[MOST_TILE_OUTPUTS]) {
    vec pairs[2][3] = {{m[1] + m[2], m[3] + m[4], m[5] + m[6]}, {m[1] - m[2], m[3] - m[4], m[5] - m[6]}};
    UNROLLED for (int j = 0; j < outputs; j++)
        y[j] = pairs[j % 2][0] + (float)(1 << j) * pairs[j % 2][1] + 1.f / (1 << j) * pairs[j % 2][2];
    y[0] += m[0], y[outputs - 1] += m[7];
}
