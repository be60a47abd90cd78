"""A large matrix product on the GPU. `cupy.matmul` obeys CUPY_TF32, and before 14.3 can't be captured."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from bnlab.dtypes import FLOAT32, DType
from bnlab.errors import BackendError, KernelError
from bnlab.optional import require
from bnlab.runtime.blas import K_CHUNK
from bnlab.runtime.cuda import devices

_lock = threading.Lock()  # a handle has one stream at a time


@cache
def _library() -> Any:
    finder = require("cuda.pathfinder", "A large product on the GPU", "cuda-pathfinder")
    try:
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib("cublas").abs_path)
    except RuntimeError as error:
        raise BackendError(
            "A large product on the GPU needs cuBLAS. Install bnlab's cuda12 or cuda13 extra."
        ) from error


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise KernelError(f"{name} failed with cuBLAS status {status}. Is the GPU's memory full?")


@cache
def _handle(device: int) -> ctypes.c_void_p:
    """A private handle, so that its math mode stays the default, without TF32."""
    with devices.on(device):
        _call("cublasCreate_v2", ctypes.byref(handle := ctypes.c_void_p()))
    return handle


def product(
    device: int, dtype: DType, m: int, k: int, n: int, transpose_a: int, transpose_b: int
) -> Callable[[int, int, int, int], None]:
    """`run(a, b, out, stream)`, on the addresses of row-major matrices, with `device` current."""
    handle = _handle(device)  # now, since graph capture forbids its allocations
    letter, real = ("S", ctypes.c_float) if dtype == FLOAT32 else ("D", ctypes.c_double)
    one, zero, pointer, size = ctypes.byref(real(1)), ctypes.byref(real(0)), ctypes.c_void_p, ctypes.c_int64
    gemm, a_step, b_step = f"cublas{letter}gemm_v2_64", m if transpose_a else k, k if transpose_b else n
    # The strides along K, in bytes.
    a_term, b_term = dtype.itemsize * (m if transpose_a else 1), dtype.itemsize * (1 if transpose_b else n)

    def run(a: int, b: int, out: int, stream: int) -> None:
        with _lock:
            _call("cublasSetStream_v2", handle, pointer(stream))
            for first in range(0, k, K_CHUNK):
                # cuBLAS is column-major, so it is asked for the transpose: out' = b' a'.
                shape = int(transpose_b), int(transpose_a), size(n), size(m), size(min(K_CHUNK, k - first))
                factors = pointer(b + first * b_term), size(b_step), pointer(a + first * a_term), size(a_step)
                _call(gemm, handle, *shape, one, *factors, one if first else zero, pointer(out), size(n))

    return run
