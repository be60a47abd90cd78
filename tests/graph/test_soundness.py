"""Bounds against 1,000-bit arithmetic, with no tolerance, and against real runs of deep networks."""

import itertools

import numpy as np
import pytest

import bnlab
from bnlab.bounding.bounds import limits_of
from bnlab.bounding.interval import Interval
from bnlab.bounding.propagate import Network
from bnlab.bounding.zonotope import Zonotope
from bnlab.errors import ModelError
from tests.graph.builders import Net, run

mp = pytest.importorskip("mpmath", reason="needs mpmath, which PyTorch brings").MPContext()
mp.prec = 1000
SHAPE = (1, 2, 2)
exact = np.frompyfunc(lambda v: mp.mpf(float(v)), 1, 1)


def each(function):
    return np.frompyfunc(function, 1, 1)


def single(number):
    return mp.mpf(float(np.float32(number)))


def sigmoid(v):
    return 1 / (1 + mp.exp(-v))


def log_softmax(x):
    return each(lambda v: -mp.log1p(mp.exp(v)))(x[..., ::-1] - x)


class Twin(Net):
    """A network, and its exact values `y` at some points. `skip` is an earlier value."""

    def __init__(self, seed, decades):
        super().__init__(SHAPE, np.float64, opset=24, seed=seed)
        self.decades = decades
        self.low, self.high = np.sort(self.wide(2, *SHAPE), axis=0)
        if seed % 3 == 0:  # from one point to a box that is narrow for its size
            self.high = self.low + np.abs(self.low) * self.rng.choice([0, 3e-16, 1e-12, 1e-6, 0.1])
        corners = np.reshape(list(itertools.product([False, True], repeat=4)), (-1, *SHAPE[1:]))
        inside = [self.low + self.rng.random((3, *SHAPE[1:])) * (self.high - self.low), self.wide(3, 2, 2)]
        points = [np.where(corners, self.low, self.high), *inside, np.zeros(SHAPE)]
        self.y = exact(np.clip(np.concatenate(points), self.low, self.high))
        self.skip, self.x = ("x", self.y), self.y

    def wide(self, *shape):
        return self.normal(*shape) * 10 ** self.rng.uniform(-self.decades, self.decades, shape)

    def then(self, y, *arguments, **attrs):
        self.y = y
        return self.add(*arguments, **attrs)

    def constant_op(self, op, function, *shape, **attrs):
        return self.then(function(self.y, exact(weight := self.wide(*shape))), op, weight, **attrs)

    def skip_op(self, op, function, **attrs):
        return self.then(function(self.y, self.skip[1]), op, self.skip[0], **attrs)

    def curve(self, op, function, *inputs, **attrs):
        return self.then(each(function)(self.y), op, *inputs, **attrs)

    def positive(self):
        return self.curve("Abs", abs).curve("Add", lambda v: v + 1e-3, 1e-3)

    def broadcast(self, y, *arguments, **attrs):
        """A reduction, and then back to SHAPE."""
        return self.add(*arguments, **attrs).then(y + 0 * self.y, "Expand", np.array(SHAPE))

    def norm(self):
        *parameters, var = self.wide(4, 2)
        scale, bias, mean, root = (exact(p)[:, None] for p in (*parameters, abs(var)))
        y = (self.y - mean) * scale / each(mp.sqrt)(root + single(1e-5)) + bias
        return self.then(y, "BatchNormalization", *parameters, abs(var))

    def gemm(self):
        weight, bias = self.wide(2, 2), self.wide(2)
        y = self.y.swapaxes(1, 2) @ exact(weight) * single(0.3) + exact(bias) * single(-0.7)
        self.add("Squeeze", np.array([0])).add("Gemm", weight, bias, alpha=0.3, beta=-0.7, transA=1)
        return self.then(y, "Unsqueeze", np.array([0]))

    def silu(self):
        x = self.last
        return self.add("Sigmoid").curve("Mul", lambda v: v * sigmoid(v), x)

    def gate(self):
        x, y = self.last, self.y
        return self.curve("Tanh", mp.tanh).then(self.y * y, "Mul", x)

    def choice(self):
        name, (other, z) = self.last, self.skip
        self.add("Greater", other).add("Not").add("Xor", np.array([True, False]))
        return self.then(np.where((self.y > z) == [True, False], self.y, z), "Where", name, other)

    def resize(self, mode, weights):
        """To 3 columns, of which the first 2 are kept. The second lies halfway between the old ones."""
        self.add("Resize", "", "", np.array([1, 2, 3]), mode=mode)
        return self.then(self.y @ np.array(weights, object), "Slice", *np.array([[0], [2], [2]]))

    def quotient(self):
        name, y = self.skip
        return self.positive().then(y / self.y, "Div", self.last, x=name)


