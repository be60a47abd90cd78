"""Interval arithmetic in float64, rounded outward. An end that needs no rounding stays exact.

Callers turn off NumPy's floating-point warnings, and check that the results are finite.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnlab.dtypes import Array

EPS = 2.0**-52
TINY = 2.0**-1000  # more than any sum loses to underflow

Linear = Callable[[Array, Array], Array]  # of tensors stacked on a leading axis, and a weight


@dataclass(frozen=True)
class Interval:
    low: Array
    high: Array

    @staticmethod
    def of(x: Any) -> Interval:
        return x if isinstance(x, Interval) else Interval(point := np.asarray(x, np.float64), point)

    @staticmethod
    def union(parts: Iterable[Interval]) -> Interval:
        lows, highs = zip(*((part.low, part.high) for part in parts), strict=True)
        return Interval(functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs))

    @staticmethod
    def where(condition: Array, a: Interval, b: Interval) -> Interval:
        return Interval(np.where(condition, a.low, b.low), np.where(condition, a.high, b.high))

    def ends(self) -> tuple[Array, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    def each(self, rising: Callable[[Array], Array]) -> Interval:
        """Apply a function that is exact and non-decreasing."""
        return Interval(rising(self.low), rising(self.high))

    def magnitude(self) -> Array:
        return np.maximum(-self.low, self.high)

    def ball(self) -> tuple[Array, Array]:
        """A centre, and a radius that reaches both ends from it."""
        centre = np.where(self.low == self.high, self.low, self.low / 2 + self.high / 2)
        return centre, np.asarray((self - centre).magnitude())

    def __and__(self, other: Interval) -> Interval:
        """The intersection. An end of `other` that is NaN is ignored."""
        low = np.where(other.low > self.low, other.low, self.low)
        return Interval(low, np.where(other.high < self.high, other.high, self.high))

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __add__(self, other: Any) -> Interval:
        other = Interval.of(other)
        return Interval(0 - _sum_up(-self.low, -other.low), _sum_up(self.high, other.high))

    def __sub__(self, other: Any) -> Interval:
        return self + -Interval.of(other)

    def __mul__(self, other: Any) -> Interval:
        return Interval.union(_product(a, b) for a in self.ends() for b in Interval.of(other).ends())

    def reciprocal(self) -> Interval:
        """NaN where the interval holds 0."""
        result = Interval.union(_rounded(1 / end, np.abs(end) == _grain(end)) for end in self.ends())
        return Interval.where((self.low > 0) | (self.high < 0), result, Interval.of(np.nan))

    def sqrt(self) -> Interval:
        def root(x: Array) -> Interval:
            square = _product(y := np.sqrt(x), y)
            return _rounded(y, (square.low == x) & (square.high == x))

        return Interval.union(map(root, self.ends()))

    def map(self, linear: Linear, weight: Array, count: int) -> Interval:
        """Apply a map whose every output is a sum of up to `count` products of an element and a weight.

        Each end is summed from the ends that it needs, so a huge far end does not blur a small near one.
        """
        ends = np.stack([self.low, self.high, np.abs(self.low), np.abs(self.high)])
        sums, units = linear(ends, np.maximum(weight, 0)), [grain(self.low), grain(self.high)]
        if (weight < 0).any():
            falling, units = linear(ends, np.maximum(-weight, 0)), [min(units)] * 2
            sums = sums + np.stack([-falling[1], -falling[0], falling[3], falling[2]])
        unit = grain(weight)
        below, above = (sum_error(size, count, own * unit) for size, own in zip(sums[2:], units, strict=True))
        return Interval(sums[0] - below, sums[1] + above)


def sum_error(size: Array, count: int, unit: float) -> Array:
    """A bound on the rounding of a sum of `count` products, taken in any order.

    `size` is the sum of their magnitudes, and each is a multiple of `unit`, a power of two or 0. The
    classic bound is count * EPS / 2 * size; twice that covers the rounding of `size` and of the bound too.
    """
    return np.where(size < unit * 2.0**53, 0, (count + 2) * EPS * size + (TINY if unit == 0 else 0))


def grain(x: Array) -> float:
    """The largest power of two, up to 1, that divides every element."""
    return float(_grain(x).min(initial=1))


def _grain(x: Array) -> Array:
    """The value of each element's lowest set bit, or infinity for 0."""
    fraction, exponent = np.frexp(x)
    digits = np.asarray(fraction * 2.0**53).astype(np.int64)
    return np.where(x == 0, np.inf, np.ldexp((digits & -digits).astype(np.float64), exponent - 53))


def _sum_up(a: Array, b: Array) -> Array:
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)  # Knuth's TwoSum, which is exact
    return np.where(error <= 0, total, np.nextafter(total, np.inf))


def _product(a: Array, b: Array) -> Interval:
    product = a * b
    return _rounded(product, np.abs(product) < _grain(a) * _grain(b) * 2.0**53)


def _rounded(x: Array, exact: Array) -> Interval:
    """Enclose a correctly rounded result, whose sign is right even if it underflowed."""
    inner, outer = np.nextafter(x, 0), np.nextafter(x, np.copysign(np.inf, x))
    return Interval.where(exact, Interval(x, x), Interval(np.minimum(inner, outer), np.maximum(inner, outer)))
