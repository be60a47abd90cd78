"""A compiled CUDA text whose every access is checked for bounds, alignment and order, and can be recorded."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnlab.errors import KernelError
from bnlab.runtime.emulator import faults
from bnlab.runtime.emulator.limits import Dim3
from bnlab.runtime.emulator.module import Module
from bnlab.runtime.emulator.spans import spans

MAX_RECORDS = 2_000_000
MAX_BLOCKS, MAX_THREADS = 2**26, 2**32  # in a launch: more would run for many minutes
# emu::Record of native/memory.cpp; `line` is filled in here.
RECORD = np.dtype(
    [("block", "i8"), ("offset", "i8")]
    + [(name, "i4") for name in ("thread", "buffer", "bytes", "kind", "site", "line")]
)


@dataclass(frozen=True)
class Buffer:
    name: str
    shared: bool
    bytes: int
    itemsize: int
    skew: int  # how far its start lies past an aligned address


@dataclass
class Findings:
    """What a launch left besides its results."""

    warning: str = ""
    records: np.ndarray | None = None
    buffers: list[Buffer] = field(default_factory=list)


class CheckedModule(Module):
    """Kernels work on fenced-off copies of the arrays, which are written back only if all went well."""

    checked = True
    record = False
    timeout = 0.0  # seconds for each block. Setting it takes over the process's signals.

    def printed(self) -> str:
        """What the last launch gave to printf."""
        return (ctypes.c_char * 2**20).in_dll(self.library, "emu_printed").value.decode(errors="replace")

    def _launch(self, name: str, grid: Dim3, block: Dim3, args: Sequence[Any], shared: int) -> Findings:
        if math.prod(grid) > MAX_BLOCKS or math.prod(grid + block) > MAX_THREADS:
            raise KernelError(
                f"Grid {grid} with block {block} is legal, but too large for the emulator, "
                "which checks at most "
                f"{MAX_BLOCKS:,} blocks and {MAX_THREADS:,} threads. Try {name} on a smaller case."
            )
        library, size = self.library, ctypes.c_size_t
        library.emu_buffer.restype = ctypes.c_void_p
        library.emu_region.restype = ctypes.c_bool
        library.emu_reset(library.emu_label, size(shared), size(MAX_RECORDS if self.record else 0))
        parameters, args = self.parameters[name], list(args)
        arrays = {
            i: arg for i, arg in enumerate(args) if parameters[i].pointer and isinstance(arg, np.ndarray)
        }
        groups = spans({i: (array.ctypes.data, array.nbytes) for i, array in arrays.items()})
        for span in groups:
            label = "/".join(parameters[i].name for i in span.members).encode()
            item = arrays[next(iter(span.members))].itemsize
            copy = library.emu_buffer(label, size(span.start), size(span.bytes), size(item), size(span.skew))
            if not copy:
                raise KernelError(f"The emulator has no room for {label.decode()}. Launch on smaller arrays.")
            for i, offset in span.members.items():
                args[i] = copy + offset
        if self.timeout:
            library.emu_watch(ctypes.c_double(self.timeout))
        try:
            super()._launch(name, grid, block, args, shared)
        finally:
            if self.timeout:
                library.emu_watch(ctypes.c_double(0))
        for i, span in enumerate(groups):
            library.emu_write_back(i, size(span.start))
        findings = Findings(self._explain("emu_warning", name, grid, block))
        if self.record:
            findings.records, findings.buffers = self._records(), self._buffers()
        library.emu_reset(library.emu_label, size(0), size(0))
        return findings

    def _records(self) -> np.ndarray:
        first = ctypes.c_void_p()
        count = self.library.emu_records(ctypes.byref(first))
        records = np.frombuffer(ctypes.string_at(first, count * RECORD.itemsize), RECORD).copy()
        sites, which = np.unique(records["site"], return_inverse=True)
        records["line"] = np.array(faults.lines_at(self.path, sites.tolist()), np.int32)[which]
        return records

    def _buffers(self) -> list[Buffer]:
        facts, buffers = faults.Fault(), list[Buffer]()
        while self.library.emu_region(len(buffers), ctypes.byref(facts)):
            name = facts.text.decode(errors="replace")
            buffers.append(Buffer(name, facts.kind == b"shared", facts.extent, facts.item, facts.skew))
        return buffers
