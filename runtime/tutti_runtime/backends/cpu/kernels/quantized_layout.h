// How a quantized weight lies in memory: in the order in which it is read, and with no spare bits.
//
// A panel holds, for each group of inputs, PANEL scales and then the group's pieces. After the groups come their
// offsets, if the weight has any, and last a float32 factor for each output. That factor keeps scales and offsets in
// the range of float16, which is their type in INTEGERS. The widened formats keep them in float32. If `group` is 0,
// an output's factor is its only scale.
//
// A piece is 16 or 32 inputs, in steps of four: each lane holds one output's four values, as a dot product takes
// them. With 8 bits, a step is a pair of vectors. With fewer, a pair holds the low four bits of two steps, and one
// more pair holds all the higher bits, so a piece of 5 bits has 32 inputs, and one of 6 bits has 16.
#pragma once
#include "integer_dot.h"
#include "layer.h"

#define MAX_PIECE 32
#define PAIR_BYTES (4 * PANEL)

INLINE long piece_count(const layer *l) { return CEIL_DIV(l->inputs, l->piece); }
INLINE long group_count(const layer *l) { return l->group ? CEIL_DIV(l->inputs, l->group) : 1; }
INLINE long pieces_per_group(const layer *l) { return l->group ? l->group / l->piece : piece_count(l); }
INLINE long piece_bytes(long bits, long piece) { return piece * bits / 8 * PANEL; }
INLINE long scale_bytes(const layer *l) { return !l->group ? 0 : PANEL * (l->format == INTEGERS ? 2 : 4); }

// These three count from the start of a panel.
INLINE long offsets_start(const layer *l) {
    return group_count(l) * scale_bytes(l) + piece_count(l) * piece_bytes(l->bits, l->piece);
}
INLINE long factors_start(const layer *l) { return offsets_start(l) + l->has_offsets * group_count(l) * scale_bytes(l); }
INLINE long quantized_panel_bytes(const layer *l) { return factors_start(l) + PANEL * sizeof(float); }

// What is added to a level, so that a dot product can take it as unsigned.
INLINE int level_offset(int bits) { return bits == 8 ? INT8_OFFSET : 1 << (bits - 1); }

// Vector `v` of a piece's step 2 * pair + half: four levels in each lane, with `level_offset` added.
INLINE ivec step_of(const char *w, int bits, int piece, long pair, int half, int v) {
    long step = 2 * pair + half;
    w += v * sizeof(vec);
    if (bits == 8) return (ivec)load(w + step * PAIR_BYTES);
    uvec low = (uvec)load(w + pair * PAIR_BYTES) >> 4 * half & 0x0f0f0f0f;
    if (bits == 4) return (ivec)low;
    uvec high = (uvec)load(w + piece / 8 * PAIR_BYTES) >> step * (bits - 4);
    return (ivec)(low | (high << 4 & (bits == 5 ? 0x10101010 : 0x30303030)));
}

// The same as four int8.
INLINE ivec levels_of(const char *w, int bits, int piece, long pair, int half, int v) {
    return (ivec)((bytes)step_of(w, bits, piece, pair, half, v) - (uint8_t)level_offset(bits));
}

// The float8_e4m3fn in one of each lane's bytes. Its bits move to their places in a float32, with too low an exponent.
INLINE vec widen_fp8(ivec v, int index) { return (vec)((uvec)byte_of(v, index) << 20 & 0x87f00000) * 0x1p120f; }

// Runs `call(bits, piece)` with the layer's two numbers as constants.
#define FOR_PIECE(l, call)                                    \
    if (l->bits == 5) { call(5, 32); }                        \
    else if (l->bits == 6) { call(6, 16); }                   \
    else if (l->bits == 4 && l->piece == 16) { call(4, 16); } \
    else if (l->bits == 4) { call(4, 32); }                   \
    else if (l->piece == 16) { call(8, 16); }                 \
    else { call(8, 32); }

// Walks over a panel's pieces.
typedef struct {
    const char *scales, *values;  // Those of the current piece.
    long left;                    // Further pieces in its group.
    long per_group, scale_bytes;
} cursor;

INLINE cursor before_first_piece(const layer *l, const char *panel) {
    return (cursor){NULL, panel - piece_bytes(l->bits, l->piece), 0, pieces_per_group(l), scale_bytes(l)};
}

// Returns whether the piece begins a group.
INLINE int next_piece(cursor *c, int bits, int piece) {
    c->values += piece_bytes(bits, piece);
    if (c->left--) return 0;
    c->scales = c->values, c->values += c->scale_bytes, c->left = c->per_group - 1;
    return 1;
}
