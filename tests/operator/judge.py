"""Random problems for the operator, and the bounds by which the float64 reference judges its results."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import bnlab
from bnlab import reference

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))


def schedules(planes, rows):
    """(back end, shape, strategy), for each strategy that a kernel family has on each back end."""
    return [
        pytest.param(where, shape, strategy, marks=[pytest.mark.gpu] * (where == "cuda"))
        for where in ("cpu", "emulator", "cuda")
        for shape in (planes, rows)
        for strategy in ("resident", "split")
        if (where, shape, strategy) != ("cpu", rows, "resident")
    ]


def wide(a):
    return np.asarray(a, np.float64)


def channels_last(x):
    """The same array, with axis 1 innermost in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def peak(*arrays):
    return sum(np.abs(wide(a)).max(initial=0) for a in arrays if a is not None)


def assert_within(actual, expected, allowed):
    assert actual.shape == np.shape(expected)
    error = np.abs(wide(actual) - expected)
    wrong = ~(error <= allowed)  # so that NaN is wrong
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} wrong, by up to {error.max():.3g}"


def assert_rounded(actual, expected, terms, working_type):
    """Allow one rounding to actual's dtype, after 16 in the working type of values as large as `terms`."""
    stored = ml_dtypes.finfo(actual.dtype)
    working = np.finfo(F64 if working_type == F64 else F32).eps
    last_step = float(stored.eps) / 2 * np.abs(expected) + float(stored.smallest_subnormal)
    assert_within(actual, expected, last_step + 16 * float(working) * terms)


@dataclass
class Problem:
    x: np.ndarray
    dy: np.ndarray
    scale: np.ndarray | None
    bias: np.ndarray | None
    mean: np.ndarray
    var: np.ndarray
    residual: np.ndarray | None = None
    activation: str | None = None
    channel_axis: int = 1

    @classmethod
    def draw(cls, shape, dtype=F32, *, fused=False, channel_axis=1, offset=0.0, seed=0):
        """Every channel has a mean, spread and scale of its own, so a mix-up of channels shows."""
        rng = np.random.default_rng(seed)
        channels = shape[channel_axis]
        along = [channels if axis == channel_axis % len(shape) else 1 for axis in range(len(shape))]
        scale, bias, mean = rng.normal(size=(3, channels))
        spread = rng.uniform(0.5, 2, channels)
        x, dy, residual = rng.standard_normal((3, *shape))
        x = x * spread.reshape(along) + mean.reshape(along) + offset
        parameters = [p.astype(F64 if dtype == F64 else F32) for p in (scale, bias, mean + offset, spread**2)]
        fusion = (residual.astype(dtype), "relu") if fused else (None, None)
        return cls(x.astype(dtype), (dy + 0.5).astype(dtype), *parameters, *fusion, channel_axis)

    @property
    def options(self):
        return {"residual": self.residual, "activation": self.activation, "channel_axis": self.channel_axis}

    def x_hat(self, mean, var):
        return reference.batch_norm(self.x, None, None, mean, var, channel_axis=self.channel_axis)

    def assert_output(self, y, mean, var):
        expected = reference.batch_norm(self.x, self.scale, self.bias, mean, var, **self.options)
        terms = (1 + peak(self.x_hat(mean, var))) * self.gain + peak(self.bias, self.residual)
        assert y.dtype == self.x.dtype
        assert_rounded(y, expected, terms, self.x.dtype)

    @property
    def gain(self):
        return 1 if self.scale is None else peak(self.scale)

    def check_inference(self, backend, **how):
        arguments = self.x, self.scale, self.bias, self.mean, self.var
        y = bnlab.batch_norm(*arguments, **self.options, backend=backend, poison=True, **how)
        self.assert_output(y, self.mean, self.var)
        return y

    def check_train(self, backend, **how):
        arguments = self.x, self.scale, self.bias
        y, mean, var, inv_std = results = bnlab.batch_norm_train(
            *arguments, **self.options, backend=backend, poison=True, **how
        )
        _, true_mean, true_var, true_inv_std = reference.batch_norm_train(*arguments, **self.options)
        assert mean.dtype == var.dtype == inv_std.dtype == F64
        assert_rounded(
            mean, true_mean, np.sqrt(true_var) + peak(true_mean) * (self.x.dtype == F64), self.x.dtype
        )
        assert_rounded(var, true_var, true_var, self.x.dtype)
        assert_rounded(inv_std, true_inv_std, true_inv_std, self.x.dtype)
        self.assert_output(y, mean, var)
        return results

    def check_backward(self, backend, training=True, **how):
        axis = self.channel_axis
        mean, var = wide(self.mean), wide(self.var)
        if training:
            _, mean, var, _ = reference.batch_norm_train(self.x, None, None, channel_axis=axis)
        inv_std = 1 / np.sqrt(var + 1e-5)
        options = {"training": training, "channel_axis": axis}
        if self.activation:
            y = reference.batch_norm(self.x, self.scale, self.bias, mean, var, **self.options)
            options |= {"y": y.astype(self.x.dtype), "activation": self.activation, "residual_grad": True}
        arguments = self.dy, self.x, self.scale, mean, inv_std
        actual = bnlab.batch_norm_backward(*arguments, **options, backend=backend, poison=True, **how)
        expected = reference.batch_norm_backward(*arguments, **options)

        assert len(actual) == len(expected)
        assert actual[0].dtype == self.x.dtype
        largest = peak(self.dy) * (1 + peak(self.x_hat(mean, var)))
        assert_rounded(actual[0], expected[0], largest * self.gain * peak(inv_std), self.x.dtype)
        for found, true in zip(actual[1:3], expected[1:3], strict=True):
            # Rounding errors of a sum add up as a random walk.
            walk = largest * np.sqrt(self.x.size / max(len(true), 1))
            assert_rounded(found, true, walk + np.abs(true), self.x.dtype)
        if self.activation:
            assert_within(actual[3], expected[3], 0)
        return actual

    def check_all(self, backend, **how):
        self.check_inference(backend)
        self.check_train(backend, **how)
        self.check_backward(backend, **how)
