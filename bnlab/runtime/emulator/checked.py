"""A compiled CUDA text whose every access is checked for bounds, alignment and order, and can be recorded."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bnlab.errors import KernelError
from bnlab.runtime.emulator import faults, recording, variables
from bnlab.runtime.emulator.build import FILLS_LOCALS, Flavour, as_cpp, assemble, entry_points, unset_locals
from bnlab.runtime.emulator.instrument import has_bit_fields
from bnlab.runtime.emulator.limits import Dim3
from bnlab.runtime.emulator.module import Module
from bnlab.runtime.emulator.trial import Purpose, Trial

MAX_BLOCKS, MAX_THREADS = 2**26, 2**32  # in a launch: more would run for many minutes


@dataclass(frozen=True)
class Buffer:
    name: str
    shared: bool
    bytes: int
    itemsize: int
    skew: int  # how far its start lies past an aligned address

    @staticmethod
    def of(facts: faults.Fault) -> "Buffer":
        name = facts.text.decode(errors="replace")
        return Buffer(name, facts.space == faults.SHARED, facts.extent, facts.item, facts.skew)


@dataclass
class Findings:
    """What a launch left besides its results."""

    warning: str = ""
    records: np.ndarray | None = None  # see recording.py
    tallies: np.ndarray | None = None
    buffers: list[Buffer] = field(default_factory=list)


class _Counted(Module):
    flavour: Flavour = "counted"


class CheckedModule(Module):
    """Kernels work on guarded copies of the arrays, which are written back only if all went well."""

    flavour: Flavour = "checked"
    record = False
    timeout = 0.0  # seconds for each block. Setting it takes over the process's signals.
    printed = ""  # what the last launch gave to printf

    @cached_property
    def _counted(self) -> Module:
        return _Counted(self.unit, list(self.entries))

    def _launch(self, name: str, grid: Dim3, block: Dim3, args: Sequence[Any], shared: int) -> Findings:
        self.printed = ""
        if math.prod(grid) > MAX_BLOCKS or math.prod(grid + block) > MAX_THREADS:
            raise KernelError(
                f"Grid {grid} with block {block} is legal, but too large for the emulator, "
                "which checks at most "
                f"{MAX_BLOCKS:,} blocks and {MAX_THREADS:,} threads. Try {name} on a smaller case."
            )
        counted = self._counted if self.record else None  # loading it runs code, which a launch would check
        try:
            return self._examine(Trial(self, name, grid, block, args, shared, self.timeout), counted)
        except KernelError:
            self.library.emu_undo()
            raise
        finally:
            self.library.emu_release()

    def _examine(self, trial: Trial, counted: Module | None) -> Findings:
        """Runs a launch several times from the same start. Only the last run's writes to variables stay."""
        library = self.library
        fault = trial.attempt(self, Purpose.CHECK)
        self.printed = (ctypes.c_char * 2**20).in_dll(library, "emu_printed").value.decode(errors="replace")
        findings = Findings(self._explain("emu_warning", trial.name, trial.grid, trial.block))
        if fault and FILLS_LOCALS and not isinstance(fault, faults.Crash):
            library.emu_undo()
            if str(other := trial.attempt(self, Purpose.CHECK, zeros=True)) != str(fault):
                kind = faults.Crash if isinstance(other, faults.Crash) else KernelError
                raise kind(f"{findings.warning or self._unset(trial, 'a fault')}\n{fault}")
        if fault:
            raise fault
        # Copying a struct reads its padding, and storing a bit-field reads its neighbours. Such a read of
        # unwritten memory deserves its warning only if the results depend on it.
        warned = faults.Fault.in_dll(library, "emu_warning").kind
        doubtful = warned == b"gap" or (warned == b"unwritten" and has_bit_fields(self.code))
        results, wrote_variables = trial.results(), library.emu_undo()
        if library.emu_relied_on_turns():
            trial.run(self, Purpose.REVERSE)
            library.emu_undo()
        if counted:
            variables.mirror(self, counted)
            trial.run(counted, Purpose.RECORD)
            findings.records = recording.records(self._list("emu_records", recording.RECORD), counted.path)
            findings.tallies = recording.tallies(self._list("emu_tallies", recording.TALLY), counted.path)
            findings.buffers = self._buffers()
        watched = wrote_variables or doubtful
        if watched or (FILLS_LOCALS and not findings.warning):
            if fault := trial.attempt(self, Purpose.CHECK if watched else Purpose.RUN, zeros=True):
                raise type(fault)(f"{findings.warning or self._unset(trial, 'a fault')}\n{fault}")
            element = trial.first_change(results)
            if element and not findings.warning:
                raise KernelError(self._unset(trial, element))
            if doubtful and not element:
                findings.warning = ""
        trial.write_back(results)
        return findings

    def _unset(self, trial: Trial, what: str) -> str:
        text = assemble(self.unit, as_cpp(self.unit, self.code, "fast")) + entry_points([trial.name])
        return faults.unset_local(trial.name, what, unset_locals(text), self.unit.listing)

    def _list(self, function: str, dtype: np.dtype) -> bytes:
        first = ctypes.c_void_p()
        count = self.library[function](ctypes.byref(first))
        return ctypes.string_at(first, count * dtype.itemsize)

    def _buffers(self) -> list[Buffer]:
        facts, buffers = faults.Fault(), list[Buffer]()
        while self.library.emu_region(len(buffers), ctypes.byref(facts)):
            buffers.append(Buffer.of(facts))
        return buffers
