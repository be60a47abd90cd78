"""PyTorch's CPU BatchNorm on NumPy arrays."""

from functools import partial
from typing import Any

import numpy as np
import torch

from bnlab.dtypes import compute_type
from bnlab.runtime.arrays import from_numpy, to_numpy

Array = np.ndarray
_batch_norm: Any = torch.nn.functional.batch_norm


def inference(x: Array, scale: Any, bias: Any, mean: Array, var: Array, eps: float = 1e-5) -> Array:
    return to_numpy(_batch_norm(*_tensors(x, mean, var, scale, bias), eps=eps))


def train(x: Array, scale: Any, bias: Any, eps: float = 1e-5) -> Array:
    return to_numpy(_batch_norm(*_tensors(x, None, None, scale, bias), training=True, eps=eps))


def backward(
    dy: Array, x: Array, scale: Any, mean: Array, inv_std: Array, training: bool = True
) -> tuple[Array, ...]:
    # In eval mode PyTorch reads the running statistics, so the variance is recovered for eps = 0.
    statistics = (None, None, mean, inv_std) if training else (mean, np.float64(inv_std) ** -2, None, None)
    scale = np.ones(x.shape[1]) if scale is None else scale
    gradients = torch.ops.aten.native_batch_norm_backward(
        *_tensors(dy), *_tensors(x, scale, *statistics), training, 0.0, [True] * 3
    )
    return tuple(to_numpy(gradient) for gradient in gradients)


backward_eval = partial(backward, training=False)


def running(x: Array, running_mean: Array, running_var: Array, momentum: float = 0.1) -> tuple[Array, Array]:
    data, mean, var = _tensors(x, running_mean, running_var)
    _batch_norm(data, mean, var, training=True, momentum=momentum)
    return to_numpy(mean), to_numpy(var)


def _tensors(x: Array, *parameters: Any) -> Any:
    """Copies, as PyTorch warns about read-only arrays. It wants the parameters all of one type."""
    wide = compute_type(x.dtype)
    arrays = [x.copy(order="K"), *(p if p is None else np.array(p, wide) for p in parameters)]
    return [a if a is None else from_numpy(a, "torch") for a in arrays]