LAYERS = {
    "Abs": lambda n: n.curve("Abs", abs),
    "Add": lambda n: n.constant_op("Add", np.add, 2),
    "Asinh": lambda n: n.curve("Asinh", mp.asinh),
    "Atan": lambda n: n.curve("Atan", mp.atan),
    "AveragePool": lambda n: n.then(
        (n.y + n.y[..., ::-1]) / 3, "AveragePool", kernel_shape=[3], pads=[1, 1], count_include_pad=1
    ),
    "BatchNormalization": Twin.norm,
    "Celu": lambda n: n.curve("Celu", lambda v: v if v > 0 else 3 * mp.expm1(v / 3), alpha=3.0),
    "Clip": lambda n: n.curve("Clip", lambda v: min(max(v, mp.mpf(-0.3)), mp.mpf(6)), -0.3, 6),
    "Conv": lambda n: n.constant_op("Conv", lambda x, w: w[..., 0] @ x, 2, 2, 1),
    "ConvTranspose": lambda n: n.constant_op("ConvTranspose", lambda x, w: w[..., 0].T @ x, 2, 2, 1),
    "Div": lambda n: n.constant_op("Div", np.divide, 2),
    "Elu": lambda n: n.curve("Elu", lambda v: v if v > 0 else -2 * mp.expm1(v), alpha=-2.0),
    "Erf": lambda n: n.curve("Erf", lambda v: mp.erf(v) if abs(v) < 7 else mp.tanh(v * abs(v))),
    "Exp": lambda n: n.curve("Min", lambda v: min(v, mp.mpf(60)), 60).curve("Exp", mp.exp),
    "Gelu": lambda n: n.curve("Gelu", lambda v: v * (mp.ncdf(v) if abs(v) < 40 else sigmoid(v * abs(v)))),
    "Gemm": Twin.gemm,
    "GlobalAveragePool": lambda n: n.broadcast(n.y.sum(2, keepdims=True) / 2, "GlobalAveragePool"),
    "GlobalMaxPool": lambda n: n.broadcast(n.y.max(2, keepdims=True), "GlobalMaxPool"),
    "HardSigmoid": lambda n: n.curve(
        "HardSigmoid", lambda v: min(max(single(0.2) * v + 0.5, mp.zero), mp.one)
    ),
    "HardSwish": lambda n: n.curve("HardSwish", lambda v: v * min(max(v / 6 + 0.5, 0), 1)),
    "LeakyRelu": lambda n: n.curve("LeakyRelu", lambda v: v if v > 0 else single(0.01) * v),
    "Log": lambda n: n.positive().curve("Log", mp.log),
    "LogSoftmax": lambda n: n.then(log_softmax(n.y), "LogSoftmax"),
    "MatMul": lambda n: n.constant_op("MatMul", np.matmul, 2, 2),
    "Max": lambda n: n.skip_op("Max", np.maximum),
    "MaxPool": lambda n: n.broadcast(n.y.max(2, keepdims=True), "MaxPool", kernel_shape=[2]),
    "Mean": lambda n: n.then((n.y + 2 * n.skip[1]) / 3, "Mean", n.skip[0], n.skip[0]),
    "Mul": lambda n: n.constant_op("Mul", np.multiply, 2, 1),
    "PRelu": lambda n: n.constant_op("PRelu", lambda x, slope: np.where(x < 0, x * slope, x), 2),
    "Pow": lambda n: n.positive().curve("Pow", lambda v: v**-0.75, -0.75),
    "Reciprocal": lambda n: n.positive().curve("Reciprocal", lambda v: 1 / v),
    "ReduceMax": lambda n: n.broadcast(n.y.max(1, keepdims=True), "ReduceMax", np.array([1])),
    "ReduceSum": lambda n: n.broadcast(n.y.sum((1, 2), keepdims=True), "ReduceSum"),
    "Relu": lambda n: n.curve("Relu", lambda v: max(v, mp.zero)),
    "Selu": lambda n: n.curve("Selu", lambda v: 3 * (v if v > 0 else 5 * mp.expm1(v)), alpha=5.0, gamma=3.0),
    "Sigmoid": lambda n: n.curve("Sigmoid", sigmoid),
    "Sign": lambda n: n.curve("Sign", mp.sign),
    "Softmax": lambda n: n.then(each(mp.exp)(log_softmax(n.y)), "Softmax"),
    "Softplus": lambda n: n.curve("Softplus", lambda v: mp.log1p(mp.exp(v))),
    "Softsign": lambda n: n.curve("Softsign", lambda v: v / (1 + abs(v))),
    "Sqrt": lambda n: n.curve("Abs", abs).curve("Sqrt", mp.sqrt),
    "Sub": lambda n: n.skip_op("Sub", np.subtract),
    "Swish": lambda n: n.curve("Swish", lambda v: v * sigmoid(-3 * v), alpha=-3.0),
    "Tanh": lambda n: n.curve("Tanh", mp.tanh),
    "Transpose": lambda n: n.then(n.y.swapaxes(1, 2), "Transpose", perm=[0, 2, 1]),
    "choice": Twin.choice,
    "cubic": lambda n: n.resize("cubic", [[1 + mp.mpf(25) / 288, 0.5], [-mp.mpf(25) / 288, 0.5]]),
    "cube": lambda n: n.curve("Pow", lambda v: v**3, 3),
    "floor": lambda n: n.constant_op("Max", np.maximum, 2),
    "gate": Twin.gate,
    "linear": lambda n: n.resize("linear", [[1, 0.5], [0, 0.5]]),
    "matrix product": lambda n: n.skip_op("MatMul", np.matmul),
    "power of 2": lambda n: n.curve("Atan", mp.atan).curve("Pow", lambda v: 2**v, n.last, x=n.constant(2)),
    "product": lambda n: n.skip_op("Mul", np.multiply),
    "quotient": Twin.quotient,
    "silu": Twin.silu,
    "square": lambda n: n.then(n.y * n.y, "Mul", n.last),
    "tanh gelu": lambda n: n.curve(
        "Gelu",
        lambda v: v * sigmoid(mp.sqrt(8 / mp.pi) * (v + mp.mpf("0.044715") * v**3)),
        approximate="tanh",
    ),
}


