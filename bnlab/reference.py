"""Batch Normalization in float64 NumPy: the specification that everything else is judged by.

It is written to be read, and shares no code with the kernels. Sums and products are scaled by powers of two,
which changes no digit, so that they overflow or underflow only where the result does.
"""

import math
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
    inv_std = 1 / np.sqrt(_wide(var) + eps)
    return _normalise(_wide(x), scale, bias, mean, inv_std, residual, activation, channel_axis)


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
    unit = _unit(rows)
    rows = rows / unit[:, None]
    mean = rows.sum(axis=1) / count
    mean += np.nan_to_num((rows - mean[:, None]).sum(axis=1)) / count  # a constant channel gets var = 0
    spread = np.square(rows - mean[:, None]).sum(axis=1) / count
    with np.errstate(over="ignore"):
        mean, var = mean * unit, spread * unit * unit
    in_range = np.isfinite(var) & (var + eps >= np.finfo(np.float64).smallest_normal)
    inv_std = 1 / np.where(in_range, np.sqrt(var + eps), np.hypot(np.sqrt(spread) * unit, np.sqrt(eps)))
    return _normalise(x, scale, bias, mean, inv_std, residual, activation, channel_axis), mean, var, inv_std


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
    x_hat = _product(*_deviation(x, mean), inv_std)
    unit = _per_channel(_unit(_by_channel(g, channel_axis)), x, channel_axis)
    direct = g / unit
    dscale = _by_channel(direct * x_hat, channel_axis).sum(axis=1)
    dbias = _by_channel(direct, channel_axis).sum(axis=1)
    if training and x.size:
        count = x.size // dbias.size
        through_statistics = _per_channel(dbias, x, channel_axis) + x_hat * _per_channel(
            dscale, x, channel_axis
        )
        direct = direct - through_statistics / count
    dx = _product(direct, unit, scale, inv_std)
    dscale, dbias = dscale * unit.ravel(), dbias * unit.ravel()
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


def _normalise(
    x: Array,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    inv_std: Array,
    residual: ArrayLike | None,
    activation: str | None,
    axis: int,
) -> Array:
    scale, bias, mean, inv_std = (
        _per_channel(p, x, axis) for p in (_or(scale, 1), _or(bias, 0), mean, inv_std)
    )
    y = _product(*_deviation(x, mean), inv_std, scale) + bias
    if residual is not None:
        y = y + _wide(residual)
    return np.maximum(y, 0) if _is_relu(activation) else y


def _deviation(x: Array, mean: Array) -> tuple[Array, Array]:
    """x - mean, as two factors that can't overflow."""
    unit = np.where(np.abs(mean) > 1e290, 2.0, 1.0)
    return x / unit - mean / unit, unit


def _product(*factors: Array) -> Array:
    fractions, exponents = zip(*map(np.frexp, reversed(factors)), strict=True)
    return np.ldexp(math.prod(fractions), sum(exponents))


def _unit(rows: Array) -> Array:
    """A power of two near each row's largest magnitude."""
    return np.ldexp(0.5, np.frexp(np.abs(rows).max(axis=1, initial=0))[1])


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
