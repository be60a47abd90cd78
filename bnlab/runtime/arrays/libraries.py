"""NumPy, PyTorch and CuPy behind one interface: the few things that a runtime does with an array."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np

from bnlab.dtypes import BFLOAT16, DType
from bnlab.errors import InputError
from bnlab.optional import require
from bnlab.runtime import memory
from bnlab.runtime.cuda import devices

Dims = tuple[int, ...]


def dense_strides(shape: Dims, order: Dims) -> Dims:
    """Strides in elements, where `order` lists the axes from slowest to fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True)
class Kind(ABC):
    """A kind of array: a library, and a device. The defaults suit a library with NumPy's attributes."""

    device: int | None = None  # the GPU's index, or None for the host

    def matcher(self, like: Any) -> Callable[[Any], bool]:
        """Tests an array of the same type for all that a prepared call depends on."""
        raise NotImplementedError

    def dtype(self, array: Any) -> DType:
        return array.dtype

    def byte_strides(self, array: Any) -> Dims:
        return array.strides

    def is_negated(self, array: Any) -> bool:
        """Whether the values are minus what the memory holds, as in the imaginary part of a conjugate."""
        return False

    @property
    @abstractmethod
    def address(self) -> Callable[[Any], int]:
        """A function that gives the address of an array's first element."""

    @abstractmethod
    def allocator(self, shape: Dims, dtype: DType, order: Dims) -> Callable[[], Any]:
        """A function that makes an uninitialised array, dense with its axes in `order`."""

    @abstractmethod
    def assign(self, target: Any, source: Any) -> None:
        """Copy an array of this kind, or a float, into `target`."""

    @abstractmethod
    def to_numpy(self, array: Any) -> np.ndarray: ...

    @abstractmethod
    def from_numpy(self, array: np.ndarray) -> Any: ...

    @property
    def written(self) -> Callable[[tuple[Any, ...]], None] | None:
        """A function to call on arrays that a kernel changed in place, if the library tracks that."""
        return None

    def stream(self) -> Callable[[], int]:
        """A function that gives the handle of the library's current CUDA stream."""
        raise NotImplementedError


@dataclass(frozen=True)
class NumPy(Kind):
    @property
    def address(self) -> Callable[[Any], int]:
        return attrgetter("ctypes.data")

    def allocator(self, shape: Dims, dtype: DType, order: Dims) -> Callable[[], Any]:
        strides = tuple(step * dtype.itemsize for step in dense_strides(shape, order))
        if (size := math.prod(shape) * dtype.itemsize) >= memory.SMALLEST:
            return lambda: np.ndarray(shape, dtype, memory.take(size), 0, strides)
        if order == tuple(sorted(order)):
            return partial(np.empty, shape, dtype)
        return lambda: np.ndarray(shape, dtype, None, 0, strides)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def to_numpy(self, array: Any) -> np.ndarray:
        return array

    def from_numpy(self, array: np.ndarray) -> Any:
        return array


@dataclass(frozen=True)
class CuPy(Kind):
    def matcher(self, like: Any) -> Callable[[Any], bool]:
        layout = attrgetter("shape", "strides", "dtype", "data.device_id")
        expected = layout(like)
        return lambda array: layout(array) == expected

    @property
    def address(self) -> Callable[[Any], int]:
        return attrgetter("data.ptr")

    def allocator(self, shape: Dims, dtype: DType, order: Dims) -> Callable[[], Any]:
        cupy = require("cupy", "A GPU array")
        strides = tuple(step * dtype.itemsize for step in dense_strides(shape, order))

        def allocate() -> Any:
            with devices.on(self.device):
                return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * dtype.itemsize), strides)

        return allocate

    def assign(self, target: Any, source: Any) -> None:
        # As integers, because CuPy's own kernels know bfloat16 only in some builds.
        if isinstance(source, float):
            source = self.from_numpy(np.array([source], target.dtype))
        bits = f"u{target.itemsize}"
        with devices.on(self.device):
            target.view(bits)[...] = source.view(bits).reshape(source.shape if target.ndim else ())

    def to_numpy(self, array: Any) -> np.ndarray:
        order = np.argsort([-step for step in array.strides], kind="stable").tolist()  # `get` would lose it
        with devices.on(self.device):
            host = array.view(_portable(array.dtype)).transpose(order).get()
        return host.view(array.dtype).transpose(np.argsort(order).tolist())

    def from_numpy(self, array: np.ndarray) -> Any:
        cupy = require("cupy", "A GPU array")
        with devices.on(self.device):
            return cupy.asarray(array.view(_portable(array.dtype)), blocking=True).view(array.dtype)

    def stream(self) -> Callable[[], int]:
        current = require("cupy", "A GPU array").cuda.get_current_stream
        return lambda: current(self.device).ptr