def assert_sound(net):
    model = net.model()
    loose, close = (bnlab.bounds(model, net.low, net.high, intervals=quick) for quick in (True, False))
    lower, upper = exact(close[0]), exact(close[1])
    doubt = abs(net.y) * mp.ldexp(1, -900)  # the reference's own rounding
    assert ((lower <= net.y + doubt) & (net.y - doubt <= upper)).all(), [node.op_type for node in net.nodes]
    assert ((loose[0] <= close[0]) & (close[1] <= loose[1])).all()
    # The intervals could hide a fault in the terms, so each point must also fit its own values of them.
    box = Zonotope.box(Interval(net.low, net.high))
    chosen = np.flatnonzero(box.slack)
    (y,) = Network(model).run([box.with_terms(0, chosen)])
    unknowns = (net.x - exact(box.centre)).reshape(-1, 4)[:, chosen] / exact(box.slack.flat[chosen])
    rows = exact(y.stacked(1 + chosen.size, 0)).reshape(-1, 4)
    missed = net.y.reshape(-1, 4) - rows[0] - unknowns @ rows[1:]
    assert (abs(missed) <= exact(y.slack).ravel() + abs(rows).sum(0) * mp.ldexp(1, -900)).all()


@pytest.mark.parametrize("name", LAYERS)
def test_each_operator_is_sound(name):
    for seed, decades in enumerate([0, 0, 1, 3, 12, 40]):
        assert_sound(LAYERS[name](Twin(seed, decades)))


