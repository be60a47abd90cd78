"""Every pass at the ends of each type's range. A result that can be represented must be right."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import bnlab
from bnlab import reference
from bnlab.runtime.emulator import backend as emulated
from bnlab.runtime.emulator.checked import CheckedModule
from tests.compile.graphs import Builder
from tests.operator.judge import BF16, F16, F32, F64, Problem, schedules

WIDE = np.longdouble
pytestmark = [
    pytest.mark.skipif(
        np.finfo(WIDE).maxexp <= 1024, reason="the judge needs a long double wider than double"
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
PLANES, ROWS = (3, -1, 36), (70, -1)
# The kernels that test_properties.py compiles too.
VARIANTS = [
    *[pytest.param(F32, False, *each.values, marks=each.marks) for each in schedules(PLANES, ROWS)],
    *[pytest.param(F64, False, *each.values, marks=each.marks) for each in schedules(PLANES, ROWS)],
    *[(BF16, False, where, PLANES, "resident") for where in ("cpu", "emulator")],
    *[(BF16, True, where, ROWS, "split") for where in ("cpu", "emulator")],
    *[(F64, True, where, PLANES, "resident") for where in ("cpu", "emulator")],
    *[(F16, False, where, PLANES, "split") for where in ("cpu", "emulator")],
]


def sizes(dtype):
    """Eight magnitudes, from subnormal to the largest."""
    limits = ml_dtypes.finfo(dtype)
    top, bottom = float(limits.max), float(limits.smallest_normal)
    return [bottom / 16, bottom * 8, bottom**0.65, bottom**0.52, 1, top**0.51, top / 300, top]


class Sweep:
    """A channel for each combination of the sizes of x, dy and scale."""

    def __init__(self, dtype, shape, seed=0):
        rng = np.random.default_rng(seed)
        self.dtype, real = dtype, F64 if dtype == F64 else F32
        x, dy, scale = np.array(list(itertools.product(sizes(dtype), sizes(dtype), sizes(real)[1:]))).T
        shape = shape[0], len(x), *shape[2:]
        self.axes = 0, *range(2, len(shape))
        lopsided = rng.uniform(-1, 1, (2, *shape)) ** 3 * 1.2 + 0.5
        self.x, self.dy = (
            (np.clip(values, -1, 1) * self.along(size)).astype(dtype)
            for values, size in zip(lopsided, (x, dy), strict=True)
        )
        self.x.flat[::7] *= dtype.type(-1)
        self.scale = (scale * rng.uniform(-1, 1, len(x))).astype(real)
        self.bias = (self.scale * rng.uniform(-0.1, 0.1, len(x))).astype(real)

    def along(self, parameter):
        return np.expand_dims(wide(parameter), self.axes)

    def average(self, values):
        return values.mean(self.axes, keepdims=True)

    def check(self, name, found, true, terms, among=True):
        """One rounding on the way out, after 32 of values as large as `terms`. Overflows are not judged."""
        stored, working = ml_dtypes.finfo(found.dtype), np.finfo(F64 if self.dtype == F64 else F32)
        found = wide(found).reshape(true.shape)
        allowed = float(stored.eps) / 2 * abs(true) + 32 * (WIDE(working.eps) * terms)
        allowed += WIDE(float(stored.smallest_subnormal)) + 32 * WIDE(working.smallest_subnormal) * (
            name != "var"
        )
        judged = (abs(true) + allowed < float(stored.max)) & among
        wrong = judged & ~(abs(found - true) <= allowed)
        assert judged.mean() > 0.2, name
        assert not wrong.any(), (name, np.unique(wrong.nonzero()[1]), found[wrong][:3], true[wrong][:3])

    def moments(self, eps):
        mean = self.average(wide(self.x))
        var = self.average((wide(self.x) - mean) ** 2)
        return mean, var, 1 / np.sqrt(var + eps)

    def check_output(self, y, mean, inv_std, among=True, slack=0):
        gain, bias = self.along(self.scale) * inv_std, self.along(self.bias)
        deviation = wide(self.x) - mean
        self.check("y", y, deviation * gain + bias, (abs(deviation) + slack) * abs(gain) + abs(bias), among)

    def check_train(self, train, eps):
        y, *found = train(self.x, self.scale, self.bias, eps=eps)
        mean, var, inv_std = self.moments(eps)
        spread = np.sqrt(var) + abs(mean)
        self.check("mean", found[0], mean, spread)
        self.check("var", found[1], var, var)
        self.check("inv_std", found[2], inv_std, inv_std)
        self.check_output(y, mean, inv_std, inv_std < np.finfo(F64).max, spread)

    def check_backward(self, backward, eps, training, fused=False):
        mean, _, inv_std = (wide(each.astype(F64)) for each in self.moments(eps))
        among, dy, fusion = np.isfinite(inv_std), wide(self.dy), {}
        if fused:
            fusion = {"y": self.dy[::-1].copy(), "activation": "relu", "residual_grad": True}
            dy = np.where(wide(fusion["y"]) > 0, dy, 0)
        saved = (each.ravel().astype(F64) for each in (mean, inv_std))
        dx, dscale, dbias, *rest = backward(self.dy, self.x, self.scale, *saved, training=training, **fusion)
        x_hat, gain, count = (
            (wide(self.x) - mean) * inv_std,
            self.along(self.scale) * inv_std,
            dy.size // mean.size,
        )
        size = self.average(abs(dy)), self.average(abs(dy) * (abs(x_hat) + self.average(abs(x_hat))))
        self.check("dbias", dbias, self.average(dy) * count, size[0] * count, among)
        self.check("dscale", dscale, self.average(dy * x_hat) * count, size[1] * count, among)
        through = training * (self.average(dy) + x_hat * self.average(dy * x_hat))
        # A subnormal dy is itself known only to a step, which the gain magnifies.
        terms = abs(dy) + training * (size[0] + (1 + abs(x_hat)) * size[1] + np.finfo(self.scale.dtype).tiny)
        self.check("dx", dx, (dy - through) * gain, terms * abs(gain), among)
        assert all(np.array_equal(wide(each), dy) for each in rest)

    def stored(self):
        """Statistics in float64, for inference. A variance past its range gives way to the largest."""
        mean, var, _ = self.moments(0)
        return mean.ravel().astype(F64), np.clip(var.ravel(), 1e-320, 1e308).astype(F64)


def wide(a):
    return np.asarray(a).astype(F64).astype(WIDE) if np.asarray(a).dtype != WIDE else a


def on(function, **how):
    return lambda *arguments, **options: function(*arguments, **options, **how)


@pytest.mark.parametrize(("dtype", "fused", "where", "shape", "strategy"), VARIANTS, ids=str)
def test_training_and_backward(dtype, fused, where, shape, strategy):
    sweep, how = Sweep(dtype, shape), {"backend": where, "strategy": strategy, "poison": True}
    for eps in (0, 1e-5):
        if not fused:
            sweep.check_train(on(bnlab.batch_norm_train, **how), eps)
        sweep.check_backward(on(bnlab.batch_norm_backward, **how), eps, True, fused)


@pytest.mark.parametrize(("dtype", "shape"), [(F32, PLANES), (F32, ROWS), (F64, ROWS)], ids=str)
def test_stored_statistics(dtype, shape, backend):
    sweep = Sweep(dtype, shape)
    mean, var = sweep.stored()
    for eps in (0, 1e-5):
        y = bnlab.batch_norm(
            sweep.x, sweep.scale, sweep.bias, mean, var, eps=eps, backend=backend, poison=True
        )
        sweep.check_output(y, sweep.along(mean), 1 / np.sqrt(sweep.along(var) + eps))
        sweep.check_backward(on(bnlab.batch_norm_backward, backend=backend, strategy="split"), eps, False)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_bn_after_a_product(dtype, constant, backend):
    sweep, g = Sweep(dtype, (3, -1)), Builder(dtype=dtype)
    mean, var = sweep.stored()
    var, sweep.bias = np.maximum(var, float(np.finfo(dtype).smallest_subnormal)), sweep.bias / 2**30
    product = g("MatMul", g.input(sweep.x.shape), np.eye(len(mean), dtype=dtype))
    statistics = (mean, var) if constant else (g.input(mean.shape, F64), g.input(mean.shape, F64))
    proto = g.model(g("BatchNormalization", product, sweep.scale, sweep.bias, *statistics, epsilon=0.0))
    model = bnlab.compile(proto, backend=backend)
    y = model(sweep.x) if constant else model(sweep.x, mean, var)
    sweep.check_output(y, sweep.along(mean), 1 / np.sqrt(sweep.along(var)))
    assert len(model.plan) == 1


def test_the_reference():
    sweep = Sweep(F64, PLANES)
    sweep.bias /= 2**60
    for eps in (0, 1e-5):
        sweep.check_train(reference.batch_norm_train, eps)
        for training in (True, False):
            sweep.check_backward(reference.batch_norm_backward, eps, training)


@pytest.mark.parametrize("strategy", ["resident", "split"])
@pytest.mark.parametrize("shape", [(2, -1, 7), (9, -1)], ids=str)
def test_in_place_with_no_race(shape, strategy, monkeypatch):
    monkeypatch.setattr(emulated, "backend", lambda: emulated.Emulated(load=CheckedModule))
    sweep = Sweep(F64, shape)

    def in_place(function):
        def call(first, *others, **options):
            first = first.copy()
            return function(first, *others, **options, out=first, backend="emulator", strategy=strategy)

        return call

    sweep.check_train(in_place(bnlab.batch_norm_train), 0)
    sweep.check_backward(in_place(bnlab.batch_norm_backward), 0, True)


@pytest.mark.parametrize(("where", "shape", "strategy"), schedules((4, 8, 36), (64, 8)), ids=str)
def test_an_extreme_channel_leaves_the_others_bits(where, shape, strategy):
    p = Problem.draw(shape)

    def others():
        y, mean, _, inv_std = bnlab.batch_norm_train(p.x, p.scale, p.bias, backend=where, strategy=strategy)
        dx = bnlab.batch_norm_backward(p.dy, p.x, p.scale, mean, inv_std, backend=where, strategy=strategy)[0]
        return y[:, 1:].tobytes(), dx[:, 1:].tobytes()

    before = others()
    p.x[:, 0] *= 1e37
    assert others() == before


@pytest.mark.parametrize(("where", "shape", "strategy"), schedules((20, 8, 500), (4000, 8)), ids=str)
def test_float64_moments_wherever_the_outlier_lies(where, shape, strategy, rng):
    x = np.moveaxis(rng.standard_normal(shape), 1, 0).reshape(8, -1)
    for c, place in enumerate([0, 1, 499, 2047, -1]):
        x[c, place] = 1e12
    x[5] += 1e9
    x[6, :300] += 1e4
    x[7] = 1.234e30
    true_mean, true_var = wide(x).mean(1), (wide(x) - wide(x[:, -2:-1])).var(1)
    x = np.moveaxis(x.reshape(8, shape[0], *shape[2:]), 0, 1).copy()
    _, mean, var, _ = bnlab.batch_norm_train(x, np.ones(8), np.ones(8), backend=where, strategy=strategy)
    assert (abs(var - true_var) <= 16 * np.finfo(F64).eps * true_var).all(), var / true_var - 1
    assert (abs(mean - true_mean) <= 4 * np.finfo(F64).eps * (np.sqrt(true_var) + abs(true_mean))).all()


@pytest.mark.parametrize("size", [1e-40, 1e-25, 1e38])
@pytest.mark.parametrize("eps", [0, 1e-5])
@pytest.mark.parametrize(("where", "shape", "strategy"), schedules((2, 4, 32), (2, 4)), ids=str)
def test_sums_that_cancel_exactly_hide_no_underflow(where, shape, strategy, eps, size):
    x = np.full(shape, size, F32)
    x[0] *= -1
    ones, how = np.ones(4, F32), {"backend": where, "strategy": strategy}
    _, mean, var, inv_std = bnlab.batch_norm_train(x, ones, ones, eps=eps, **how)
    square = float(x.max()) ** 2
    np.testing.assert_allclose([var, inv_std], np.outer([square, (square + eps) ** -0.5], ones), rtol=1e-6)
    if eps == 0:
        dscale = bnlab.batch_norm_backward(x / 64, x, ones, mean, inv_std, **how)[1]
        np.testing.assert_allclose(dscale, (x / 64).max() * (x.size // 4), rtol=1e-6)


@pytest.mark.parametrize(
    ("where", "rows", "strategy"), [("cpu", 2600, "split"), ("emulator", 16000, "resident")]
)
def test_a_float64_outlier_at_the_start_of_a_long_run(where, rows, strategy):
    p = Problem.draw((rows, 16), F64)
    p.x[0] = np.geomspace(10, 1e12, 16)
    p.check_train(where, strategy=strategy)
