"""The C library's allocator, which decides whether a large result costs page faults at every call."""

import ctypes
import platform

from bnlab.errors import BackendError, InputError

ALLOCATORS = {"default": "the default allocator", "no-mmap": "glibc's mmap off"}
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h


def check(allocator: str) -> None:
    if allocator not in ALLOCATORS:
        raise InputError(f"Unknown allocator {allocator!r}. Use one of: {', '.join(ALLOCATORS)}.")
    if allocator == "no-mmap" and platform.libc_ver()[0] != "glibc":
        raise BackendError(
            "--allocator no-mmap is a setting of glibc, and this Python has another C library."
        )


def turn_mmap_off() -> None:
    """From now on this process keeps the memory that it frees, so reusing it costs no page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)  # large blocks come from the heap
    mallopt(_M_TRIM_THRESHOLD, -1)  # which never shrinks
    mallopt(_M_ARENA_MAX, 1)  # and serves new threads too: their own arenas would be unmapped when empty