def random_network(seed):
    net = Twin(seed, [0, 0.5, 2, 8][seed % 4])
    for name in net.rng.choice(list(LAYERS), net.rng.integers(2, 9)):
        if net.rng.random() < 0.4:
            net.skip = net.last, net.y
        LAYERS[name](net)
        if name in ("square", "cube", "product", "matrix product", "gate", "quotient"):
            LAYERS["Asinh"](net)  # or the values would soon overflow
    return net


@pytest.mark.parametrize("seed", range(40))
def test_random_networks_are_sound(seed):
    assert_sound(random_network(seed))


@pytest.mark.parametrize("op", ["MatMul", "Mul"])
def test_a_product_that_underflows_is_not_taken_for_zero(op):
    model = Net((1, 1), np.float64).add(op, [[1e-200]]).add("Mul", 1e300).model()
    lower, upper = bnlab.bounds(model, 1e-200, 1e-200)
    assert lower <= 1e-100 <= upper


def test_softmax_of_large_close_values():
    x = 1e12 + np.float64([[0, 0.25, 1]])
    lower, upper = bnlab.bounds(Net((1, 3), np.float64).add("Softmax").model(), x, x)
    powers = np.exp(x - 1e12)
    assert ((lower <= powers / powers.sum()) & (powers / powers.sum() <= upper)).all()


def test_overflow_is_refused():
    with pytest.raises(ModelError, match="overflow"):
        bnlab.bounds(Net((1,)).add("Exp").add("Sub", "x").model(), 0, 800)


def deep(activation, depth=24, width=24):
    net = Net(("N", width))
    for _ in range(depth):
        net.add("Gemm", net.normal(width, width) / width**0.5).bn(width, bias=net.normal(width) / 3)
        x = net.last
        net.add("Sigmoid").add("Mul", x) if activation == "SiLU" else net.add(activation)
    return net


@pytest.mark.parametrize("activation", ["Relu", "SiLU", "Elu"])
@pytest.mark.parametrize("intervals", [False, True])
def test_a_deep_network_keeps_the_near_end(activation, intervals):
    net = deep(activation, 36)
    model = net.bn(24, mean=0.5).add("Tanh").model()
    lower, upper = bnlab.bounds(model, 0, 1, intervals=intervals)
    (y,) = run(model, np.float32(net.rng.random((256, 24))))
    assert ((lower - 1e-6 <= y) & (y <= upper + 1e-6)).all()
    floor = {"Relu": 0, "SiLU": -0.2785, "Elu": -1}[activation]
    assert (lower >= np.tanh(floor - 0.5)).all()


@pytest.mark.parametrize("activation", ["Relu", "Tanh", "SiLU", "Identity"])
def test_rounding_does_not_grow_with_depth_as_intervals_do(activation):
    net = deep(activation)
    x = net.sample()[:1]
    lower, upper = bnlab.bounds(net.model(), x, x)
    assert (upper - lower).max() < 1e-7


def test_a_deep_affine_network_is_exact():
    model = deep("Identity", 40).model()
    matrix, offset = bnlab.collapse(model)
    ((lower, upper),), is_exact = limits_of(Network(model), -1, 1, False)
    reach = np.abs(matrix).sum(axis=1)
    np.testing.assert_allclose(
        [lower[0], upper[0]], [offset - reach, offset + reach], atol=1e-7 * reach.max()
    )
    assert is_exact
