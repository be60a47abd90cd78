"""ReduceSum, ReduceMax and ReduceMean along any axes, and booleans that are computed from the data."""

import numpy as np
import pytest

import bnlab
from bnlab.dtypes import BFLOAT16, FLOAT32, FLOAT64
from tests.compile.graphs import Builder, assert_close, widened

AXES = [(3,), (1, 2), (0, 2), (1, 3)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "last"), [(FLOAT32, "w"), (FLOAT64, 43), (BFLOAT16, 43)], ids=str)
def test_reductions(backend, dtype, last):
    """43 is a whole block of vectors, a vector and a part of one. A maximum keeps NaN, and its sign."""
    g = Builder(18, dtype)
    x = g.input(["n", 3, "h", last])
    cases = [(name, axes) for name in ("Sum", "Max") for axes in AXES] + [("Mean", (1, 2))]
    proto = g.model(*(g(f"Reduce{name}", x, np.array(axes), keepdims=0) for name, axes in cases))
    model = bnlab.compile(proto, backend=backend, poison=True)

    def expected(value):
        wide = widened(value)
        return [wide.max(a, initial=-np.inf) if n == "Max" else getattr(wide, n.lower())(a) for n, a in cases]

    value = g.random(2, 3, 200 if backend == "cpu" else 12, 43, high=-0.01)
    assert_close(model(value), expected(value))
    value = g.random(2, 3, 12, 43)
    value[0, 1, 2, 3], value[1, 2, 11, 42], value[1, 0, 0, 9] = np.nan, np.nan, np.inf
    for special in value, value[:, :, :0]:
        for ours, theirs in zip(model(special), expected(special), strict=True):
            np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(theirs))
            np.testing.assert_array_equal(widened(ours)[~np.isfinite(theirs)], theirs[~np.isfinite(theirs)])


def test_booleans_go_through_copies_and_between_types(backend, plain, quick_builds):
    g = Builder(20)
    x, wide, given = g.input(["n", 5]), g.input(["n", 5], np.float64), g.input([5], bool)
    positive, tiny = g("Greater", x, np.float32(0)), g("Greater", wide, np.float64(1e-200))
    both = g("Concat", positive, tiny, axis=1)
    outputs = [
        g("Where", tiny, x, np.float32(np.nan)),
        g("Where", g("Xor", positive, given), wide, np.float64(-1)),
        g("Transpose", g("Pad", both, np.array([0, 1, 0, 0]), np.array(True))),
        g("Cast", g("ReduceMax", g("Or", g("Equal", x, x), tiny), np.array([0])), to=10),
        g("Not", g("Cast", x, to=9)),
    ]
    a, b, mask = g.random(3, 5), widened(g.random(3, 5)) * 1e-100, g.random(5) > 0
    a[:, 0], b[:, 0], a[1, 1] = np.nan, 0, 0
    expected = [
        np.where(b > 0, a, np.float32(np.nan)),
        np.where((a > 0) ^ mask, b, -1),
        np.hstack([np.ones((3, 1), bool), a > 0, b > 0]).T,
        np.float16([[0, 1, 1, 1, 1]]),
        a == 0,
    ]
    model = bnlab.compile(g.model(*outputs), backend=backend, plain=plain, poison=True)
    for ours, theirs in zip(model(a, b, mask), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_comparison_and_its_where_are_one_kernel():
    g = Builder()
    x = g.input(["n", 5])
    assert (
        len(bnlab.compile(g.model(g("Where", g("Not", g("Less", x, g.random())), x, g.random(5)))).plan) == 1
    )
