// Convolutions in int16, through Winograd's transform.
//
// A tile is a few outputs of one item, `dilation` rows apart. Its inputs are transformed to one row for each point,
// and each point has a matrix product of its own. Long filters are cut into groups of `group` taps, whose rows are
// joined. With a `group` of 1 there is one point and no transform.
//
// Each row, and each output's weights, has a scale that limits its Euclidean norm, so no dot product can overflow.
// A result depends on where its item begins, but not on the batch or the threads.
#pragma once
#include "int16_dot.h"
#include "layer.h"
#include "winograd.h"

#define ROW_NORM 32000.f     // Weights may have twice this.
#define CHUNK (2 * LANES)    // Inputs in a vector of int16. Lane i has the inputs i and i + LANES.
#define CHUNK_BYTES (CHUNK * PANEL * 2)
#define CACHED_WEIGHT_BYTES (160 * 1024)
#define FEW_TILES (2 * TILE)   // A task's, if the weights stay in the second-level cache. Its rows then fit the first.
#define MANY_TILES (8 * TILE)  // Otherwise: enough to repay reading the weights.

typedef struct {
    const layer *layer;
    const float *x, *const *addends;
    float *out;
    long addend_count, x_rows, out_rows, number;
    long points, tile_outputs, groups, chunks;  // `chunks` are those of a whole row, with all its groups.
    long tiles, tiles_per_task, blocks, panels_per_task, tasks_across, has_cached_weights;
} convolution;

// The rows of TILE tiles at one point. Chunk c of row r is values[c][r].
typedef struct { _Alignas(vec) float scales[TILE]; uvec values[][TILE]; } staged_point;
// One point's weights for a panel of outputs.
typedef struct { float scales[PANEL]; char chunks[][CHUNK_BYTES]; } point_weights;

INLINE long staged_point_bytes(const convolution *c) { return sizeof(staged_point) + c->chunks * TILE * sizeof(uvec); }
INLINE long point_weight_bytes(const convolution *c) { return sizeof(point_weights) + c->chunks * CHUNK_BYTES; }

// The sum of each vector's lanes.
INLINE void sum_each(int count, const vec vectors[], float sums[]) {
#if X86_LANES == 8
    if (count == LANES) {
        const vec *v = vectors;
        vec low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
        vec high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
        store(sums, _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31));
        return;
    }
#endif
    UNROLLED for (int i = 0; i < count; i++) sums[i] = sum_lanes(vectors[i]);
}

// `count` of the channels from `at` on, after the leaky ReLU, whose slope is at most 1.
INLINE void transform_channels(int points, const float *const rows[], long at, long count, float slope, vec *to, vec squares[]) {
    vec given[POINTS], transformed[POINTS];
    UNROLLED for (int i = 0; i < points; i++) {
        vec x = load_partial(rows[i] + at, count);
        transformed[i] = given[i] = vec_max(x, x * slope);
    }
    if (points > 1) transform_inputs(given, transformed);
    UNROLLED for (int i = 0; i < points; i++) to[i] = transformed[i], squares[i] += transformed[i] * transformed[i];
}

// A tile's rows at each point, before they are rounded. `values` are [vectors of channels][point].
typedef struct { float scales[POINTS], gains[POINTS]; vec *values; } transformed_tile;

// `zeros` is a row of padding.
INLINE void transform_tile(const convolution *c, int points, const float *x, long first_row, const float *zeros, transformed_tile *tile) {
    const layer *l = c->layer;
    long inputs = l->inputs, dilation = l->dilation;
    float slope = l->slope, totals[POINTS];
    vec squares[POINTS], *to = tile->values;
    UNROLLED for (int i = 0; i < points; i++) squares[i] = splat(1e-30f);
    for (long group = 0, row = first_row - l->padding; group < c->groups; group++, row += l->group * dilation) {
        const float *rows[POINTS];
        if (row >= 0 && row + (points - 1) * dilation < c->x_rows)
            UNROLLED for (int i = 0; i < points; i++) rows[i] = x + (row + i * dilation) * inputs;
        else
            UNROLLED for (int i = 0; i < points; i++)
                rows[i] = (size_t)(row + i * dilation) < (size_t)c->x_rows ? x + (row + i * dilation) * inputs : zeros;
        long at = 0;
        for (; at + LANES <= inputs; at += LANES, to += points) transform_channels(points, rows, at, LANES, slope, to, squares);
        for (; at < inputs || at % CHUNK; at += LANES, to += points) transform_channels(points, rows, at, inputs - at, slope, to, squares);
    }
    sum_each(points, squares, totals);
    _Pragma("GCC unroll 1") for (int i = 0; i < points; i++)  // Unrolled, it is not vectorized.
        tile->scales[i] = sqrtf(totals[i]) * (1 / ROW_NORM), tile->gains[i] = 1 / tile->scales[i];
}

