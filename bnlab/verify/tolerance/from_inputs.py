"""The error that rounding can explain, for each element. docs/tolerances.md derives these bounds."""

from typing import Any

import ml_dtypes
import numpy as np

from bnlab.dtypes import compute_type
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.modes import CONVENTIONS, TENSORS, Inputs, count_of

STEPS = 16  # roundings in one element's formula, with room for a fast reciprocal square root
LONG = 256  # values in a sum
STORES = 4  # roundings to a 16-bit type


def roundoff(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).eps) / 2


def growth(count: int, drift: bool = False) -> float:
    """The error of a sum in any order, in roundoffs of the sum of magnitudes.

    Rounding errors mostly cancel. With `drift` they all have one sign, as when a few values recur.
    """
    return 4 + max(2 * count**0.5, drift * count / 2)


def allowed(
    mode: str,
    inputs: Inputs,
    convention: str = "pytorch",
    *,
    one_pass: bool = False,
    drift: bool = False,
    narrow: Any = None,
) -> dict[str, Array]:
    """A bound for each output.

    `one_pass` also excuses the cancellation in E[x^2] - E[x]^2, and `narrow` statistics kept in that dtype.
    """
    with np.errstate(all="ignore"):
        model = _Model(inputs, one_pass, drift, 0.0 if narrow is None else roundoff(narrow))
        if mode == "running":
            bounds = model.running(convention)
        elif mode.startswith("backward"):
            bounds = model.backward(training=mode == "backward")
        else:
            bounds = model.inference() if mode == "inference" else model.train()
    # Below this, values may be subnormal: a half has few digits there, and a GPU flushes a float to zero.
    kind = ml_dtypes.finfo(inputs["x"].dtype)
    floor = float(kind.smallest_subnormal if inputs["x"].dtype == np.float16 else kind.smallest_normal)
    return {name: (bound if name in TENSORS else bound.reshape(-1)) + floor for name, bound in bounds.items()}


