"""Batch Normalization in float64 NumPy: the specification that everything else is judged by.

It is written to be read, and shares no code with the kernels.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    eps: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    channel_axis: int = 1,
) -> Array:
    """y = activation((x - mean) / sqrt(var + eps) * scale + bias + residual)."""
    x = _wide(x)
    scale, bias, mean, var = (
        _per_channel(p, x, channel_axis) for p in (_or(scale, 1), _or(bias, 0), mean, var)
    )
    y = (x - mean) / np.sqrt(var + eps) * scale + bias
    if residual is not None:
        y = y + _wide(residual)
    return np.maximum(y, 0) if _is_relu(activation) else y


def batch_norm_train(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    eps: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    channel_axis: int = 1,
) -> tuple[Array, Array, Array, Array]:
    """Normalise by the batch's own statistics. Returns y, mean, the biased var, and inv_std.

    An empty batch has mean 0 and variance 0.
    """
    x = _wide(x)
    rows = _by_channel(x, channel_axis)
    count = max(rows.shape[1], 1)
    mean = rows.sum(axis=1) / count
    var = np.square(rows - mean[:, None]).sum(axis=1) / count
    y = batch_norm(
        x,
        scale,
        bias,
        mean,
        var,
        eps=eps,
        residual=residual,
        activation=activation,
        channel_axis=channel_axis,
    )
    return y, mean, var, 1 / np.sqrt(var + eps)


def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    scale: ArrayLike | None,
    mean: ArrayLike,
    inv_std: ArrayLike,
    *,
    training: bool = True,
    y: ArrayLike | None = None,
    activation: str | None = None,
    residual_grad: bool = False,
    channel_axis: int = 1,
) -> tuple[Array, ...]:
    """Returns dx, dscale and dbias, and the residual's gradient if `residual_grad`.

    With `training`, the statistics are the batch's own, so the gradient flows through them too.
    """
    x, g = _wide(x), _wide(dy)
    if _is_relu(activation):
        if y is None:
            raise ValueError("The gradient of ReLU needs the forward output: pass y=.")
        g = np.where(_wide(y) <= 0, 0, g)
    scale, mean, inv_std = (_per_channel(p, x, channel_axis) for p in (_or(scale, 1), mean, inv_std))
    x_hat = (x - mean) * inv_std
    dscale = _by_channel(g * x_hat, channel_axis).sum(axis=1)
    dbias = _by_channel(g, channel_axis).sum(axis=1)
    direct = g
    if training and x.size:
        count = x.size // dbias.size
        through_statistics = _per_channel(dbias, x, channel_axis) + x_hat * _per_channel(
            dscale, x, channel_axis
        )
        direct = g - through_statistics / count
    dx = direct * scale * inv_std
    return (dx, dscale, dbias, g) if residual_grad else (dx, dscale, dbias)


def update_running(
    running_mean: ArrayLike,
    running_var: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    count: int,
    *,
    momentum: float,
    convention: str,
) -> tuple[Array, Array]:
    """One step of the running statistics, from the mean and biased variance of `count` values.

    | convention | `momentum` weighs | variance divides by |
    | pytorch    | the batch         | count - 1           |
    | onnx       | the old value     | count               |
    | daphne     | the batch         | count               |
    """
    convention = convention.lower()
    if convention not in ("pytorch", "onnx", "daphne"):
        raise ValueError(f"Unknown convention {convention!r}: use 'pytorch', 'onnx' or 'daphne'.")
    running_mean, running_var, mean, var = (_wide(a) for a in (running_mean, running_var, mean, var))
    if count == 0:
        return running_mean.copy(), running_var.copy()
    if convention == "pytorch":
        var = var * count / (count - 1)
    weight = 1 - momentum if convention == "onnx" else momentum
    return (1 - weight) * running_mean + weight * mean, (1 - weight) * running_var + weight * var


def _wide(a: Any) -> Array:
    return np.asarray(a, dtype=np.float64)


def _or(parameter: ArrayLike | None, default: float) -> ArrayLike:
    return default if parameter is None else parameter


def _is_relu(activation: str | None) -> bool:
    if activation not in (None, "relu"):
        raise ValueError(f"Unknown activation {activation!r}: use 'relu' or None.")
    return activation == "relu"


def _per_channel(parameter: Any, x: Array, axis: int) -> Array:
    """Shape a (C,) parameter so that it broadcasts against x. A rank-1 x is one channel."""
    shape = [1] * x.ndim
    if x.ndim > 1:
        shape[axis] = -1
    return _wide(parameter).reshape(shape)


def _by_channel(x: Array, axis: int) -> Array:
    """x as contiguous (C, count) rows, along which NumPy sums pairwise."""
    x = np.moveaxis(x, axis, 0) if x.ndim > 1 else x[None]
    return np.ascontiguousarray(x).reshape(len(x), x.size // max(len(x), 1))
