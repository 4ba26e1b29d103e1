// Fetches weights before they are needed.
//
// They are read in order, but fetched from four pages at once. A core's hardware prefetcher follows each page on
// its own, and on a Xeon four of them bring half as many bytes a second again as one does.
#pragma once
#include "simd.h"

#define PAGE_BYTES 4096
#define FETCH_PAGES 4
#define FETCH_WINDOW (FETCH_PAGES * PAGE_BYTES)
#define FETCH_AHEAD (FETCH_WINDOW + PAGE_BYTES)  // A window is whole only when the fetching has passed its end.

// Where the fetching has come to, and how far it moves with each step of a loop.
typedef struct { const char *at; long stride; } lookahead;

// Fetches as many bytes as lie between `at` and `at + bytes`, from the same window.
INLINE void fetch_bytes(const char *at, long bytes) {
    _Pragma("GCC unroll 1") for (uintptr_t next = (uintptr_t)at; next < (uintptr_t)at + bytes; next += FETCH_PAGES * 64) {
        const char *line = (const char *)(next / FETCH_WINDOW * FETCH_WINDOW + next % FETCH_WINDOW / FETCH_PAGES);
        UNROLLED for (int page = 0; page < FETCH_PAGES; page++) __builtin_prefetch(line + page * PAGE_BYTES);
    }
}

INLINE void fetch(lookahead *ahead, long steps) {
    fetch_bytes(ahead->at, steps * ahead->stride);
    ahead->at += steps * ahead->stride;
}

// One step of at most `bytes`, from one page at a time.
INLINE void fetch_in_order(lookahead *ahead, long bytes) {
    UNROLLED for (long line = 0; line < bytes; line += 64) __builtin_prefetch(ahead->at + line, 0, 2);
    ahead->at += ahead->stride;
}
