"""The activations, each as a function with its extrema, inflections and kinks."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnlab.bounding.interval import EPS, TINY, Interval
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


def _library(
    function: Callable[[Array], Array], root: float = 0, limit: float = np.inf
) -> Callable[[Array], Interval]:
    """Enclose a function with a small relative error, the sign of x - root, and magnitudes up to `limit`."""

    def at(x: Array) -> Interval:
        y = function(x)
        error = np.abs(y) * _LIBRARY_ERROR + TINY
        near = Interval(y - error, y + error)
        return near & Interval(np.where(x >= root, 0, -limit), np.where(x <= root, 0, limit))

    return at


def _below_zero(at: Callable[[Array], Interval], *, straight: bool = False) -> Curve:
    """The identity for x >= 0."""
    return Curve(lambda x: Interval.where(x < 0, at(x), Interval.of(x)), straight=straight)


def _leaky(slope: Any) -> Curve:
    return _below_zero(lambda x: Interval.of(x) * slope, straight=True)


def _selu(alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Curve:
    elu = CURVES["Elu"](alpha)
    return Curve(lambda x: elu.at(x) * gamma)


def _clip(min: Any = None, max: Any = None) -> Curve:
    low, high = -np.inf if min is None else min, np.inf if max is None else max
    return Curve(lambda x: Interval.of(np.minimum(np.maximum(x, low), high)), (low, high), straight=True)


def _hard_swish(x: Array) -> Interval:
    return (Interval.of(np.clip(x, -3, 3)) + 3) * Interval.of(6).reciprocal() * x


_EXPM1 = Curve(_library(np.expm1), ())
SIGMOID = Curve(_library(lambda x: 1 / (1 + np.exp(-x)), -np.inf, 1))
SOFTPLUS = Curve(_library(lambda x: np.logaddexp(0, x), -np.inf), ())
SQUARE = Curve(lambda x: Interval.of(x) * x)
# Its minimum, between its two inflections. Rounding these moves a value far less than _LIBRARY_ERROR.
SILU = Curve(
    _library(lambda x: x / (1 + np.exp(-x))), (-2.3993572805154675, -1.2784645427610738, 2.3993572805154675)
)

# Attributes by keyword. They are float32, so the defaults are too.
CURVES: dict[str, Callable[..., Curve]] = {
    "Abs": lambda: Curve(lambda x: Interval.of(np.abs(x)), straight=True),
    "Asinh": lambda: Curve(_library(np.arcsinh)),
    "Atan": lambda: Curve(_library(np.arctan)),
    "Celu": lambda alpha=1.0: _below_zero(
        lambda x: _EXPM1.image(Interval.of(alpha).reciprocal() * x) * alpha
    ),
    "Clip": _clip,
    "Elu": lambda alpha=1.0: _below_zero(lambda x: _EXPM1.at(x) * alpha),
    "Erf": lambda: Curve(_library(np.vectorize(math.erf, [np.float64]), limit=1)),
    "Exp": lambda: Curve(_library(np.exp, -np.inf), ()),
    "HardSwish": lambda: Curve(_hard_swish, (-3, -1.5, 3)),
    "LeakyRelu": lambda alpha=0.00999999977648258209228515625: _leaky(alpha),
    "Log": lambda: Curve(_library(np.log, 1), ()),
    "PRelu": _leaky,
    "Reciprocal": lambda: Curve(lambda x: Interval.of(x).reciprocal()),  # NaN at its break
    "Relu": lambda: _clip(0),
    "Selu": _selu,
    "Sigmoid": lambda: SIGMOID,
    "Softplus": lambda: SOFTPLUS,
    "Softsign": lambda: Curve(_library(lambda x: x / (1 + np.abs(x)), limit=1)),
    "Sqrt": lambda: Curve(lambda x: Interval.of(x).sqrt(), ()),
    "Tanh": lambda: Curve(_library(np.tanh, limit=1)),
}
