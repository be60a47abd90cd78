"""The threads of the cpu back end (pool.cpp), and the scratch memory that all programs share."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

from bnlab.errors import InputError
from bnlab.runtime.cxx import build_library

MAX_THREADS = 256
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags

_chosen: int | None = None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def get_num_threads() -> int:
    """What set_num_threads set; else BNLAB_NUM_THREADS, OMP_NUM_THREADS, or the cores that we may use."""
    if _chosen is not None:
        return _chosen
    for variable in ("BNLAB_NUM_THREADS", "OMP_NUM_THREADS"):
        if (text := os.environ.get(variable, "").strip()).isdecimal() and int(text):
            return min(int(text), MAX_THREADS)
    return min(usable_cores(), MAX_THREADS)


def set_num_threads(count: int) -> None:
    """Set the most threads that the cpu back end uses. Results don't depend on it."""
    global _chosen
    if not hasattr(count, "__index__") or not 1 <= count <= MAX_THREADS:
        raise InputError(f"The thread count must be a whole number from 1 to {MAX_THREADS}, not {count!r}.")
    _chosen = int(count)
    if _pool.cache_info().currsize:
        _pool().set_threads(_chosen)


@cache
def _pool() -> ctypes.CDLL:
    arenas = Path(__file__).parents[2] / "codegen/templates/arenas.cpp"  # standalone code has it too
    source = (
        Path(__file__).with_name("pool.cpp").read_text().replace('#include "arenas.cpp"', arenas.read_text())
    )
    library = ctypes.CDLL(str(build_library(source)))
    library.set_threads(get_num_threads())
    return library


@cache
def parallel_for(for_torch: bool) -> int:
    """The address of the function that shares tasks among threads."""
    function = _pool().parallel_for
    if for_torch and sys.platform == "linux" and not _forked():
        from bnlab.torch_private import LIBRARY

        if LIBRARY and hasattr(torch := ctypes.CDLL(LIBRARY), "GOMP_parallel"):
            _pool().set_openmp(torch.GOMP_parallel, torch.omp_get_thread_num)
            function = _pool().parallel_for_openmp
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def count_address() -> int:
    """Where native code finds the thread count, which may change between its calls."""
    return ctypes.c_longlong.in_dll(_pool(), "thread_count").value


def arena_functions() -> list[int]:
    """The addresses of the functions that take an arena and return it."""
    return list((ctypes.c_longlong * 2).in_dll(_pool(), "arena_functions"))


def release_arenas() -> None:
    if _pool.cache_info().currsize:
        _pool().release_arenas()


def _forked() -> bool:
    """OpenMP hangs in a child of fork. The pool sees forks itself, but only once it is loaded."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
