"""A direct binding of cuDNN's BatchNorm calls. CuPy 14 has none, and PyTorch steers round cuDNN's limits."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import cffi

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from bnlab.errors import BackendError, BnlabError

DECLARATIONS = Path(__file__).with_suffix(".h").read_text()
SUCCESS = "CUDNN_STATUS_SUCCESS"
_DATA_TYPES = {FLOAT32: "FLOAT", FLOAT64: "DOUBLE", FLOAT16: "HALF", BFLOAT16: "BFLOAT16"}

ffi: Any = cffi.FFI()
ffi.cdef(DECLARATIONS)


class CudnnError(BnlabError):
    """A call returned something other than success. `status` is cuDNN's own name for it."""

    def __init__(self, function: str, status: str) -> None:
        super().__init__(f"{function} returned {status}.")
        self.status = status


def wheel_files(pattern: str) -> list[Path]:
    """Files of the installed nvidia-cudnn wheel, such as "include/*.h"."""
    return [file for folder in sys.path for file in sorted(Path(folder, "nvidia/cudnn").glob(pattern))]


def load(path: str | Path | None = None) -> Library:
    """The library at `path`, else at $BNLAB_CUDNN, else the wheel's, else the system's cuDNN 9."""
    if named := path or os.environ.get("BNLAB_CUDNN"):
        return _load(os.path.abspath(named) if os.path.exists(named) else str(named))
    return _load(str(next(iter(wheel_files("lib/libcudnn.so.*")), "libcudnn.so.9")))


class Library:
    """One cuDNN. Loading it and reading its version need no GPU."""

    def __init__(self, path: str) -> None:
        try:
            self.c = ffi.dlopen(path)
            number = self.c.cudnnGetVersion()
        except (OSError, AttributeError) as error:
            raise BackendError(
                f"Can't load cuDNN from {path}: {str(error).split('.  Additionally')[0]}. Install the "
                "nvidia-cudnn wheel for your CUDA, or set BNLAB_CUDNN to the path of a libcudnn.so."
            ) from error
        major, rest = divmod(number, 10000 if number >= 90000 else 1000)  # cuDNN 9 added a digit
        self.version = f"{major}.{rest // 100}.{rest % 100}"

    def call(self, function: str, *args: Any) -> None:
        if status := getattr(self.c, function)(*args):
            raise CudnnError(function, ffi.string(self.c.cudnnGetErrorString(status)).decode())

    def result(self, ctype: str, function: str, *args: Any) -> Any:
        """Call a function whose last parameter receives a `ctype`."""
        out = ffi.new(f"{ctype} *")
        self.call(function, *args, out)
        return out[0]

    @cached_property
    def handle(self) -> Any:
        return self.result("cudnnHandle_t", "cudnnCreate")

    def set_stream(self, stream: int) -> None:
        self.call("cudnnSetStream", self.handle, ffi.cast("cudaStream_t", stream))

    def descriptor(self, dtype: DType, shape: Sequence[int], channels_last: bool = False) -> Any:
        """A dense tensor of rank 4 or 5."""
        made = self.result("cudnnTensorDescriptor_t", "cudnnCreateTensorDescriptor")
        tensor = ffi.gc(made, self.c.cudnnDestroyTensorDescriptor)
        data_type = getattr(self.c, f"CUDNN_DATA_{_DATA_TYPES[dtype]}")
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if channels_last:
            strides[1:] = [1, *(stride * shape[1] for stride in strides[2:])]
        if len(shape) == 4:
            self.call("cudnnSetTensor4dDescriptorEx", tensor, data_type, *shape, *strides)
        else:
            self.call("cudnnSetTensorNdDescriptor", tensor, data_type, len(shape), list(shape), strides)
        return tensor


_load = cache(Library)
