"""Takes in users' arrays: what they are, and how they lie in memory."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnlab.dtypes import DType
from bnlab.errors import InputError
from bnlab.optional import require
from bnlab.runtime.arrays.libraries import CuPy, Dims, Kind, NumPy, Torch, dense_strides

KINDS = ("numpy", "torch", "torch-cuda", "cupy")
_DLPACK_CUDA = 2


@dataclass(frozen=True)
class Description:
    kind: Kind
    shape: Dims
    dtype: DType
    strides: Dims  # in bytes
    negated: bool = False

    @property
    def on_device(self) -> bool:
        return self.kind.device is not None

    @property
    def order(self) -> Dims:
        """The axes from slowest to fastest."""
        axes = tuple(range(len(self.shape)))
        if self.is_dense(axes) or any(
            n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True)
        ):
            return axes
        return tuple(sorted(axes, key=lambda axis: (-abs(self.strides[axis]), self.shape[axis] == 1)))

    def is_dense(self, order: Dims) -> bool:
        """Whether the elements fill their memory, with the axes in this order."""
        expected = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return 0 in self.shape or all(
            n == 1 or have == want * self.dtype.itemsize for n, have, want in expected
        )

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes that the elements span, counted from the first element's address."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.dtype.itemsize


def _is(array: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(array, getattr(sys.modules[module], name))


def kind_of(array: Any) -> Kind:
    if _is(array, "torch", "Tensor"):
        return Torch(array.device.index if array.is_cuda else None)
    return CuPy(array.device.id) if _is(array, "cupy", "ndarray") else NumPy()


def describe(array: Any) -> Description:
    kind = kind_of(array)
    return Description(
        kind, tuple(array.shape), kind.dtype(array), kind.byte_strides(array), kind.is_negated(array)
    )


def as_array(value: Any, what: str) -> Any:
    """`value` itself if it is a NumPy, PyTorch or CuPy array, or else one made from it."""
    if _is(value, "torch", "Tensor"):
        if (
            value.device.type not in ("cpu", "cuda")
            or str(value.layout) != "torch.strided"
            or value.is_nested
        ):
            raise InputError(
                f"{what} must be a dense tensor on the CPU or a CUDA device, "
                f"but it is {'nested' if value.is_nested else value.layout} on {value.device}."
            )
        if type(value).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            raise InputError(
                f"{what} is a {type(value).__name__}, with no memory of its own: pass a plain tensor."
            )
        return value
    if _is(value, "cupy", "ndarray"):
        return value
    if _is(value, "numpy.ma", "MaskedArray"):
        raise InputError(f"{what} is a masked array, and BN can't leave values out: pass {what}.filled(...).")
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA:
        return require("cupy", "A GPU array").from_dlpack(value)
    try:
        # Plain Python numbers have no dtype of their own to keep.
        array = np.asarray(value, np.float64 if isinstance(value, list | tuple | int | float) else None)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind in "OUS":
        raise InputError(f"{what} must be a NumPy, PyTorch or CuPy array, not {type(value).__name__}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def convert(array: Any, kind: Kind) -> Any:
    """The same values as an array of `kind`, sharing memory where the libraries can."""
    have = kind_of(array)
    return array if have == kind else kind.from_numpy(have.to_numpy(array))


def to_numpy(array: Any) -> np.ndarray:
    return convert(as_array(array, "The value"), NumPy())


def from_numpy(array: np.ndarray, kind: str) -> Any:
    """`kind` is one of KINDS. A GPU array goes to its library's current device."""
    if kind not in KINDS:
        raise InputError(f"Unknown kind of array {kind!r}: use one of {', '.join(KINDS)}.")
    if kind == "cupy":
        return CuPy(require("cupy", "A GPU array").cuda.runtime.getDevice()).from_numpy(array)
    if kind == "torch-cuda":
        return Torch(require("torch", "A tensor").cuda.current_device()).from_numpy(array)
    return Torch().from_numpy(array) if kind == "torch" else array