// Fills row `place` at each point.
INLINE void round_tile(const convolution *c, int points, const transformed_tile *tile, char *staged, long place) {
    long chunks = c->chunks, point_bytes = staged_point_bytes(c);
    const transformed_tile own = *tile;  // A copy, which the stores below cannot change.
    const vec *values = own.values;
    UNROLLED for (int i = 0; i < points; i++) ((staged_point *)(staged + i * point_bytes))->scales[place] = own.scales[i];
    for (long chunk = 0; chunk < chunks; chunk++, values += 2 * points)
        UNROLLED for (int i = 0; i < points; i++)
            ((staged_point *)(staged + i * point_bytes))->values[chunk][place] = in_int16(values[i], values[points + i], own.gains[i]);
}

// Each tile is rounded after the next is transformed, so that nothing waits for a square root.
INLINE void stage_tiles(const convolution *c, int points, const float *x, const long *first_rows, long tiles, char *staged, char *spare) {
    long row_bytes = c->chunks * CHUNK * sizeof(float), tile_bytes = points * staged_point_bytes(c);
    const float *zeros = memset(spare, 0, row_bytes);
    transformed_tile both[2] = {{.values = (vec *)(spare + row_bytes)}, {.values = (vec *)(spare + (1 + points) * row_bytes)}};
    for (size_t t = 0; t <= (size_t)tiles; t++) {
        if (t < (size_t)tiles) transform_tile(c, points, x, first_rows[t], zeros, both + t % 2);
        if (t) round_tile(c, points, both + (t - 1) % 2, staged + (t - 1) / TILE * tile_bytes, (t - 1) % TILE);
    }
}

// A thread's tasks mostly read the same tiles, so it keeps those that it staged last.
__attribute__((noinline)) static const char *staged_block(const convolution *c, long block, const long *first_rows, long tiles) {
    static _Thread_local long number, last_block;
    long staged_bytes = c->tiles_per_task / TILE * c->points * staged_point_bytes(c);
    char *staged = scratch_memory(FOR_TASK, staged_bytes + (1 + 2 * c->points) * c->chunks * CHUNK * sizeof(float));
    if (!staged || (number == c->number && last_block == block)) return staged;
    number = c->number, last_block = block;
    const float *x = c->x + block / c->blocks * c->x_rows * c->layer->inputs;
    if (c->points == 1) stage_tiles(c, 1, x, first_rows, tiles, staged, staged + staged_bytes);
    else stage_tiles(c, POINTS, x, first_rows, tiles, staged, staged + staged_bytes);
    return staged;
}

