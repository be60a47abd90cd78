"""The nonlinear functions of one variable, each with its extrema, inflections and kinks."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnlab.bounding.interval import EPS, TINY, Interval
from bnlab.codegen.operators import activations, elementwise
from bnlab.dtypes import Array

_LIBRARY_ERROR = 32 * EPS  # NumPy's functions are within 4 EPS, and a formula here adds a few roundings


@dataclass(frozen=True)
class Curve:
    """Between its `breaks` a curve is monotone, and either convex or concave. `at` encloses a value."""

    at: Callable[[Array], Interval]
    breaks: tuple[Array | float, ...] = (0,)
    straight: bool = False  # between the breaks

    def image(self, x: Interval) -> Interval:
        return Interval.union(map(self.at, self._points(x)))

    def line(self, x: Interval) -> tuple[Array, Interval]:
        """The chord's slope, and the range of f(x) - slope * x."""
        points = self._points(x)
        values = list(map(self.at, points))
        slope = (values[-1].high - values[0].high) / (x.high - x.low)
        slope = np.where(np.isfinite(slope), slope, 0)
        gaps = [value - Interval.of(point) * slope for point, value in zip(points, values, strict=True)]
        for i, j in () if self.straight else itertools.pairwise(range(len(points))):
            # Each half of a convex or concave piece lies between the piece's chord and the other half's.
            a, b = points[i], points[j]
            middle = a / 2 + b / 2
            gap = self.at(middle) - Interval.of(middle) * slope
            bulge = Interval.union(gap + (gap - gaps[end]) * 1.01 for end in (i, j))
            halved = b - a > 2**10 * np.spacing(np.abs(middle))  # `middle` is central to well within that 1%
            whole = Interval.union((values[i], values[j])) - Interval(a, b) * slope
            gaps.append(Interval.where(halved, bulge, whole))
        return slope, Interval.union(gaps)

    def _points(self, x: Interval) -> list[Array]:
        return [x.low, *(np.clip(point, x.low, x.high) for point in self.breaks), x.high]


def _near(y: Any) -> Interval:
    """Enclose the exact value of a result that has a small relative error."""
    error = np.abs(y) * _LIBRARY_ERROR + TINY
    return Interval(y - error, y + error)


def _library(
    function: Callable[[Array], Array], root: float = 0, limit: float = np.inf
) -> Callable[[Array], Interval]:
    """Enclose a function with a small relative error, the sign of x - root, and magnitudes up to `limit`."""

    def at(x: Array) -> Interval:
        return _near(function(x)) & Interval(np.where(x >= root, 0, -limit), np.where(x <= root, 0, limit))

    return at


def _below_zero(at: Callable[[Array], Interval], *, straight: bool = False) -> Curve:
    """The identity for x >= 0."""
    return Curve(lambda x: Interval.where(x < 0, at(x), Interval.of(x)), straight=straight)


def _leaky(slope: Any) -> Curve:
    return _below_zero(lambda x: Interval.of(x) * slope, straight=True)


def _elu(alpha: float, gamma: float = 1) -> Curve:
    unscaled = _below_zero(lambda x: _EXPM1.at(x) * alpha)
    return Curve(lambda x: unscaled.at(x) * gamma)


def clip(low: Any = -np.inf, high: Any = np.inf) -> Curve:
    return Curve(lambda x: Interval.of(np.minimum(np.maximum(x, low), high)), (low, high), straight=True)


def power(exponent: Any) -> Curve:
    """NaN or infinite where the power is not defined."""

    def at(x: Array) -> Interval:
        y = np.power(x, exponent)  # its sign is right even if it underflowed
        size = _near(np.abs(y)) & Interval(np.zeros(()), np.array(np.inf))
        return Interval.where(np.signbit(y), -size, size)

    return Curve(at)


def _gelu(scale: float) -> Curve:
    """x / 2 * erfc(-scale * x). The breaks are its minimum and its inflections."""
    gate = Curve(_library(np.vectorize(math.erfc, [np.float64]), -np.inf, 2), ())
    breaks = (-math.sqrt(2), -0.7517915246935645, math.sqrt(2))
    return Curve(lambda x: gate.image(_near(-scale) * x) * 0.5 * x, breaks)


def _gelu_tanh(linear: float, cubic: float) -> Curve:
    def at(x: Array) -> Interval:
        return SIGMOID.image((_near(cubic) * x * x + _near(linear)) * x) * x

    return Curve(at, (-1.4185040087908283, -0.7524614220710163, 1.4185040087908283))


def _hard_swish(x: Array) -> Interval:
    return (Interval.of(np.clip(x, -3, 3)) + 3) * Interval.of(6).reciprocal() * x


_EXPM1 = Curve(_library(np.expm1), ())
EXP = Curve(_library(np.exp, -np.inf), ())
LOG = Curve(_library(np.log, 1), ())
RECIPROCAL = Curve(lambda x: Interval.of(x).reciprocal())  # NaN at its break
SIGMOID = Curve(_library(lambda x: 1 / (1 + np.exp(-x)), -np.inf, 1))
SOFTPLUS = Curve(_library(lambda x: np.logaddexp(0, x), -np.inf), ())
SQUARE = Curve(lambda x: Interval.of(x) * x)
# Its minimum, between its two inflections. Rounding these moves a value far less than _LIBRARY_ERROR.
SILU = Curve(
    _library(lambda x: x / (1 + np.exp(-x))), (-2.3993572805154675, -1.2784645427610738, 2.3993572805154675)
)

# By an activation's name or a Map's NumPy function. Each takes that function's parameters.
CURVES: dict[Any, Callable[..., Curve]] = {
    "celu": lambda alpha: _below_zero(lambda x: _EXPM1.image(Interval.of(alpha).reciprocal() * x) * alpha),
    "clip": clip,
    "elu": _elu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "hard_swish": lambda sixth, half: Curve(_hard_swish, (-3, -1.5, 3)),  # with 1 / 6 not rounded
    "leaky_relu": _leaky,
    "relu": lambda: clip(0),
    "selu": _elu,
    "sigmoid": lambda: SIGMOID,
    "softplus": lambda: SOFTPLUS,
    "softsign": lambda: Curve(_library(lambda x: x / (1 + np.abs(x)), limit=1)),
    "tanh": lambda: Curve(_library(np.tanh, limit=1)),
    activations.leaky: _leaky,
    elementwise.erf: lambda: Curve(_library(elementwise.erf, limit=1)),
    elementwise.whole_power: lambda n: SQUARE if n == 2 else power(n),
    np.abs: lambda: Curve(lambda x: Interval.of(np.abs(x)), straight=True),
    np.arcsinh: lambda: Curve(_library(np.arcsinh)),
    np.arctan: lambda: Curve(_library(np.arctan)),
    np.clip: clip,
    np.exp: lambda: EXP,
    np.log: lambda: LOG,
    np.reciprocal: lambda: RECIPROCAL,
    np.sqrt: lambda: Curve(lambda x: Interval.of(x).sqrt(), ()),
}
