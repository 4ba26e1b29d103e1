"""Makes glibc's allocator give the memory of large requests back to the system."""

import asyncio
import ctypes
import sys

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_ARENA_MAX = -8
_TRIM_ABOVE_BYTES = 4 << 20
# By then the request's tasks have ended, and have let go of their memory.
_TRIM_SECONDS = 0.2


def use_one_heap() -> None:
    """Otherwise each thread gets a heap of its own, whose free end `return_memory` cannot reach."""
    if set_option := getattr(_LIBC, "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


def return_memory(freed_bytes: int) -> None:
    """glibc keeps freed memory for as long as anything that is in use lies above it."""
    if freed_bytes > _TRIM_ABOVE_BYTES and (trim := getattr(_LIBC, "malloc_trim", None)):
        asyncio.get_running_loop().call_later(_TRIM_SECONDS, trim, 0)
