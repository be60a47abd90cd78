"""Sets of tensors that affine maps carry exactly: centre + sum(e_i * term_i) + e * slack, all |e| <= 1.

Each term (a generator) scales one noise symbol e_i that the whole network shares, which is why x - x
comes out as 0. The slack is an independent radius for each element: cheap to carry, but looser. Every
rounding error goes into it. A centre and a radius can't describe [0, 1e20] to better than 1e4, so each set is
also intersected with an interval.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bnlab.bounding.curves import Curve
from bnlab.bounding.interval import EPS, TINY, Interval, Linear, grain, sum_error
from bnlab.dtypes import Array

_SMALL = 2**14  # numbers in the rows, up to which it pays to look for sums that need no rounding
_NEGLIGIBLE = 2.0**-36  # of an element's size: slack below this is not worth a term


@dataclass(frozen=True)
class Zonotope:
    rows: Array  # (1 + terms, *shape): the centre, then the terms
    slack: Array
    interval: Interval

    @staticmethod
    def box(x: Any) -> Zonotope:
        """From an interval, or from one tensor."""
        centre, radius = (x := Interval.of(x)).ball()
        return Zonotope(centre[None], radius, x)

    @staticmethod
    def where(condition: Array, a: Zonotope, b: Zonotope) -> Zonotope:
        count, rank = max(len(a.rows), len(b.rows)), max(condition.ndim, len(a.shape), len(b.shape))
        rows = np.where(condition, a.stacked(count, rank), b.stacked(count, rank))
        return Zonotope(
            rows, np.where(condition, a.slack, b.slack), Interval.where(condition, a.limits, b.limits)
        )

    @property
    def centre(self) -> Array:
        return np.asarray(self.rows[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape[1:]

    @property
    def terms(self) -> int:
        return len(self.rows) - 1

    @cached_property
    def limits(self) -> Interval:
        """The narrowest interval that is known to hold the set."""
        if not self.terms:
            return self.interval
        radius = (
            Interval.of(self._spread) + sum_error(self._spread, self.terms, self._grain) + self.slack
        ).high
        return self.interval & (Interval(-radius, radius) + self.centre)

    @cached_property
    def _spread(self) -> Array:
        return np.asarray(np.abs(self.rows[1:]).sum(axis=0))

    @cached_property
    def _grain(self) -> float:
        return grain(self.rows) if self.rows.size <= _SMALL else 0

    @property
    def _size(self) -> Array:
        return np.asarray(np.abs(self.centre) + self._spread)

    def within(self, interval: Interval) -> Zonotope:
        return replace(self, interval=self.interval & interval)

    def moved(self, move: Callable[[Array], Array]) -> Zonotope:
        """Rearrange the elements, with a function that keeps a leading axis."""
        slack, low, high = move(np.stack([self.slack, self.limits.low, self.limits.high]))
        return Zonotope(move(self.rows), np.asarray(slack), Interval(low, high))

    def reshape(self, shape: tuple[int, ...]) -> Zonotope:
        return self if shape == self.shape else self.moved(lambda rows: rows.reshape(len(rows), *shape))

    def map(self, linear: Linear, weight: Array, count: int) -> Zonotope:
        """Apply a map whose every output is a sum of up to `count` products of an element and a weight."""
        size, slack = linear(np.stack([self._size, self.slack]), np.abs(weight))
        error = sum_error(size, count, self._grain and self._grain * grain(weight))
        return Zonotope(
            linear(self.rows, weight),
            _above(slack + error, count, self.slack.any()),
            self.limits.map(linear, weight, count),
        )

    def scale(self, factor: Any) -> Zonotope:
        """Multiply by a tensor, or by some tensor in an interval."""
        middle, doubt = (factor := Interval.of(factor)).ball()
        rows = self.stacked(len(self.rows), max(len(self.shape), middle.ndim))
        error = sum_error(self._size * np.abs(middle), 1, self._grain * grain(middle))
        slack = self.slack * np.abs(middle) + self.limits.magnitude() * doubt + error
        return Zonotope(
            rows * middle, _above(slack, 3, self.slack.any() or doubt.any()), self.limits * factor
        )

    def __add__(self, other: Zonotope) -> Zonotope:
        count, rank = max(len(self.rows), len(other.rows)), max(len(self.shape), len(other.shape))
        error = sum_error(self._size + other._size, 2, min(self._grain, other._grain))
        return Zonotope(
            self.stacked(count, rank) + other.stacked(count, rank),
            _above(self.slack + other.slack + error, 3, False),
            self.limits + other.limits,
        )

    def __neg__(self) -> Zonotope:
        return Zonotope(-self.rows, self.slack, -self.limits)

    def through(self, curve: Curve) -> Zonotope:
        image = curve.image(self.limits)
        if not self.terms:
            return Zonotope.box(image)
        slope, gap = curve.line(self.limits)
        return replace(self.scale(slope) + Zonotope.box(gap), interval=image)

    def stacked(self, count: int, rank: int) -> Array:
        """The rows, filled up to `count` with zeros and to `rank` with leading axes."""
        rows = self.rows.reshape(len(self.rows), *(1,) * (rank - len(self.shape)), *self.shape)
        missing = count - len(rows)
        return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]))]) if missing else rows

    def tightened(self) -> Zonotope:
        """Replace an element by its interval wherever its slack alone is wider than that."""
        box = Zonotope.box(self.limits)
        if (kept := self.slack <= box.slack).all():
            return self
        rows = np.where(kept, self.rows, 0)
        rows[0] = np.where(kept, self.centre, box.centre)
        return Zonotope(rows, np.where(kept, self.slack, box.slack), self.limits)

    def loose(self) -> Array:
        """The flat indices of the elements whose slack is not negligible, if only from rounding."""
        return np.flatnonzero(self.slack > _NEGLIGIBLE * self.limits.magnitude() + TINY / EPS)

    def with_terms(self, first: int, chosen: Array) -> Zonotope:
        """Turn each chosen element's slack into a term of its own, numbered from `first`."""
        rows = self.stacked(1 + first + chosen.size, len(self.shape)).reshape(1 + first + chosen.size, -1)
        slack = self.slack.flatten()
        rows[1 + first + np.arange(chosen.size), chosen], slack[chosen] = slack[chosen], 0
        return Zonotope(rows.reshape(len(rows), *self.shape), slack.reshape(self.shape), self.limits)


