"""Activations. Those with constant parameters also fuse into BN's own kernels."""

import math
from collections.abc import Callable

import numpy as np

from bnlab.codegen.activations import RELU, Activation
from bnlab.codegen.operators.dims import product
from bnlab.codegen.operators.elementwise import erf, extreme, lined_up
from bnlab.codegen.operators.trace import Trace, literal, numbers_of, operator
from bnlab.codegen.operators.work import Tensor, known

_SIGMOID = "{0} < 0 ? exp({0}) / (1 + exp({0})) : 1 / (1 + exp(-{0}))"  # exp never overflows


def _activate(
    t: Trace, x: Tensor, activation: Activation, plain: str, in_numpy: Callable[..., np.ndarray]
) -> Tensor:
    return t.map(activation.apply("{0}"), in_numpy, x, activation=activation, plain=plain)


@operator("Relu")
def relu(t: Trace, x: Tensor) -> Tensor:
    return _activate(t, x, RELU, "{0} < 0 ? 0 : {0}", lambda v: np.maximum(v, 0))


@operator("LeakyRelu")
def leaky_relu(t: Trace, x: Tensor, *, alpha: float = float(np.float32(0.01))) -> Tensor:
    plain = f"{{0}} < 0 ? {literal(alpha)} * {{0}} : {{0}}"
    return _activate(t, x, Activation("leaky_relu", (alpha,)), plain, lambda v: leaky(v, alpha))


@operator("PRelu")
def prelu(t: Trace, x: Tensor, slope: Tensor) -> Tensor:
    if t.opset < 7 and slope.rank == 1 and x.rank > 1:  # one slope for each channel
        slope = lined_up(x, slope, 1)
    t.stretch(slope, x.shape)
    plain = "{0} < 0 ? {1} * {0} : {0}"
    return t.map("leaky_relu({0}, {1})", leaky, x, slope, plain=plain)


def leaky(x: np.ndarray, slope: np.ndarray | float) -> np.ndarray:
    return np.where(x < 0, slope * x, x)


