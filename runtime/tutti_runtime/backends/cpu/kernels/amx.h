// Products in bfloat16 on Intel's AMX, whose tile registers multiply 16 by 32 values with 32 by 16 at once.
#pragma once
#include "low_precision.h"
#include "prefetch.h"

#define AMX_ROWS 32   // Rows, and outputs, of one product. Its sums fill four of the eight tiles.
#define AMX_STEPS 16  // Pairs of inputs in one tile.
#define AMX_STEP_BYTES (4 * AMX_ROWS)

// Clang 14 spells these macros without the underscore.
#if MULTIPLIES_BFLOAT16 && (__AMX_BF16__ || __AMXBF16__) && (__AMX_INT8__ || __AMXINT8__) && defined(__linux__)
#define COMPILES_AMX 1
#include <sys/syscall.h>
#include <unistd.h>

static long has_amx;

// Linux lets a process use the tiles only after it has asked. An older kernel says no.
__attribute__((constructor)) static void ask_for_amx(void) {
    const long request_permission = 0x1023, tile_data = 18;
    has_amx = syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

typedef struct { uint8_t palette, unused[15]; uint16_t row_bytes[16]; uint8_t rows[16]; } tile_shapes;

// Each task sets the tiles' shapes again, since torch may have set others on this thread.
INLINE void amx_configure(const tile_shapes *shapes) {
    __asm__ volatile("" :: "r"(shapes) : "memory");  // GCC believes that only their first bytes are read.
    _tile_loadconfig(shapes);
}

INLINE void amx_begin(void) {
    static const tile_shapes whole = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    amx_configure(&whole);
}

INLINE void amx_end(void) { _tile_release(); }

INLINE void amx_clear(void) { _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3); }

// Adds the product of x and w [steps][AMX_ROWS][2] to the sums. It reads 16 or 32 rows, whatever `rows` is.
INLINE void amx_add(long rows, const char *x, long row_bytes, const char *w, long steps, lookahead *ahead) {
    __asm__ volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory.
    for (const char *end = x + 4 * steps; x < end; x += 4 * AMX_STEPS, w += AMX_STEPS * AMX_STEP_BYTES) {
        _tile_loadd(4, x, row_bytes);
        _tile_loadd(6, w, AMX_STEP_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, w + 64, AMX_STEP_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        if (rows > 16) {
            _tile_loadd(5, x + 16 * row_bytes, row_bytes);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        if (ahead) fetch(ahead, AMX_STEPS);
    }
}

// Writes 16 or 32 rows of sums, `stride` floats apart.
INLINE void amx_store(long rows, float *to, long stride) {
    _tile_stored(0, to, 4 * stride);
    _tile_stored(1, to + 16, 4 * stride);
    if (rows <= 16) return;
    _tile_stored(2, to + 16 * stride, 4 * stride);
    _tile_stored(3, to + 16 * stride + 16, 4 * stride);
}
#else
#define COMPILES_AMX 0
static const long has_amx = 0;
INLINE void amx_begin(void) {}
INLINE void amx_end(void) {}
#endif