@dataclass(frozen=True)
class Torch(Kind):
    def matcher(self, like: Any) -> Callable[[Any], bool]:
        return _private().matcher(like)

    @cached_property
    def _torch(self) -> Any:
        return require("torch", "A tensor")

    @property
    def _device(self) -> Any:
        return self._torch.device("cpu") if self.device is None else self._torch.device("cuda", self.device)

    def dtype(self, array: Any) -> DType:
        try:
            return np.dtype(str(array.dtype).removeprefix("torch."))
        except TypeError:
            raise InputError(
                f"bnlab can't read tensors of dtype {array.dtype}: convert to float32."
            ) from None

    def byte_strides(self, array: Any) -> Dims:
        return tuple(step * array.element_size() for step in array.stride())

    def is_negated(self, array: Any) -> bool:
        return array.is_neg()

    @property
    def address(self) -> Callable[[Any], int]:
        return self._torch.Tensor.data_ptr

    def allocator(self, shape: Dims, dtype: DType, order: Dims) -> Callable[[], Any]:
        torch, strides, size = self._torch, dense_strides(shape, order), math.prod(shape) * dtype.itemsize
        native = getattr(torch, dtype.name)
        if self.device is not None:
            return partial(torch.empty_strided, shape, strides, dtype=native, device=self._device)
        if size < 4 * memory.SMALLEST:
            return _private().cpu_allocator(shape, strides, native)
        # Not a view, which autograd would not let the next layer change in place.
        empty = _private().cpu_allocator((0,), (1,), native)
        return lambda: empty().set_(memory.take(size, _Storage), 0, shape, strides)

    def assign(self, target: Any, source: Any) -> None:
        if isinstance(source, float):
            target.detach().fill_(source)
        else:
            target.detach().copy_(source.detach())

    @property
    def written(self) -> Callable[[tuple[Any, ...]], None]:
        return self._torch.autograd.graph.increment_version

    def to_numpy(self, array: Any) -> np.ndarray:
        dtype = self.dtype(array)
        array = array.detach().resolve_neg().view(getattr(self._torch, _portable(dtype).name))
        return array.numpy(force=True).view(dtype)

    def from_numpy(self, array: np.ndarray) -> Any:
        if not array.flags.writeable or any(step < 0 or step % array.itemsize for step in array.strides):
            array = array.copy()
        tensor = self._torch.from_numpy(array.view(_portable(array.dtype)))
        return tensor.view(getattr(self._torch, array.dtype.name)).to(self._device)

    def stream(self) -> Callable[[], int]:
        return _private().current_stream(self.device)


class _Storage(memory.Block):
    """PyTorch's own memory, so that a result can be resized, freed or shared like any other tensor."""

    def allocate(self, size: int) -> Any:
        return require("torch", "A tensor").UntypedStorage(size, device="cpu")

    def references(self) -> object:
        tensors = _private().storage_users(self.memory)
        return object() if tensors is None else (tensors, super().references())

    def is_reusable(self) -> bool:
        return self.memory.nbytes() == self.size and self.memory.resizable() and not self.memory.is_shared()


@cache
def _private() -> Any:
    return import_module("bnlab.torch_private")


def _portable(dtype: DType) -> DType:
    """A dtype of the same size that every library can exchange."""
    return np.dtype(np.int16) if dtype == BFLOAT16 else dtype
