"""cuDNN's BatchNorm: `BatchNorm` on device memory, and the peer's functions on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bnlab.dtypes import FLOAT32, FLOAT64, DType, compute_type
from bnlab.errors import BackendError
from bnlab.peers.cudnn_api import Library, ffi, load
from bnlab.runtime import backends
from bnlab.runtime.arrays import from_numpy, to_numpy

Array = np.ndarray
_NULL = ffi.NULL


def problem() -> str | None:
    if why := backends.problem("cuda"):
        return why
    try:
        load()
    except BackendError as error:
        return str(error)
    return None


def cupy_address(array: Any) -> int:
    return array.data.ptr


class BatchNorm:
    """cuDNN's three passes for one shape, on dense arrays whose pointers `address` gives.

    `mode` is "spatial", "per_activation" or "spatial_persistent". A shape of rank 2 or 3 is padded
    with ones, as cuDNN takes ranks 4 and 5 only. Nothing is allocated here: results go to the arrays given.
    """

    def __init__(
        self,
        library: Library,
        shape: Sequence[int],
        dtype: DType = FLOAT32,
        *,
        mode: str = "spatial",
        channels_last: bool = False,
        address: Callable[[Any], int] = cupy_address,
    ) -> None:
        shape = (*shape, *[1] * (4 - len(shape)))
        inner = shape[2:] if mode == "per_activation" else [1] * len(shape[2:])
        self.library, self.address = library, address
        self.tensor = library.descriptor(dtype, shape, channels_last)
        self.parameters = library.descriptor(compute_type(dtype), (1, shape[1], *inner))
        self.head = (library.handle, getattr(library.c, f"CUDNN_BATCHNORM_{mode.upper()}"))
        scalar = "double *" if dtype == FLOAT64 else "float *"
        self.blend = (ffi.new(scalar, 1), ffi.new(scalar, 0))  # alpha and beta: overwrite the result
        self.buffers: tuple[Any, ...] = ()

    def use_workspace(self, allocate: Callable[[int], Any]) -> None:
        """Switch training to the "Ex" calls, which PyTorch uses. `allocate(n)` gives an array of n bytes."""
        t, p, head = self.tensor, self.parameters, (*self.head, self.library.c.CUDNN_BATCHNORM_OPS_BN)

        def size(what: str, *args: Any) -> int:
            return self.library.result("size_t", f"cudnnGetBatchNormalization{what}Size", *head, *args)

        forward = size("ForwardTrainingExWorkspace", t, t, t, p, _NULL)
        work = max(forward, size("BackwardExWorkspace", t, t, t, _NULL, t, p, _NULL))
        reserve = size("TrainingExReserveSpace", _NULL, t)
        self.held = allocate(work), allocate(reserve)
        self.buffers = (_NULL, self._pointer(self.held[0]), work, self._pointer(self.held[1]), reserve)

    def inference(
        self, x: Any, y: Any, scale: Any, bias: Any, mean: Any, var: Any, *, eps: float = 1e-5
    ) -> None:
        t, at = self.tensor, self._pointer
        self.library.call(
            "cudnnBatchNormalizationForwardInference", *self.head, *self.blend, t, at(x), t, at(y),
            self.parameters, at(scale), at(bias), at(mean), at(var), eps,
        )  # fmt: skip

    def train(
        self, x: Any, y: Any, scale: Any, bias: Any, mean: Any, inv_std: Any, *, eps: float = 1e-5
    ) -> None:
        """Writes y, mean and inv_std. It keeps no running statistics."""
        t, at = self.tensor, self._pointer
        tail = (t, at(y), self.parameters, at(scale), at(bias), 1.0, _NULL, _NULL, eps, at(mean), at(inv_std))
        self._training_call("ForwardTraining", *self.blend, t, at(x), *self._unfused(), *tail)

    def backward(
        self,
        dy: Any,
        x: Any,
        dx: Any,
        scale: Any,
        mean: Any,
        inv_std: Any,
        dscale: Any,
        dbias: Any,
        *,
        eps: float = 1e-5,
    ) -> None:
        t, at = self.tensor, self._pointer
        tensors = (t, at(x), *self._unfused(), t, at(dy), *self._unfused(), t, at(dx))
        bias = (_NULL,) if self.buffers else ()
        parameters = (self.parameters, at(scale), *bias, at(dscale), at(dbias), eps, at(mean), at(inv_std))
        self._training_call("Backward", *self.blend, *self.blend, *tensors, *parameters)

    def _training_call(self, name: str, *args: Any) -> None:
        if self.buffers:
            name, args = f"{name}Ex", (self.library.c.CUDNN_BATCHNORM_OPS_BN, *args, *self.buffers)
        self.library.call(f"cudnnBatchNormalization{name}", *self.head, *args)

    def _unfused(self) -> tuple[Any, ...]:
        """The "Ex" calls have a descriptor and a pointer for each tensor of a fused Add or ReLU."""
        return (_NULL, _NULL) if self.buffers else ()

    def _pointer(self, array: Any) -> Any:
        return ffi.cast("void *", self.address(array))


def inference(x: Array, scale: Any, bias: Any, mean: Array, var: Array, eps: float = 1e-5) -> Array:
    plan, (data, y), parameters = _upload([x, x], _or(scale, 1), _or(bias, 0), mean, var)
    plan.inference(data, y, *parameters, eps=eps)
    return to_numpy(y)


def train(x: Array, scale: Any, bias: Any, eps: float = 1e-5) -> Array:
    plan, (data, y), parameters = _upload([x, x], _or(scale, 1), _or(bias, 0), 0, 0)
    plan.train(data, y, *parameters, eps=eps)
    return to_numpy(y)


def backward(dy: Array, x: Array, scale: Any, mean: Array, inv_std: Array) -> tuple[Array, ...]:
    plan, tensors, parameters = _upload([dy, x, x], _or(scale, 1), mean, inv_std, 0, 0)
    plan.backward(*tensors, *parameters)
    return tuple(to_numpy(result) for result in (tensors[2], *parameters[3:]))


def _or(parameter: Any, default: float) -> Any:
    return default if parameter is None else parameter


def _upload(tensors: list[Array], *parameters: Any) -> tuple[BatchNorm, Any, Any]:
    import cupy

    x, library = tensors[0], load()
    library.set_stream(cupy.cuda.get_current_stream().ptr)
    return (
        BatchNorm(library, x.shape, x.dtype),
        [from_numpy(np.ascontiguousarray(tensor), "cupy") for tensor in tensors],
        [from_numpy(np.full(x.shape[1], p, compute_type(x.dtype)), "cupy") for p in parameters],
    )