ZonotopeOrArray = Zonotope | Array  # an array is a constant


def lift(x: ZonotopeOrArray) -> Zonotope:
    return x if isinstance(x, Zonotope) else Zonotope.box(x)


def fixed(x: ZonotopeOrArray) -> Array:
    if isinstance(x, Zonotope):
        raise ValueError("a parameter depends on the input")
    return x.astype(np.float64)


def moved(x: ZonotopeOrArray, move: Callable[[Array], Array]) -> ZonotopeOrArray:
    return x.moved(move) if isinstance(x, Zonotope) else move(x)


def bilinear(times: Callable[[Any, Any], Zonotope], a: ZonotopeOrArray, b: ZonotopeOrArray) -> Zonotope:
    """Extend a product that needs one constant side: ab = aq + p(b - q) + (a - p)(b - q)."""
    if not (isinstance(a, Zonotope) and isinstance(b, Zonotope)):
        return times(a, b)
    (p, reach_a), (q, reach_b) = a.limits.ball(), b.limits.ball()
    return times(a, q) + times(p, b + lift(-q)) + times(Zonotope.box(Interval(-reach_a, reach_a)), reach_b)


def _above(total: Array, count: int, may_underflow: bool | np.bool_) -> Array:
    """An upper bound on the exact value of a sum of `count` non-negative products."""
    return np.asarray(total * (1 + (count + 4) * EPS) + (TINY if may_underflow else 0))
