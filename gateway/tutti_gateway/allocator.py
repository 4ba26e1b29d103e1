"""Makes glibc's allocator give the memory of large requests back to the system."""

import asyncio
import ctypes
import sys

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
# Above the largest gRPC message, since reusing the heap is quicker for those.
_MAPPED_ABOVE_BYTES = 5 << 20
_TRIM_ABOVE_BYTES = 4 << 20
# By then the request's tasks have ended, and have let go of their memory.
_TRIM_SECONDS = 0.2


def tune_allocator() -> None:
    """Call it inside `rpc.run`, which sets a higher threshold."""
    if set_option := getattr(_LIBC, "mallopt", None):
        # Otherwise each thread gets a heap of its own, whose free end `return_memory` cannot reach.
        set_option(_M_ARENA_MAX, 1)
        # A body that grows in the heap leaves a copy behind when it moves. A mapped one does not.
        set_option(_M_MMAP_THRESHOLD, _MAPPED_ABOVE_BYTES)


def return_memory(freed_bytes: int) -> None:
    """glibc keeps freed memory for as long as anything that is in use lies above it."""
    if freed_bytes > _TRIM_ABOVE_BYTES and (trim := getattr(_LIBC, "malloc_trim", None)):
        asyncio.get_running_loop().call_later(_TRIM_SECONDS, trim, 0)
