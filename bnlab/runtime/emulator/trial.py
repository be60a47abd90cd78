"""One checked launch, which can be run several times on copies of its arrays, between guard pages."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from bnlab.errors import KernelError
from bnlab.runtime.emulator.build import copy_functions
from bnlab.runtime.emulator.limits import Dim3
from bnlab.runtime.emulator.module import Module
from bnlab.runtime.emulator.spans import Span, spans


class Purpose(IntEnum):
    """emu::Purpose of native/memory.cpp."""

    CHECK = 0
    REVERSE = 1  # check, with blocks and threads taking their turns from the last to the first
    RECORD = 2
    RUN = 3


class Trial:
    def __init__(
        self,
        module: Module,
        name: str,
        grid: Dim3,
        block: Dim3,
        args: Sequence[Any],
        shared: int,
        timeout: float,
    ) -> None:
        self.name, self.grid, self.block, self.args, self.shared = name, grid, block, list(args), shared
        self.library, self.timeout, self.parameters = module.library, timeout, module.parameters[name]
        self.library.emu_buffer.restype = ctypes.c_void_p
        self.arrays = {
            i: arg for i, arg in enumerate(args) if self.parameters[i].pointer and isinstance(arg, np.ndarray)
        }
        self.copies: list[tuple[Span, np.ndarray]] = []
        for span in spans({i: (array.ctypes.data, array.nbytes) for i, array in self.arrays.items()}):
            label = "/".join(self.parameters[i].name for i in span.members)
            sizes = span.bytes, self.arrays[next(iter(span.members))].itemsize, span.skew
            if not (start := self.library.emu_buffer(label.encode(), *map(ctypes.c_size_t, sizes))):
                raise KernelError(f"The emulator has no room for {label}. Launch on smaller arrays.")
            self.copies.append((span, memory_at(start, span.bytes)))
            for i, offset in span.members.items():
                self.args[i] = start + offset

    def run(self, module: Module, purpose: Purpose) -> None:
        if fault := self.attempt(module, purpose):
            raise fault

    def attempt(self, module: Module, purpose: Purpose, zeros: bool = False) -> KernelError | None:
        """The fault, if there is one. Local and shared memory start as garbage or, with `zeros`, as 0."""
        for span, copy in self.copies:
            copy[:] = memory_at(span.start, span.bytes)
        if not self.library.emu_prepare(
            module.library.emu_label, ctypes.c_size_t(self.shared), purpose, zeros
        ):
            raise KernelError("The emulator has no room for its threads' stacks. Raise `ulimit -v`.")
        copiers = np.array(copy_functions(module.path), np.uintp)
        self.library.emu_copy_functions(copiers.ctypes, ctypes.c_size_t(len(copiers)))
        if self.timeout:
            self.library.emu_watch(ctypes.c_double(self.timeout))
        try:
            Module._launch(module, self.name, self.grid, self.block, self.args, self.shared)
        except KernelError as error:
            return error
        finally:
            self.library.emu_copy_functions(None, ctypes.c_size_t(0))
            if self.timeout:
                self.library.emu_watch(ctypes.c_double(0))
        return None

    def results(self) -> list[np.ndarray]:
        return [copy.copy() for _, copy in self.copies]

    def first_change(self, results: list[np.ndarray]) -> str:
        """The first element in which the last run differs from `results`."""
        for (span, copy), result in zip(self.copies, results, strict=True):
            for i, offset in span.members.items():
                array, parameter = self.arrays[i], self.parameters[i]
                differs = (copy != result)[offset : offset + array.nbytes].reshape(-1, array.itemsize or 1)
                if (
                    differs.any()
                    and (
                        differs := differs[
                            :, _in_use(array.dtype, parameter.dtype is None and array.dtype.kind != "f")
                        ]
                    ).any()
                ):
                    return f"{parameter.name}[{differs.any(1).argmax()}]"
        return ""

    def write_back(self, results: list[np.ndarray]) -> None:
        for (span, _), result in zip(self.copies, results, strict=True):
            if not np.array_equal(
                original := memory_at(span.start, span.bytes), result
            ):  # it may be read-only
                original[:] = result


def memory_at(start: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))


def _in_use(dtype: np.dtype, maybe_padding: bool) -> np.ndarray:
    """Which bytes of an element surely hold a value. A struct's padding is garbage in any program."""
    used = np.full(dtype.itemsize, not (dtype.fields or maybe_padding))
    for kind, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + kind.itemsize] = np.resize(_in_use(kind.base, False), kind.itemsize)
    return used
