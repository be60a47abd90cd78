"""A compiled CUDA text, launched in this process."""

import ctypes
import itertools
import os
import re
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from bnlab.errors import CompileError, InputError, KernelError
from bnlab.runtime.emulator import faults, signature
from bnlab.runtime.emulator.build import Flavour, as_cpp, build
from bnlab.runtime.emulator.declarations import only
from bnlab.runtime.emulator.limits import Dim3, check_launch
from bnlab.runtime.emulator.preprocess import Source, Unit, preprocess
from bnlab.runtime.emulator.source import kernels

_OWN_SYMBOLS_FIRST = getattr(os, "RTLD_DEEPBIND", 0)  # glibc has functions with the names of two hooks
_turn = threading.RLock()  # the scheduler and every kernel's shared memory exist once


def _new_lock() -> None:
    global _turn
    _turn = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_new_lock)


class Module:
    """The kernels named in `entries`, or all of them, compiled for speed."""

    flavour: Flavour = "fast"

    def __init__(self, source: str | Source | Unit, entries: Sequence[str] = ()) -> None:
        self.unit = unit = preprocess(source)
        names, self.code = kernels(unit), unit.text
        if entries:  # the rest may be host code, or use what the emulator lacks
            self.code = only(unit.text, re.findall(r"\w+", " ".join(entries)), host=False)
        entries = entries or list(names)
        self.cpp = as_cpp(unit, self.code, self.flavour)
        self.path = build(unit, self.cpp, entries, self.flavour)
        try:
            with _turn:
                self.library = ctypes.CDLL(str(self.path), _OWN_SYMBOLS_FIRST)
        except OSError as error:
            raise CompileError(f"The kernel does not link. Is a function never defined? {error}") from None
        self.library.emu_launch.restype = ctypes.c_bool
        self.entries = {name: self.library[f"emu_run_{i}"] for i, name in enumerate(entries)}
        self.parameters = {}
        for i, name in enumerate(entries):
            report = self.library[f"emu_signature_{i}"]
            report.restype = ctypes.POINTER(ctypes.c_size_t)
            codes = list(itertools.takewhile(bool, report()))
            self.parameters[name] = signature.decode(codes, names.get(signature.plain(name), []))

    def launch(self, name: str, grid: Any, block: Any, args: Sequence[Any], shared: int = 0) -> Any:
        """Run a kernel. A pointer takes a NumPy array, an address or None; numbers are converted."""
        grid, block = check_launch(name, grid, block, shared)
        if name not in self.entries:
            raise InputError(f"No kernel is named {name!r}. The source has: {', '.join(self.entries)}.")
        if len(args) != len(self.parameters[name]):
            raise InputError(f"{name} takes {len(self.parameters[name])} arguments, not {len(args)}.")
        with _turn:
            return self._launch(name, grid, block, args, shared)

    def _launch(self, name: str, grid: Dim3, block: Dim3, args: Sequence[Any], shared: int) -> Any:
        values = [_value(arg, parameter) for arg, parameter in zip(args, self.parameters[name], strict=True)]
        pointers = (ctypes.c_char_p * len(values))(*values)
        if self.library.emu_launch(self.entries[name], pointers, (ctypes.c_uint * 6)(*grid, *block)):
            crashed = faults.Fault.in_dll(self.library, "emu_fault").kind in faults.SIGNALS
            raise (faults.Crash if crashed else KernelError)(self._explain("emu_fault", name, grid, block))

    def _explain(self, which: str, name: str, grid: Dim3, block: Dim3) -> str:
        fault = faults.Fault.in_dll(self.library, which)
        story = faults.Story(fault, name, grid, block, self.unit.listing, self.cpp, self.path)
        return story.tell() if fault.kind else ""


def _value(arg: Any, parameter: signature.Parameter) -> bytes:
    if parameter.pointer:
        return np.uintp(arg.ctypes.data if isinstance(arg, np.ndarray) else arg or 0).tobytes()
    return arg if isinstance(arg, bytes) else np.asarray(arg, parameter.dtype).tobytes()
