"""Sets of tensors that affine maps carry exactly: centre + sum(e_i * term_i) + e * slack, all |e| <= 1.

Each term is one unknown shared by the whole network, which is why x - x comes out as 0. The slack
is a plain interval per element: it costs nothing to carry, and it is looser.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bnlab.graph.constants import Array

Map = Callable[[Array], Array]


@dataclass(frozen=True)
class Zonotope:
    rows: Array  # (1 + terms, *shape): the centre, then the terms
    slack: Array

    @staticmethod
    def box(centre: Array, radius: Array | float = 0) -> Zonotope:
        centre = np.asarray(centre, np.float64)
        return Zonotope(centre[None], np.broadcast_to(np.asarray(radius, np.float64), centre.shape))

    @property
    def centre(self) -> Array:
        return np.asarray(self.rows[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape[1:]

    def radius(self) -> Array:
        return np.asarray(np.abs(self.rows[1:]).sum(axis=0) + self.slack)

    def limits(self) -> tuple[Array, Array]:
        radius = self.radius()
        return np.asarray(self.centre - radius), np.asarray(self.centre + radius)

    def map(self, linear: Map, absolute: Map | None = None) -> Zonotope:
        """Apply a linear map that keeps a leading axis. `absolute` is the same with no negative weight."""
        rows = linear(self.rows)
        if not self.slack.any():
            return Zonotope(rows, np.broadcast_to(0.0, rows.shape[1:]))
        return Zonotope(rows, np.asarray((absolute or linear)(self.slack[None])[0]))

    def stacked(self, count: int, rank: int) -> Array:
        """The rows, filled up to `count` with zeros and to `rank` with leading axes."""
        rows = self.rows.reshape(len(self.rows), *(1,) * (rank - len(self.shape)), *self.shape)
        missing = count - len(rows)
        return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]))]) if missing else rows

    def __add__(self, other: Zonotope) -> Zonotope:
        count, rank = max(len(self.rows), len(other.rows)), max(len(self.shape), len(other.shape))
        return Zonotope(
            self.stacked(count, rank) + other.stacked(count, rank), np.asarray(self.slack + other.slack)
        )

    def scale(self, factor: Array | float) -> Zonotope:
        factor = np.asarray(factor, np.float64)
        rows = self.stacked(len(self.rows), max(len(self.shape), factor.ndim))
        return Zonotope(rows * factor, np.asarray(self.slack * np.abs(factor)))

    def with_terms(self, first: int) -> Zonotope:
        """Turn each element's slack into a term of its own, numbered from `first`."""
        loose = np.flatnonzero(self.slack)
        rows = self.stacked(1 + first + loose.size, len(self.shape)).reshape(1 + first + loose.size, -1)
        rows[1 + first + np.arange(loose.size), loose] = self.slack.ravel()[loose]
        return Zonotope(rows.reshape(len(rows), *self.shape), np.broadcast_to(0.0, self.shape))

    def through(self, function: Map, kinks: tuple[Array | float, ...] | None) -> Zonotope:
        """Apply a function that is monotone on each side of 0, and straight between `kinks` if given."""
        low, high = self.limits()
        at_low, at_high, at_turn = function(low), function(high), function(np.clip(0, low, high))
        least = np.minimum(np.minimum(at_low, at_high), at_turn)
        most = np.maximum(np.maximum(at_low, at_high), at_turn)
        if kinks is None:
            return between(least, most)
        straight = high > low
        for kink in kinks:
            straight = straight & ((high <= kink) | (low >= kink))
        slope = np.where(straight, (at_high - at_low) / (high - low), 0)
        offset = function(self.centre) - slope * self.centre
        return self.scale(slope) + between(
            np.where(straight, offset, least), np.where(straight, offset, most)
        )


Operand = Zonotope | Array


def lift(x: Operand) -> Zonotope:
    return x if isinstance(x, Zonotope) else Zonotope.box(x)


def between(low: Array, high: Array) -> Zonotope:
    centre = low / 2 + high / 2
    radius = np.maximum(high - centre, centre - low)
    short = (centre - radius > low) | (centre + radius < high)  # rounding lost the end nearer to zero
    return Zonotope.box(centre, np.where(short, np.nextafter(radius, np.inf), radius))
