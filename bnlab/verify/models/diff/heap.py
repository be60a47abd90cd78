"""Keeps a long run's memory flat under glibc.

Small, lasting objects split the holes that freed activations leave, so later ones don't fit in them.
"""

import ctypes

_EVERY = 128 << 20  # bytes of results between trims
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
_made = 0


def note(size: int) -> None:
    """Count the bytes of new results, and now and then give the holes' pages back to the system."""
    global _made
    _made += size
    if _made > _EVERY:
        _made = 0
        _trim(0)
