"""What each scalar function of a Map does to Zonotopes. A function's constants come after its operands."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from bnlab.bounding import curves
from bnlab.bounding.curves import CURVES, Curve
from bnlab.bounding.interval import Interval
from bnlab.bounding.zonotope import Zonotope, ZonotopeOrArray, bilinear, fixed, lift
from bnlab.codegen.operators import elementwise, products
from bnlab.codegen.operators.activations import leaky
from bnlab.codegen.operators.work import Map
from bnlab.dtypes import Array


def function_of(work: Map) -> Any:
    """The key of the tables here and in `curves`: an activation's name, or a NumPy function."""
    if work.activation:
        return work.activation.name
    return work.in_numpy.func if isinstance(work.in_numpy, partial) else work.in_numpy


def transfer(work: Map, operands: Sequence[ZonotopeOrArray]) -> Zonotope:
    function = function_of(work)
    constants = work.activation.constants if work.activation else ()
    keywords = work.in_numpy.keywords if isinstance(work.in_numpy, partial) else {}
    if function in CURVES:
        x, *parameters = operands
        return lift(x).through(CURVES[function](*map(fixed, parameters), *constants, **keywords))
    if function not in _RULES:
        raise ValueError("it is supported only on constants")
    return _RULES[function](*operands, *constants, **keywords)


def is_affine(work: Map, varies: Sequence[bool]) -> bool:
    function = function_of(work)
    if function is np.multiply:
        return not all(varies)
    if function is elementwise.divide:
        return not varies[1]
    if function is np.where:
        return not varies[0]
    return function in (np.asarray, np.add, np.subtract, np.negative, products.weighted_sum)


def multiply(a: ZonotopeOrArray, b: ZonotopeOrArray) -> Zonotope:
    if a is b:
        return lift(a).through(curves.SQUARE)
    product = bilinear(lambda a, b: b.scale(a) if isinstance(b, Zonotope) else lift(a).scale(b), a, b)
    both = isinstance(a, Zonotope) and isinstance(b, Zonotope)
    return product.within(lift(a).limits * lift(b).limits) if both else product


def divide(a: ZonotopeOrArray, b: Any) -> Zonotope:
    if isinstance(b, Zonotope):
        return multiply(a, b.through(curves.RECIPROCAL))
    return lift(a).scale(Interval.of(b).reciprocal())


def _weighted_sum(*terms: ZonotopeOrArray, factors: Sequence[float]) -> Zonotope:
    first, *rest = (lift(x) if f == 1 else lift(x).scale(f) for x, f in zip(terms, factors, strict=True))
    return sum(rest, first)


def _power(x: ZonotopeOrArray, exponent: ZonotopeOrArray) -> Zonotope:
    if isinstance(exponent, Zonotope):
        return multiply(exponent, lift(x).through(curves.LOG)).through(curves.EXP)
    return lift(x).through(curves.power(fixed(exponent)))


def _extreme(function: np.ufunc, *operands: ZonotopeOrArray) -> Zonotope:
    """np.maximum or np.minimum. Against a constant it is a clip, which keeps the terms."""
    x, other = sorted(operands, key=lambda each: not isinstance(each, Zonotope))
    if not isinstance(other, Zonotope):
        return lift(x).through(curves.clip(**{"low" if function is np.maximum else "high": fixed(other)}))
    a, b = lift(x).limits, other.limits
    return Zonotope.box(Interval(function(a.low, b.low), function(a.high, b.high)))


def _step(function: Callable[[Array], Array], x: ZonotopeOrArray) -> Zonotope:
    """For a function of steps, which NumPy computes exactly."""
    return Zonotope.box(Curve(lambda point: Interval.of(function(point))).image(lift(x).limits))


def _compare(function: np.ufunc, a: ZonotopeOrArray, b: ZonotopeOrArray) -> Zonotope:
    return _step(lambda difference: function(difference, 0), lift(a) + -lift(b))


def _where(*operands: ZonotopeOrArray) -> Zonotope:
    """Booleans are 0 and 1. Where the condition is open, the result is anything between the two sides."""
    condition, a, b = map(lift, operands)
    either = Zonotope.box(Interval.union((a.limits, b.limits)))
    return Zonotope.where(condition.limits.low > 0, a, Zonotope.where(condition.limits.high < 1, b, either))


_RULES: dict[Any, Callable[..., Zonotope]] = {
    np.asarray: lift,
    np.add: lambda a, b: lift(a) + lift(b),
    np.subtract: lambda a, b: lift(a) + -lift(b),
    np.negative: lambda x: -lift(x),
    np.multiply: multiply,
    elementwise.divide: divide,
    products.weighted_sum: _weighted_sum,
    np.power: _power,
    np.maximum: partial(_extreme, np.maximum),
    np.minimum: partial(_extreme, np.minimum),
    **{f: partial(_step, f) for f in (np.sign, np.floor, np.ceil)},
    **{f: partial(_compare, f) for f in (np.equal, np.greater, np.greater_equal, np.less, np.less_equal)},
    np.logical_and: partial(_extreme, np.minimum),
    np.logical_or: partial(_extreme, np.maximum),
    np.logical_xor: partial(_compare, np.not_equal),
    np.logical_not: lambda x: lift(np.ones(())) + -lift(x),
    np.where: _where,
    "hard_sigmoid": lambda x, alpha, beta: (lift(x).scale(alpha) + lift(beta)).through(curves.clip(0, 1)),
    "swish": lambda x, alpha: divide(lift(x).scale(alpha).through(curves.SILU), alpha),
}
# The functions that take integers to integers.
WHOLE = {np.add, np.subtract, np.multiply, np.negative, np.abs, np.sign, np.maximum, np.minimum, np.where}
WHOLE |= {"relu", leaky}
