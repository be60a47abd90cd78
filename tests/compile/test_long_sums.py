"""Rounding must not grow with a sum's length. Equal terms are the worst case: they all round one way."""

import math
from fractions import Fraction

import numpy as np
import pytest

import bnlab
from tests.compile.graphs import Builder

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def roundings(found, true):
    return np.abs(found / np.asarray(true) - 1).max() / np.finfo(found.dtype).eps


@DTYPES
def test_long_products(backend, dtype, plain):
    """Constant weights and given ones. One chain would be off by over 1,000 roundings."""
    k, g = 30011, Builder(dtype=dtype)
    rows, columns = g.random(7, 1, low=0.5), g.random(1, 19, low=0.5)
    a, b = rows.repeat(k, 1), columns.repeat(k, 0)
    x = g.input([7, k])
    proto = g.model(g("MatMul", x, b), g("MatMul", g.input([2, 1, "k"]), g.input([2, "k", 19])))
    model = bnlab.compile(proto, backend=backend, plain=plain, poison=True)
    for length in (k, 255, 256, 257, 512):
        packed, batched = model(a, a[:2, None, :length], np.stack([b[:length]] * 2))
        assert roundings(batched[:, 0], rows[:2].astype(float) * columns * length) < 40
    assert roundings(packed, rows.astype(float) * columns * k) < 40

    a[0, 5], a[1, 300], a[1, -1] = np.inf, np.inf, -np.inf
    for y in model(a, a[:2, None], np.stack([b] * 2)):
        assert (y[0] == np.inf).all()
        assert np.isnan(y[1]).all()


@DTYPES
def test_long_means_and_softmax(backend, dtype, plain):
    g = Builder(dtype=dtype)
    x = g.input([2, "n"])
    proto = g.model(g("ReduceMean", x, axes=[1], keepdims=0), g("Softmax", x), g("LogSoftmax", x))
    model, n = bnlab.compile(proto, backend=backend, plain=plain, poison=True), 200_003
    value = np.repeat(np.array([[-0.7], [-1.1]], dtype), n, 1)
    value[:, 0] = 0
    mean, softmax, logarithm = model(value)
    others = value[:, 1].astype(float)
    total = 1 + (n - 1) * np.exp(others)
    assert roundings(mean, others * (n - 1) / n) < 16
    assert roundings(softmax[:, 0], 1 / total) < 16
    assert roundings(logarithm[:, 0], -np.log(total)) < 16

    largest = np.finfo(dtype).max
    for length in (5, 300):
        value = g.random(2, length, low=0.5) * largest
        true = [float(sum(map(Fraction, row.tolist())) / length) for row in value]
        assert roundings(model(value)[0], true) < 16
        value[0, 1], value[1, 2] = np.inf, np.nan
        assert np.array_equal(model(value)[0], [np.inf, np.nan], equal_nan=True)


def test_sigmoid_reaches_the_subnormals(backend, plain):
    g = Builder()
    value = np.array([-100, -90, -20, 0, 20, 100], np.float32)
    y = bnlab.compile(g.model(g("Sigmoid", g.input([6]))), backend=backend, plain=plain)(value)
    np.testing.assert_allclose(y, [1 / (1 + math.exp(-v)) for v in value], rtol=5e-7, atol=3e-45)


def test_a_long_product_in_blas():
    g, k = Builder(), 2**18
    model = bnlab.compile(g.model(g("MatMul", g.input([1, k]), g.input([k, 8]))), backend="cpu")
    a, b = np.full((1, k), 0.7, np.float32), np.full((k, 8), 1.1, np.float32)
    assert roundings(model(a, b), float(a[0, 0]) * float(b[0, 0]) * k) < 100
    assert model.plan[0].choices[0].strategy == "library"
