"""CUDA's limits on a launch, the same from compute capability 5.0 on."""

import math
import operator
from typing import Any

from bnlab.errors import InputError, KernelError

Dim3 = tuple[int, int, int]

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_SHARED = 48 * 1024


def check_launch(name: str, grid: Any, block: Any, shared: Any = 0) -> tuple[Dim3, Dim3]:
    """The grid and the block as three sizes each, if CUDA would accept them."""
    grid, block = _dim3(grid, "grid"), _dim3(block, "block")
    illegal = f"Illegal launch of {name} with grid {grid} and block {block}:"
    if math.prod(block) > MAX_THREADS:
        raise KernelError(
            f"{illegal} a block has at most {MAX_THREADS} threads, not {math.prod(block)}. "
            "Use more blocks, or let each thread loop."
        )
    for what, sizes, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        for axis, size, limit in zip("xyz", sizes, limits, strict=True):
            if size < 1:
                raise KernelError(
                    f"{illegal} {what}.{axis} must be at least 1. Skip the launch if there is no work."
                )
            if size > limit:
                remedy = "Let each block loop." if axis == "x" else f"Put the long axis on {what}.x."
                raise KernelError(f"{illegal} {what}.{axis} is at most {limit}, not {size}. {remedy}")
    if not 0 <= _integer(shared, "shared") <= MAX_SHARED:
        raise KernelError(f"{illegal} a block has 0 to {MAX_SHARED} bytes of shared memory, not {shared}.")
    return grid, block


def _dim3(sizes: Any, what: str) -> Dim3:
    given = [_integer(size, what) for size in (sizes if isinstance(sizes, tuple | list) else [sizes])]
    if not 1 <= len(given) <= 3:
        raise InputError(f"{what} takes one to three sizes, not {sizes!r}.")
    x, y, z, *_ = *given, 1, 1
    return x, y, z


def _integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(
            f"{what} takes whole numbers, not {value!r:.80}. To round up, write (n + size - 1) // size."
        ) from None