class _Model:
    def __init__(self, inputs: Inputs, one_pass: bool, drift: bool, narrow: float) -> None:
        self.inputs, self.one_pass, self.narrow = inputs, one_pass, narrow
        dtype = inputs["x"].dtype
        self.x = inputs["x"].astype(np.float64)
        self.n = max(count_of(self.x.shape), 1)
        self.u = roundoff(compute_type(dtype))
        self.sum_error = growth(self.n, drift) * self.u
        self.stored = max(_stored(dtype), STORES * narrow)
        parameter = next(
            (inputs[k] for k in ("running_mean", "mean", "scale") if inputs.get(k) is not None), None
        )
        self.stored_parameter = max(0.0 if parameter is None else _stored(parameter.dtype), STORES * narrow)

    def inference(self) -> dict[str, Array]:
        mean, inv_std = self._get("mean"), (self._get("var") + self.inputs["eps"]) ** -0.5
        return {"y": self._output(mean, inv_std, 0, 0)}

    def train(self) -> dict[str, Array]:
        mean, var = self._moments()
        d_mean, d_var = self._moment_errors(mean, var)
        inv_std = (var + self.inputs["eps"]) ** -0.5
        d_inv = self._inv_std_error(var, d_var, inv_std)
        return {
            "y": self._output(mean, inv_std, d_mean, d_inv),
            "mean": d_mean + self.stored_parameter * np.abs(mean),
            "var": d_var + self.stored_parameter * var + STEPS * self.u * self.inputs["eps"],
            "inv_std": (d_inv + self._steps(inv_std) + self.stored_parameter) * inv_std,
        }

    def running(self, convention: str) -> dict[str, Array]:
        mean, var = self._moments()
        d_mean, d_var = self._moment_errors(mean, var)
        old, unbiased = CONVENTIONS[convention]
        weight = abs(1 - self.inputs["momentum"] if old else self.inputs["momentum"])
        bessel = self.n / max(self.n - 1, 1) if unbiased else 1
        steps = STEPS * self.u + self.stored_parameter
        return {
            "new_mean": weight * d_mean + steps * (np.abs(self._get("running_mean")) + np.abs(mean)),
            "new_var": weight * bessel * d_var + steps * (np.abs(self._get("running_var")) + bessel * var),
        }

    def backward(self, training: bool) -> dict[str, Array]:
        dy = np.abs(self.inputs["dy"].astype(np.float64))
        mean, inv_std = self._get("mean"), np.abs(self._get("inv_std"))
        factor = np.abs(self._get("scale", 1)) * inv_std
        x_hat = np.abs(self.x - mean) * inv_std
        # The statistics may be recomputed, and x_hat multiplied out: both act like an error in the mean.
        var = self._mean(x_hat * x_hat) / inv_std**2
        d_mean, d_var = self._moment_errors(mean, var)
        d_mean = d_mean + (self.sum_error + self.stored_parameter) * np.abs(mean)
        d_inv = self._steps(inv_std) + self.stored_parameter
        if training:
            d_inv = d_inv + self._inv_std_error(var, d_var, inv_std)
        first, second = self._mean(dy), self._mean(dy * x_hat)
        d_first = self.sum_error * first
        d_second = (self.sum_error + d_inv) * second + d_mean * inv_std * first
        if training:
            dx = (3 * d_inv + self.stored) * (dy + first + x_hat * second)
            dx += d_first + d_mean * inv_std * second + x_hat * d_second
        else:
            dx = (d_inv + self.stored) * dy
        return {
            "dx": dx * factor,
            "dscale": self.n * (d_second + self.stored_parameter * second),
            "dbias": self.n * (d_first + self.stored_parameter * first),
        }

    def _output(self, mean: Array, inv_std: Array, d_mean: Any, d_inv: Any) -> Array:
        slope, bias = np.abs(self._get("scale", 1)) * inv_std, np.abs(self._get("bias"))
        steps = self._steps(inv_std)
        # |x| + |mean| <= |x - mean| + 2 |mean|: the second term lets the folded form x * a + b pass.
        constant = slope * (2 * steps * np.abs(mean) + d_mean * (1 + d_inv)) + (steps + self.stored) * bias
        if "residual" in self.inputs:  # a ReLU only shrinks an error
            constant = constant + (steps + self.stored) * np.abs(self.inputs["residual"].astype(np.float64))
        return np.abs(self.x - mean) * (slope * (steps + self.stored + d_inv)) + constant

    def _steps(self, inv_std: Array) -> Array:
        """The logarithm is for a power computed as exp(-0.5 * log(v))."""
        return (STEPS + 2 * np.abs(np.log(inv_std))) * self.u

    def _moments(self) -> tuple[Array, Array]:
        mean = self._mean(self.x)
        return mean, self._mean(np.square(self.x - mean))

    def _moment_errors(self, mean: Array, var: Array) -> tuple[Array, Array]:
        size = self._mean(np.abs(self.x))
        # Far from zero, the bound for a long sum would excuse any result, so it is capped.
        d_mean = np.minimum(self.sum_error * size, growth(LONG) * self.u * size + np.sqrt(var) / 64)
        d_var = self.sum_error * var + 2 * np.sqrt(var) * d_mean + d_mean**2
        rounding = STORES * self.narrow
        d_mean, d_var = d_mean + rounding * size, d_var + 2 * rounding * var + (rounding * size) ** 2
        return d_mean, d_var + self.one_pass * 3 * (self.sum_error + rounding) * (var + mean**2)

    def _inv_std_error(self, var: Array, d_var: Array, inv_std: Array) -> Array:
        """Relative. A two-pass variance is never negative, but a one-pass one can be."""
        down = (d_var if self.one_pass else np.minimum(d_var, var)) * inv_std**2
        return np.maximum(np.maximum(1 - down, 1e-300) ** -0.5 - 1, d_var * inv_std**2 / 2)

    def _mean(self, a: Array) -> Array:
        return a.sum(axis=(0, *range(2, a.ndim)), keepdims=True) / self.n

    def _get(self, name: str, default: float = 0) -> Array:
        value = self.inputs[name]
        values = np.full(self.x.shape[1], default if value is None else value, np.float64)
        return values.reshape(1, -1, *[1] * (self.x.ndim - 2))


def _stored(dtype: np.dtype) -> float:
    return STORES * roundoff(dtype) if dtype.itemsize == 2 else 0.0
