"""The elementwise functions over the whole range of a type, in units in the last place (ulp) from float64."""

import math

import numpy as np
import pytest

import bnlab
from bnlab.dtypes import FLOAT32, FLOAT64
from tests.compile.graphs import Builder

erfc = np.vectorize(math.erfc)


def sigmoid(v):
    return np.exp(-np.logaddexp(0, -v))


def elu(v):
    return np.where(v < 0, np.expm1(v), v)


# (operator, attributes, the function, the ulp allowed, whether those are of x where that is the larger)
FUNCTIONS = [
    ("Exp", {}, np.exp, 1.5, False),
    ("Log", {}, np.log, 1.5, False),
    ("Sigmoid", {}, lambda v: np.where(v < 0, np.exp(v), 1) / (1 + np.exp(-abs(v))), 4, False),
    ("Tanh", {}, np.tanh, 3, False),
    ("Erf", {}, np.vectorize(math.erf), 2, False),
    ("Softplus", {}, lambda v: np.logaddexp(v, 0), 3, False),
    ("Elu", {}, elu, 2, False),
    ("Selu", {"alpha": 1.0, "gamma": 2.0}, lambda v: 2 * elu(v), 2, False),
    ("Sqrt", {}, np.sqrt, 0.5, False),
    ("Reciprocal", {}, np.reciprocal, 0.5, False),
    ("Abs", {}, np.abs, 0, False),
    ("Neg", {}, np.negative, 0, False),
    ("Floor", {}, np.floor, 0, False),
    ("Ceil", {}, np.ceil, 0, False),
    ("Sign", {}, np.sign, 0, False),
    ("Relu", {}, lambda v: np.maximum(v, 0), 0, False),
    ("HardSigmoid", {"alpha": 0.25}, lambda v: np.clip(v / 4 + 0.5, 0, 1), 0.5, False),
    ("HardSwish", {}, lambda v: v * np.clip((v + 3) / 6, 0, 1), 2, True),
    ("Gelu", {}, lambda v: v / 2 * erfc(-v / 2**0.5), 3, True),
    (
        "Gelu",
        {"approximate": "tanh"},
        lambda v: v * sigmoid((8 / np.pi) ** 0.5 * (v + 0.044715 * v**3)),
        3,
        True,
    ),
]


def arguments(dtype, count):
    """Every magnitude, the spans where activations bend and exp leaves the range, and special values."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    bits = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    special = np.array(
        [0, np.inf, np.nan, 1, 3, limits.max, limits.smallest_normal, limits.smallest_subnormal]
    )
    spans = [rng.uniform(-limit, limit, count) for limit in (1, 5, 20, 110)]
    return np.concatenate([bits, *spans, special, -special], dtype=dtype, casting="same_kind")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_errors(backend, dtype, plain):
    g, x = Builder(20, dtype), arguments(dtype, 20_000 if backend == "cpu" else 200)
    name = g.input(x.shape)
    proto = g.model(*(g(operator, name, **attributes) for operator, attributes, *_ in FUNCTIONS))
    outputs = bnlab.compile(proto, backend=backend, plain=plain, poison=True)(x)
    for ours, (operator, _, function, allowed, of_x) in zip(outputs, FUNCTIONS, strict=True):
        true = function(x.astype(np.float64))
        rounded = true.astype(dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(ours[~finite], rounded[~finite], operator)
        size = np.minimum(abs(np.where(of_x & np.isfinite(x), x, rounded)), np.finfo(dtype).max * 0.75)
        errors = (abs(ours - true) / np.spacing(size))[finite]
        # In float64, the judge rounds as much as the kernel does.
        assert errors.max() <= allowed * (1 + (dtype == FLOAT64)), (operator, x[finite][errors.argmax()])
