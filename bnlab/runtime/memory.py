"""Reuses the memory of large host outputs, because fresh pages cost more than BN itself.

A block goes back only when the last array that views it is gone, and few are kept.
"""

import itertools

import numpy as np

SMALLEST = 1 << 18  # below this, malloc reuses memory well enough
MAX_IDLE_BYTES = 1 << 29
MAX_IDLE_BLOCKS = 64
ALIGNMENT = 64

# Single dict operations are atomic. A lock could deadlock, since a block can go back at any moment.
_idle: dict[int, tuple[np.ndarray, dict[str, object]]] = {}
_serials = itertools.count()


class _Lease:
    """The base of every view of a block, so that it dies with the last of them."""

    __slots__ = ("__array_interface__", "_block")

    def __init__(self, block: np.ndarray, interface: dict[str, object]) -> None:
        self._block, self.__array_interface__ = block, interface

    def __del__(self) -> None:
        if _idle is None or self._block.size > MAX_IDLE_BYTES:  # None while Python shuts down
            return
        _idle[next(_serials)] = self._block, self.__array_interface__
        held = 0
        for count, (serial, (block, _)) in enumerate(reversed(_idle.copy().items())):
            held += block.size
            if held > MAX_IDLE_BYTES or count >= MAX_IDLE_BLOCKS:
                _idle.pop(serial, None)


def take(size: int) -> np.ndarray:
    """`size` uninitialised bytes that start on a cache line."""
    for serial, entry in reversed(_idle.copy().items()):
        if entry[0].size == size + ALIGNMENT and _idle.pop(serial, None) is not None:
            return np.asarray(_Lease(*entry))
    block = np.empty(size + ALIGNMENT, np.uint8)
    skipped = -block.ctypes.data % ALIGNMENT
    return np.asarray(_Lease(block, block[skipped : skipped + size].__array_interface__))


def release() -> None:
    """Give the idle blocks back to the system."""
    _idle.clear()
