"""Arithmetic and activations."""

from collections.abc import Callable

import numpy as np

from bnlab.codegen.activations import RELU, Activation
from bnlab.codegen.expr import Size
from bnlab.codegen.operators.dims import product, quotient
from bnlab.codegen.operators.trace import Trace, Undecided, axis_of, literal, numbers_of, one_type, operator
from bnlab.codegen.operators.work import Tensor, known

_SIGNS = {"Add": ("+", np.add), "Sub": ("-", np.subtract), "Mul": ("*", np.multiply), "Div": ("/", np.divide)}


@operator(*_SIGNS)
def arithmetic(t: Trace, a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    sign, in_numpy = _SIGNS[t.node.op_type]
    if broadcast and axis is not None:  # in opset 6, b lines up with a at `axis`
        b = b.view(b.shape + (1,) * (a.rank - axis_of(axis, a.rank) - b.rank))
    if a.value is not None and b.value is not None:
        on_each = np.frompyfunc(lambda p, q: _on_sizes(sign, p, q), 2, 1)
        return known(
            np.array(on_each(a.value.astype(object), b.value.astype(object)), object), one_type(a, b)
        )
    return t.map(f"{{0}} {sign} {{1}}", in_numpy, a, b)


def _on_sizes(sign: str, a: Size, b: Size) -> Size:
    """Shape arithmetic with a dynamic size in it, where no result may be negative."""
    if isinstance(a, int) and isinstance(b, int) and sign != "/":
        return {"+": a + b, "-": a - b, "*": a * b}[sign]
    if sign == "-" or any(isinstance(size, int) and size < 0 for size in (a, b)):
        raise Undecided("shape arithmetic on a dynamic size may give a negative number")
    return a + b if sign == "+" else product((a, b)) if sign == "*" else quotient(a, b)


@operator("Max", "Min")
def extreme(t: Trace, x: Tensor, *others: Tensor) -> Tensor:
    """What PyTorch's exporter writes for a clamp with one bound. NaN wins, as in NumPy."""
    sign, in_numpy = (">", np.maximum) if t.node.op_type == "Max" else ("<", np.minimum)
    for other in others:
        if x.value is not None and other.value is not None:
            x = known(in_numpy(numbers_of(x, "an input"), numbers_of(other, "an input")), one_type(x, other))
        else:
            formula = f"{{0}} {sign} {{1}} || {{0}} != {{0}} ? {{0}} : {{1}}"
            x = t.map(formula, in_numpy, x, other, plain=formula.replace("{0} != {0}", "isnan({0})"))
    return x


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
    return _activate(t, x, Activation("leaky_relu", (alpha,)), plain, lambda v: np.where(v < 0, alpha * v, v))


@operator("Sigmoid")
def sigmoid(t: Trace, x: Tensor) -> Tensor:
    plain = "{0} < 0 ? exp({0}) / (1 + exp({0})) : 1 / (1 + exp(-{0}))"  # exp never overflows
    return _activate(t, x, Activation("sigmoid"), plain, lambda v: 1 / (1 + np.exp(-v)))


@operator("Tanh")
def tanh(t: Trace, x: Tensor) -> Tensor:
    return _activate(t, x, Activation("tanh"), "tanh({0})", np.tanh)


@operator("Clip")
def clip(t: Trace, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """The bounds are attributes before opset 11, and inputs from then on."""
    if x.value is not None and x.dtype.kind in "iu":
        least, most = (numbers_of(b, "a bound") if isinstance(b, Tensor) else None for b in (min, max))
        return known(np.clip(numbers_of(x, "its input"), least, most))
    limit = float(np.finfo(np.float32).max) if t.opset < 11 else np.inf
    bounds = -limit if min is None else min, limit if max is None else max
    with np.errstate(over="ignore"):  # an attribute is a float32, which a half may not hold
        low, high = (b if isinstance(b, Tensor) else known(np.array(b, x.dtype)) for b in bounds)
    t.same(product((low.size, high.size)), 1, "each bound must be one number")
    if low.value is None or high.value is None:
        plain = "({0} < {1} ? {1} : {0}) > {2} ? {2} : {0} < {1} ? {1} : {0}"
        return t.map("clip({0}, {1}, {2})", np.clip, x, low.view(()), high.view(()), plain=plain)
    constants = float(low.value.item()), float(high.value.item())
    plain = _clip_formula(*constants)
    return _activate(t, x, Activation("clip", constants), plain, lambda v: np.clip(v, *constants))


def _clip_formula(low: float, high: float) -> str:
    """With no test for a bound that is absent. If the bounds cross, the upper one wins."""
    below = f"{{0}} < {literal(low)} ? {literal(high if low > high else low)} : " * (low > -np.inf)
    above = f"{{0}} > {literal(high)} ? {literal(high)} : " * (high < np.inf)
    return below + above + "{0}"
