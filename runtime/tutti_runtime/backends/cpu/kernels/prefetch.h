// Fetches weights before they are needed.
//
// A core's hardware prefetcher follows each page on its own, and four streams of reads bring a third to a half more
// bytes a second than one. So a decode step reads four distant parts of a weight side by side. A loop that must read
// in order fetches from four pages at once instead, which gains as much on a Xeon, but nothing on an EPYC.
#pragma once
#include "simd.h"

#define STREAMS 4
#define STREAM_AHEAD 1024  // Bytes.
#define PAGE_BYTES 4096
#define FETCH_PAGES 4
#define FETCH_WINDOW (FETCH_PAGES * PAGE_BYTES)
#define FETCH_AHEAD (FETCH_WINDOW + PAGE_BYTES)  // A window is whole only when the fetching has passed its end.

// Where the fetching has come to, and how far it moves with each step of a loop.
typedef struct { const char *at; long stride; } lookahead;

// Fetches as many bytes as the steps read, from the same window.
INLINE void fetch(lookahead *ahead, long steps) {
    uintptr_t next = (uintptr_t)ahead->at;
    ahead->at += steps * ahead->stride;
    _Pragma("GCC unroll 1") for (; next < (uintptr_t)ahead->at; next += FETCH_PAGES * 64) {
        const char *line = (const char *)(next / FETCH_WINDOW * FETCH_WINDOW + next % FETCH_WINDOW / FETCH_PAGES);
        UNROLLED for (int page = 0; page < FETCH_PAGES; page++) __builtin_prefetch(line + page * PAGE_BYTES);
    }
}

// One step of at most `bytes`, from one page at a time.
INLINE void fetch_in_order(lookahead *ahead, long bytes) {
    UNROLLED for (long line = 0; line < bytes; line += 64) __builtin_prefetch(ahead->at + line, 0, 2);
    ahead->at += ahead->stride;
}

// Places in memory that are `distance` bytes apart, and are each read in order.
typedef struct { const char *first; long distance, count; } streams;

// One step in each stream.
INLINE void fetch_streams(lookahead *ahead, streams w) {
    const char *at = (const char *)ROUND_UP((uintptr_t)ahead->at, 64);
    for (ahead->at += ahead->stride; at < ahead->at; at += 64)
        _Pragma("GCC unroll 1") for (long s = 0; s < w.count; s++) __builtin_prefetch(at + s * w.distance);
}
