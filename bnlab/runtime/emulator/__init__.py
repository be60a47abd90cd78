"""Runs CUDA text on the CPU: one fiber per CUDA thread, barriers and warp shuffles as yields."""

from functools import cache

from bnlab.runtime.emulator.module import Module


@cache
def load(source: str) -> Module:
    """Compile the kernels of `source`, to be launched in this process with no checks on memory."""
    return Module(source)