@operator("Elu")
def elu(t: Trace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    plain = f"{{0}} < 0 ? {literal(alpha)} * expm1({{0}}) : {{0}}"
    return _activate(t, x, Activation("elu", (alpha,)), plain, lambda v: _elu(v, alpha))


@operator("Selu")
def selu(
    t: Trace, x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    plain = f"{literal(gamma)} * ({{0}} < 0 ? {literal(alpha)} * expm1({{0}}) : {{0}})"
    return _activate(t, x, Activation("selu", (alpha, gamma)), plain, lambda v: gamma * _elu(v, alpha))


def _elu(v: np.ndarray, alpha: float) -> np.ndarray:
    return np.where(v < 0, alpha * np.expm1(v), v)


@operator("Celu")
def celu(t: Trace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    plain = f"{{0}} < 0 ? {literal(alpha)} * expm1({{0}} / {literal(alpha)}) : {{0}}"
    activation = Activation("celu", (alpha,))
    return _activate(t, x, activation, plain, lambda v: np.where(v < 0, alpha * np.expm1(v / alpha), v))


@operator("Softsign")
def softsign(t: Trace, x: Tensor) -> Tensor:
    return _activate(t, x, Activation("softsign"), "{0} / (1 + fabs({0}))", lambda v: v / (1 + np.abs(v)))


@operator("Softplus")
def softplus(t: Trace, x: Tensor) -> Tensor:
    plain = "({0} < 0 ? 0 : {0}) + log1p(exp(-fabs({0})))"  # exp never overflows
    return _activate(t, x, Activation("softplus"), plain, lambda v: np.logaddexp(v, 0))


@operator("HardSigmoid")
def hard_sigmoid(t: Trace, x: Tensor, *, alpha: float = float(np.float32(0.2)), beta: float = 0.5) -> Tensor:
    plain = _clip_formula(0, 1).format(f"{literal(alpha)} * {{0}} + {literal(beta)}")
    activation = Activation("hard_sigmoid", (alpha, beta))
    return _activate(t, x, activation, plain, lambda v: np.clip(alpha * v + beta, 0, 1))


@operator("HardSwish")
def hard_swish(t: Trace, x: Tensor) -> Tensor:
    plain = "{0} * ({0} < -3 ? 0 : {0} > 3 ? 1 : ({0} + 3) / 6)"
    return _activate(
        t, x, Activation("hard_swish", (1 / 6, 0.5)), plain, lambda v: v * np.clip((v + 3) / 6, 0, 1)
    )


@operator("Gelu")
def gelu(t: Trace, x: Tensor, *, approximate: str = "none") -> Tensor:
    t.require(
        approximate in ("none", "tanh"), f"approximate is {approximate!r}, and must be 'none' or 'tanh'"
    )
    if approximate == "none":
        a = math.sqrt(0.5)
        plain = f"{{0}} / 2 * (1 + erf({{0}} * {literal(a)}))"
        return _activate(t, x, Activation("gelu", (a,)), plain, lambda v: v / 2 * (1 + erf(v * a)))
    a, b = math.sqrt(2 / math.pi), 0.044715
    plain = f"{{0}} / 2 * (1 + tanh({literal(a)} * ({{0}} + {literal(b)} * {{0}} * {{0}} * {{0}})))"
    activation = Activation("gelu_tanh", (2 * a, 2 * a * b))
    return _activate(t, x, activation, plain, lambda v: v / 2 * (1 + np.tanh(a * (v + b * v**3))))


@operator("Sigmoid")
def sigmoid(t: Trace, x: Tensor) -> Tensor:
    return _activate(t, x, Activation("sigmoid"), _SIGMOID, lambda v: 1 / (1 + np.exp(-v)))


@operator("Swish")
def swish(t: Trace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    plain = f"{{0}} * ({_SIGMOID.format(f'({literal(alpha)} * {{0}})')})"
    return _activate(t, x, Activation("swish", (alpha,)), plain, lambda v: v / (1 + np.exp(-alpha * v)))


@operator("Mish")
def mish(t: Trace, x: Tensor) -> Tensor:
    return t.map("{0} * {1}", np.multiply, x, tanh(t, softplus(t, x)))


@operator("Tanh")
def tanh(t: Trace, x: Tensor) -> Tensor:
    return _activate(t, x, Activation("tanh"), "tanh({0})", np.tanh)


@operator("Clip")
def clip(t: Trace, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """The bounds are attributes before opset 11, and inputs from then on."""
    if x.dtype.kind in "iu":  # no integer stands for an absent bound, and a float can't hold every int64
        for bound, largest in (min, True), (max, False):
            x = extreme(t, x, bound.view(()), largest) if isinstance(bound, Tensor) else x
        return x
    limit = float(np.finfo(np.float32).max) if t.opset < 11 else np.inf
    bounds = -limit if min is None else min, limit if max is None else max
    with np.errstate(over="ignore"):  # an attribute is a float32, which a half may not hold
        low, high = (b if isinstance(b, Tensor) else known(np.array(b, x.dtype)) for b in bounds)
    t.same(product((low.size, high.size)), 1, "each bound must be one number")
    if low.value is None or high.value is None:
        plain = "({0} < {1} ? {1} : {0}) > {2} ? {2} : {0} < {1} ? {1} : {0}"
        return t.map("clip({0}, {1}, {2})", np.clip, x, low.view(()), high.view(()), plain=plain)
    constants = float(numbers_of(low, "a bound").item()), float(numbers_of(high, "a bound").item())
    plain = _clip_formula(*constants)
    return _activate(t, x, Activation("clip", constants), plain, lambda v: np.clip(v, *constants))


def _clip_formula(low: float, high: float) -> str:
    """With no test for a bound that is absent. If the bounds cross, the upper one wins."""
    below = f"{{0}} < {literal(low)} ? {literal(high if low > high else low)} : " * (low > -np.inf)
    above = f"{{0}} > {literal(high)} ? {literal(high)} : " * (high < np.inf)
    return below + above + "{0}"
