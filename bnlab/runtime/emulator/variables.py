"""Carries the values of __device__ variables from launch to launch, and so from process to process."""

import ctypes
from dataclasses import dataclass

import numpy as np

from bnlab.runtime.emulator.module import Module
from bnlab.runtime.emulator.trial import memory_at

_REACH = 2**28  # a 64-bit word this near to the library is taken for a pointer into it
_SAVED = np.dtype([("address", np.intp), ("bytes", np.intp), ("before", "V16")])  # emu::Saved of races.cpp


@dataclass(frozen=True)
class Variables:
    """The bytes of a library that launches have written."""

    base: int  # the address of the library's emu_label, which the offsets count from
    offsets: np.ndarray  # sorted
    values: np.ndarray


def swap_in(module: Module, variables: Variables) -> Variables:
    """Stores the values in the library, and returns those that it held."""
    held = _read(module, variables.offsets)
    memory, at = _window(module, variables.offsets)
    memory[at] = variables.values
    if held.base != variables.base:  # a variable may point to another, which has moved with the library
        starts = at[variables.offsets % 8 == 0]
        words = starts[np.isin(starts + 7, at)][:, None] + np.arange(8)
        pointers = memory[words].view(np.intp)
        pointers[(variables.base - _REACH < pointers) & (pointers < variables.base + _REACH)] += (
            held.base - variables.base
        )
        memory[words] = pointers.view(np.uint8)
    return held


def take(module: Module, earlier: Variables | None) -> Variables | None:
    """The values after a launch, whose writes to the library are then undone."""
    first = ctypes.c_void_p()
    if not (count := module.library.emu_overwritten(ctypes.byref(first))):
        return earlier
    cells = np.frombuffer(ctypes.string_at(first, count * _SAVED.itemsize), _SAVED)
    within = np.arange(cells["bytes"].max())
    offsets = (cells["address"][:, None] - _base(module) + within)[within < cells["bytes"][:, None]]
    offsets = np.sort(np.r_[offsets, earlier.offsets] if earlier else offsets, kind="stable")
    variables = _read(module, offsets[np.r_[True, np.diff(offsets) > 0]])
    module.library.emu_undo()
    return variables


def _base(module: Module) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(module.library, "emu_label"))


def _window(module: Module, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The memory from the first offset to the last, and their indices in it."""
    at = offsets - offsets[0]
    return memory_at(_base(module) + int(offsets[0]), int(at[-1]) + 1), at


def _read(module: Module, offsets: np.ndarray) -> Variables:
    memory, at = _window(module, offsets)
    return Variables(_base(module), offsets, memory[at])
