"""Reuses the memory of large host outputs, because page faults on new memory cost more than BN itself.

The pool keeps a reference to each block that it hands out, and reuses one that nothing else refers to.
A finalizer could give blocks back sooner, but Python drops a KeyboardInterrupt that lands in one.
"""

import random
import sys
from typing import Any

import _cffi_backend
import numpy as np

from bnlab.runtime.cpu.threads import release_arenas

SMALLEST = 1 << 18  # below this, malloc reuses memory well enough
MAX_BYTES = 1 << 29
MAX_BLOCKS = 128
# Avoids 4K aliasing. malloc puts a large input just past a page boundary, and if the result lay a little
# further into its page, each load would wait for a recent store with the same low 12 address bits.
ALIGNMENT = 4096

_ffi: Any = _cffi_backend.FFI()
_pick = random.Random(0).randrange


class Block:
    """A buffer that starts on a page."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, self.allocate(size)
        self.idle_references = self.references()

    def allocate(self, size: int) -> Any:
        padded = np.empty(size + ALIGNMENT, np.uint8)
        # Not a NumPy view: views of a view hold a reference to its base, so its own count would miss them.
        return _ffi.buffer(_ffi.from_buffer(padded[-padded.ctypes.data % ALIGNMENT :]), size)

    def references(self) -> object:
        return sys.getrefcount(self.memory)

    def is_reusable(self) -> bool:
        """False if the last holder resized or shared it."""
        return True


# Single list operations are atomic, so there is no lock for a fork or an interrupt to leave held.
_blocks: list[Block] = []


def take(size: int, kind: type[Block] = Block) -> Any:
    """`size` uninitialised bytes, which stay the caller's for as long as anything refers to them."""
    for block in reversed(_blocks):
        if block.size == size and type(block) is kind and block.references() == block.idle_references:
            try:
                _blocks.remove(block)
            except ValueError:  # another thread was quicker
                continue
            if block.references() == block.idle_references and block.is_reusable():
                memory = block.memory
                _blocks.append(block)
                return memory
    memory = (block := kind(size)).memory
    if size <= MAX_BYTES:
        while (count := len(_blocks)) >= MAX_BLOCKS or size + sum(b.size for b in _blocks) > MAX_BYTES:
            # Evict at random: LRU would always miss in a training loop that outgrows the pool.
            del _blocks[(at := _pick(count or 1)) : at + 1]
        _blocks.append(block)
    return memory


def release() -> None:
    """Give the idle blocks, and the cpu back end's scratch memory, back to the system."""
    _blocks.clear()
    release_arenas()