INLINE void multiply_rows(int rows, const staged_point *x, const point_weights *w, long chunks, lookahead ahead, vec products[][2]) {
    ivec sums[TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (ivec){0};
    const char *weights = w->chunks[0], *inputs = (const char *)x->values;
    for (const char *end = w->chunks[chunks]; weights < end; weights += CHUNK_BYTES, inputs += sizeof x->values[0]) {
        fetch_in_order(&ahead, ahead.stride);
        UNROLLED for (int step = 0; step < LANES; step++) {
            ivec pairs[2] = {(ivec)load(weights + 2 * step * sizeof(vec)), (ivec)load(weights + (2 * step + 1) * sizeof(vec))};
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < 2; v++)
                    sums[r][v] = dot_int16(sums[r][v], pairs[v], broadcast_word(inputs + r * sizeof(vec) + 4 * step));
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++)
            products[r][v] = __builtin_convertvector(sums[r][v], vec) * x->scales[r] * load(w->scales + v * LANES);
}

// Not inlined, so that the loop has all the registers.
__attribute__((noinline)) static void multiply_point(long rows, const staged_point *x, const point_weights *w, long chunks,
                                                     lookahead ahead, vec products[][2]) {
    FOR_SIZE(rows, TILE, multiply_rows, x, w, chunks, ahead, products)
}

// One vector of channels, from `first` on, of each tile's outputs. `products` are [point][MANY_TILES][2].
INLINE void store_tiles(int outputs, const convolution *c, long item, const long *first_rows, long tiles, long first, const vec *products) {
    const layer *l = c->layer;
    long width = l->outputs, count = width - first, dilation = l->dilation, out_rows = c->out_rows, addend_count = c->addend_count;
    vec bias = l->bias ? load(l->bias + first) : splat(0);
    float *out = c->out;
    for (long t = 0; t < tiles; t++) {
        vec at_points[POINTS], y[MOST_TILE_OUTPUTS] = {products[2 * t]};
        if (outputs > 1) {
            UNROLLED for (int i = 0; i < POINTS; i++) at_points[i] = products[2 * (i * (MANY_TILES + 1) + t)];
            transform_outputs(at_points, outputs, y);
        }
        long at = (item * out_rows + first_rows[t]) * width + first, stride = dilation * width;
        if (count >= LANES && first_rows[t] + (outputs - 1) * dilation < out_rows) {
            UNROLLED for (int j = 0; j < outputs; j++) y[j] += bias;
            for (long i = 0; i < addend_count; i++)
                UNROLLED for (int j = 0; j < outputs; j++) y[j] += load(c->addends[i] + at + j * stride);
            UNROLLED for (int j = 0; j < outputs; j++) store(out + at + j * stride, y[j]);
            continue;
        }
        UNROLLED for (int j = 0; j < outputs; j++) {
            if (first_rows[t] + j * dilation >= out_rows) break;
            vec sum = y[j] + bias;
            for (long i = 0; i < addend_count; i++) sum += load_partial(c->addends[i] + at + j * stride, count);
            store_partial(out + at + j * stride, sum, count);
        }
    }
}

// The rows of `values` that the next block will be the first to touch, as `slices` steps of a prefetch.
static lookahead next_rows(const convolution *c, const float *values, long width, long row, long slices) {
    long bytes = c->tasks_across == 1 ? c->tiles_per_task * c->tile_outputs * width * sizeof(float) : 0;
    return (lookahead){(const char *)(values + row * width) + bytes, ROUND_UP(bytes / slices, 64)};
}

static long convolution_task(const void *job, long task) {
    const convolution *c = job;
    const layer *l = c->layer;
    long block = task / c->tasks_across, first_tile = block % c->blocks * c->tiles_per_task;
    long tiles = MIN(c->tiles_per_task, c->tiles - first_tile), first_rows[MANY_TILES];
    for (long t = 0, phase = first_tile % l->dilation, row = (first_tile - phase) * c->tile_outputs; t < tiles; t++, phase++) {
        if (phase == l->dilation) phase = 0, row += c->tile_outputs * l->dilation;
        first_rows[t] = row + phase;
    }
    const char *staged = staged_block(c, block, first_rows, tiles);
    if (!staged) return 1;
    long first_panel = task % c->tasks_across * c->panels_per_task, weight_bytes = point_weight_bytes(c);
    // Each pass over a point's weights fetches a slice of those that come later.
    long stride = c->has_cached_weights ? 0 : CEIL_DIV(CHUNK_BYTES, CEIL_DIV(tiles, TILE));
    long item = block / c->blocks, slices = c->panels_per_task * c->points * CEIL_DIV(tiles, TILE);
    long row = (first_tile + l->dilation - 1) * c->tile_outputs, out_row = item * c->out_rows + row;
    lookahead rows[] = {
        next_rows(c, c->x, l->inputs, item * c->x_rows + row + receptive_span(l) - l->padding, slices),
        next_rows(c, c->out, l->outputs, out_row, slices),
        next_rows(c, c->addend_count ? c->addends[c->addend_count - 1] : c->out, l->outputs, out_row, slices),
    };
    long fetched = c->addend_count && c->addends[c->addend_count - 1] != c->x ? 3 : 2;
    for (long panel = first_panel; panel < MIN(panel_count(l), first_panel + c->panels_per_task); panel++) {
        vec products[POINTS][MANY_TILES + 1][2];
        for (long point = 0; point < c->points; point++) {
            const char *w = l->weight + (panel * c->points + point) * weight_bytes;
            lookahead ahead = {w + weight_bytes, stride};
            for (long t = 0; t < tiles; t += TILE, ahead.at += stride * c->chunks) {
                const char *x = staged + (t / TILE * c->points + point) * staged_point_bytes(c);
                for (long i = 0; i < fetched; i++) fetch_in_order(rows + i, rows[i].stride);
                multiply_point(MIN(TILE, tiles - t), (const staged_point *)x, (const point_weights *)w, c->chunks, ahead, products[point] + t);
            }
        }
        for (long v = 0, first = panel * PANEL; v < 2 && first < l->outputs; v++, first += LANES)
            FOR_SIZE(c->tile_outputs, MOST_TILE_OUTPUTS, store_tiles, c, item, first_rows, tiles, first, &products[0][0][v])
    }
    return 0;
}

// It takes what `multiply` takes.
long convolve_int16(const layer *l, const float *x, float *out, long items, long x_rows, const float *const *addends,
                    long addend_count) {
    convolution c = {l, x, addends, out, addend_count, x_rows, x_rows + 2 * l->padding - receptive_span(l)};
    if (c.out_rows <= 0 || !items || !l->outputs) return 0;
    static atomic_long count;
    c.number = ++count;
    c.points = l->group == 1 ? 1 : POINTS, c.tile_outputs = c.points + 1 - l->group;
    c.groups = CEIL_DIV(l->taps, l->group), c.chunks = c.groups * CEIL_DIV(l->inputs, CHUNK);
    long period = c.tile_outputs * l->dilation, panels = panel_count(l);
    c.tiles = c.out_rows / period * l->dilation + MIN(c.out_rows % period, l->dilation);
    c.has_cached_weights = panels * c.points * point_weight_bytes(&c) <= CACHED_WEIGHT_BYTES;
    long most_tiles = c.has_cached_weights && c.points > 1 ? FEW_TILES : MANY_TILES;
    c.tiles_per_task = ROUND_UP(CEIL_DIV(c.tiles, CEIL_DIV(c.tiles, most_tiles)), TILE);
    c.blocks = CEIL_DIV(c.tiles, c.tiles_per_task);
    // Outputs are split only if the blocks are too few for the threads, since each thread stages a block anew.
    c.panels_per_task = CEIL_DIV(panels, CEIL_DIV(4 * (pool.workers + 1), items * c.blocks));
    c.tasks_across = CEIL_DIV(panels, c.panels_per_task);
    return in_parallel(convolution_task, &c, items * c.blocks * c.tasks_across);
}
