"""Batch Normalization as functions on NumPy, PyTorch and CuPy arrays.

The result is the same kind of array as x, with x's dtype and memory layout. No autograd graph is
recorded: bnlab.nn does that. Every function also takes

- `channel_axis`: which axis holds the channels. A rank-1 x is one channel.
- `backend`: "auto" runs where x is; "cpu", "emulator" and "cuda" copy arrays in and out as needed.
- `out`: an array for y or dx. It may be one of the inputs.
- `strategy`: one of STRATEGIES, instead of the scheduler's choice.
- `poison`: fill the results with NaN first, so that a value that no kernel wrote shows.
"""

from typing import Any

from bnlab.functional.prepare import STRATEGIES, explain, prepared
from bnlab.functional.programs import BACKWARD
from bnlab.functional.running import running_factors, update_running
from bnlab.functional.validate import checked_eps, pair

__all__ = [
    "STRATEGIES",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_train",
    "explain",
    "gradient_sums",
    "moments",
    "update_running",
]

Array = Any


def batch_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    mean: Array,
    var: Array,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    activation: str | None = None,
    channel_axis: int = 1,
    backend: str = "auto",
    out: Array | None = None,
    strategy: str | None = None,
    poison: bool = False,
) -> Array:
    """y = activation((x - mean) / sqrt(var + eps) * scale + bias + residual), with stored statistics."""
    arrays = x, scale, bias, mean, var, residual
    call = prepared(arrays, "inference", activation, channel_axis, backend, strategy, poison)
    return call(*arrays, checked_eps(eps), out)


def batch_norm_train(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    activation: str | None = None,
    running: tuple[Array, Array] | None = None,
    momentum: float = 0.1,
    convention: str = "pytorch",
    channel_axis: int = 1,
    backend: str = "auto",
    out: Array | None = None,
    strategy: str | None = None,
    poison: bool = False,
) -> tuple[Array, Array, Array, Array]:
    """Normalise by the batch's own statistics. Returns y, and float64 mean, biased var and inv_std.

    `running`, a pair (running_mean, running_var), is updated in place as by `update_running`.
    """
    mean, var = (None, None) if running is None else pair(running, "running")
    arrays = x, scale, bias, residual, mean, var
    call = prepared(arrays, "train", activation, channel_axis, backend, strategy, poison)
    if running is None:
        return call(*arrays, checked_eps(eps), out)
    return call(*arrays, checked_eps(eps), *running_factors(momentum, convention), out)


def batch_norm_backward(
    dy: Array,
    x: Array,
    scale: Array | None,
    mean: Array,
    inv_std: Array,
    *,
    training: bool = True,
    y: Array | None = None,
    activation: str | None = None,
    residual_grad: bool = False,
    averages: tuple[Array, Array] | None = None,
    channel_axis: int = 1,
    backend: str = "auto",
    out: Array | None = None,
    strategy: str | None = None,
    poison: bool = False,
) -> tuple[Array, ...]:
    """Returns dx, dscale and dbias, then the residual's gradient if `residual_grad`.

    `training` says that mean and inv_std are this batch's own; False, that they were stored.
    After a fused ReLU, pass the forward's `y` and `activation`. dscale and dbias have scale's dtype.

    `averages` is (dscale / n, dbias / n) over a larger batch of n values a channel, of which x is a
    part. dx then uses them, and dscale and dbias are None.
    """
    task = BACKWARD[bool(training), bool(residual_grad)]
    mean_dscale, mean_dbias = (None, None) if averages is None else pair(averages, "averages")
    arrays = x, dy, None if activation is None else y, scale, mean, inv_std, mean_dscale, mean_dbias
    results = prepared(arrays, task, activation, channel_axis, backend, strategy, poison)(*arrays, out)
    if averages is None:
        return results
    dx, *dresidual = results if residual_grad else [results]
    return dx, None, None, *dresidual


def moments(x: Array, *, channel_axis: int = 1, backend: str = "auto") -> tuple[Array, Array]:
    """Each channel's mean and biased variance, in float64. An empty batch gives zeros."""
    return prepared((x,), "moments", channel_axis=channel_axis, backend=backend)(x)


def gradient_sums(
    dy: Array,
    x: Array,
    mean: Array,
    inv_std: Array,
    *,
    y: Array | None = None,
    activation: str | None = None,
    channel_axis: int = 1,
    backend: str = "auto",
) -> tuple[Array, Array]:
    """dscale and dbias alone, in float64."""
    arrays = x, dy, None if activation is None else y, mean, inv_std
    return prepared(arrays, "gradient_sums", activation, channel_axis, backend)(*arrays)
