"""The cpu back end: generated C++, and one native call for a whole program."""

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import _cffi_backend
import numpy as np

from bnlab.codegen import render
from bnlab.codegen.program import Program, Target
from bnlab.runtime import cxx
from bnlab.runtime.arrays.libraries import Dims, Kind, NumPy, Torch
from bnlab.runtime.blas import multiply
from bnlab.runtime.cpu import threads
from bnlab.runtime.interface import Bound

FLAGS = ("-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-Wno-psabi")
_USUAL_CACHE_BYTES = 16 << 20

# cffi's compiled FFI, which its out-of-line modules use: no C parser to import and no Python wrappers.
_ffi: Any = _cffi_backend.FFI()
_libraries: WeakKeyDictionary[Program, Any] = WeakKeyDictionary()
_interrupted = threading.local()


class Cpu:
    name = "cpu"
    target: Target = "cpp"

    def workplace(self, kind: Kind) -> Kind:
        return kind if kind.device is None else NumPy()

    def facts(self, kind: Kind) -> dict[str, int]:
        return {"cache_bytes": _cache_bytes(), "threads": threads.get_num_threads()}

    def pointer(self, kind: Kind, order: Dims) -> Callable[[Any], Any]:
        # Native code reads a NumPy array's data pointer from the object, as PyArray_DATA does: it is the
        # first field after the header. cffi's from_buffer would add a quarter to a small call.
        return kind.address if isinstance(kind, Torch) else id

    def bind(self, program: Program, symbols: Mapping[str, int], kind: Kind, strategy: str | None) -> Bound:
        program = program.decided(symbols, strategy)
        if program not in _libraries:
            units = render.units(program)
            units[-1] += render.template("packed.cpp", program=program, header_bytes=object.__basicsize__)
            library = ctypes.CDLL(str(cxx.build_library(units, FLAGS, jobs=threads.get_num_threads())))
            constants = [np.ascontiguousarray(buffer.data, buffer.dtype) for buffer in program.constants]
            _libraries[program] = library, constants
        library, constants = _libraries[program]
        for_torch = isinstance(kind, Torch)
        entry = ctypes.cast(
            library.run_on_addresses if for_torch else library.run_on_arrays, ctypes.c_void_p
        ).value
        # The fields of struct Bound, in templates/host.cpp.
        fields = [
            threads.parallel_for(for_torch),
            int(_ffi.cast("long long", _product())),
            symbols["cache_bytes"],
            threads.count_address(),
        ]
        fields += [symbols[size.name] for size in program.sizes] + [each.ctypes.data for each in constants]
        fields += threads.arena_functions()
        run = partial(_ffi.cast("int(*)(long long*, char*)", entry), _ffi.new("long long[]", fields))
        layout = struct.Struct(f"{len(program.inputs + program.outputs)}P{len(program.reals)}d")
        return Bound(program, run, _fail, layout.pack)


def backend() -> Cpu:
    cxx.compiler()
    return Cpu()


def _fail(status: int) -> None:
    raise MemoryError("No memory is left for intermediate values.") if status == 1 else _interrupted.error


@cache
def _product() -> Any:
    def product(size: int, a: Any, b: Any, out: Any, m: int, k: int, n: int, *transposed: int) -> int:
        a, b, out = (
            np.frombuffer(_ffi.buffer(pointer, count * size), f"f{size}")
            for pointer, count in ((a, m * k), (b, k * n), (out, m * n))
        )
        with np.errstate(all="ignore"):
            multiply(a, b, out, m, k, n, *transposed)
        return 0

    def remember(_: Any, error: BaseException, __: Any) -> None:
        _interrupted.error = error

    c_type = "int(int, void*, void*, void*, long long, long long, long long, int, int)"
    return _ffi.callback(c_type, product, error=1, onerror=remember)


@cache
def _cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max(
        (int(size.read_text().strip().rstrip("K")) << 10 for size in sizes), default=_USUAL_CACHE_BYTES
    )
