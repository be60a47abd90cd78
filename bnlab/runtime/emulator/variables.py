"""Carries the values of __device__ variables from launch to launch, and so from process to process."""

import ctypes
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from bnlab.runtime.emulator.module import Module
from bnlab.runtime.emulator.trial import memory_at

_REACH = 2**28  # a 64-bit word this near to the library is taken for a pointer into it
_SAVED = np.dtype([("address", np.intp), ("bytes", np.intp), ("before", "V16")])  # emu::Saved of races.cpp

_SYMBOL = re.compile(
    r"(?m)^(\S+?) *\|(\w+)\|.*\|(\w+)\|.*\|(\S+)$"
)  # name, offset, size and section, from nm
_NOT_THE_USERS = re.compile(r"3emu|^emu_|^__|\.|^_ZN?St")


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


def mirror(source: Module, target: Module) -> None:
    """Copies the values of the variables to `target`, which is another build of the same text."""
    theirs, ours = _symbols(source.path), _symbols(target.path)
    if not (names := sorted(theirs.keys() & ours.keys(), key=theirs.__getitem__)):
        return
    old = np.array([_base(source) + theirs[name][0] for name in names])
    new = np.array([_base(target) + ours[name][0] for name in names])
    sizes = np.array([theirs[name][1] for name in names])
    for name, start, to in zip(names, old.tolist(), new.tolist(), strict=True):
        if not (theirs[name][2] and ours[name][2]) or _NOT_THE_USERS.search(name):
            continue
        size = min(theirs[name][1], ours[name][1])
        memory = memory_at(to, size)
        memory[:] = memory_at(start, size)
        words = memory[: size - size % 8].view(np.intp)  # one may point to a variable or a function
        near = np.flatnonzero((old[0] <= words) & (words <= old[-1] + sizes[-1]))
        symbol = np.searchsorted(old, words[near], "right") - 1
        words[near] += np.where(words[near] <= (old + sizes)[symbol], (new - old)[symbol], 0)


@cache
def _symbols(library: Path) -> dict[str, tuple[int, int, bool]]:
    """Each one's offset from emu_label, its size, and whether it can be written."""
    if not (tool := shutil.which("nm")):
        return {}
    table = subprocess.run([tool, "--format=sysv", str(library)], capture_output=True, text=True).stdout
    found = {
        name: (int(at, 16), int(size, 16), section) for name, at, size, section in _SYMBOL.findall(table)
    }
    return {
        name: (at - found["emu_label"][0], size, section in (".data", ".bss"))
        for name, (at, size, section) in found.items()
    }


def _base(module: Module) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(module.library, "emu_label"))


def _window(module: Module, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The memory from the first offset to the last, and their indices in it."""
    at = offsets - offsets[0]
    return memory_at(_base(module) + int(offsets[0]), int(at[-1]) + 1), at


def _read(module: Module, offsets: np.ndarray) -> Variables:
    memory, at = _window(module, offsets)
    return Variables(_base(module), offsets, memory[at])
