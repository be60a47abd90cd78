"""Where the results along one axis come from, for Slice, Pad and Resize. Positions are exact fractions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bnlab.codegen.expr import Size, evaluate

Border = Literal["inside", "fill", "edge", "reflect", "wrap"]


@dataclass(frozen=True)
class Filter:
    """Weighs the neighbours of a position: linearly, or by Keys' cubic with the coefficient `cubic`.

    A `scale` under 1 widens it, against aliasing. The weights are scaled to add up to 1.
    """

    cubic: float | None = None
    scale: float = 1.0
    excludes_outside: bool = False

    @property
    def radius(self) -> int:
        return math.ceil((1 if self.cubic is None else 2) / self.scale)

    def weigh(self, distance: np.ndarray) -> np.ndarray:
        d, a = abs(distance) * self.scale, self.cubic
        if a is None:
            return np.asarray(np.maximum(1 - d, 0))
        return np.select([d < 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2])

    def neighbours(self, position: np.ndarray, divisor: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A row for each tap: its offset from position // divisor, and its weights, not yet scaled."""
        index, rest = np.divmod(position, divisor)
        offsets = np.arange(2 * self.radius)[:, None] + 1 - self.radius
        weights = self.weigh(offsets - rest / divisor)
        if self.excludes_outside:
            weights *= (index + offsets >= 0) & (index + offsets < length)
        return offsets, weights


@dataclass(frozen=True)
class Sampling:
    """Result i lies at (start + i * step) / divisor of the input. `start` and `step` may be negative.

    Without a `filter`, it is the element at that position plus rounding / divisor, rounded down.
    `border` says what lies past the ends. With "fill", a position there gives the fill value, and a filter's
    neighbours there repeat the edge.
    """

    start: Size
    step: Size = 1
    divisor: Size = 1
    border: Border = "inside"
    rounding: Size = 0
    filter: Filter | None = None

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.start, self.step, self.divisor, self.rounding

    @property
    def taps(self) -> int:
        """How many elements make one result."""
        return 2 * self.filter.radius if self.filter else 1

    def keeps(self, length: Size, count: Size) -> bool:
        """Whether the `count` results are just the `length` elements of the input."""
        return (self.start, self.step, count) == (0, self.divisor, length)

    def apply(
        self, x: np.ndarray, axis: int, count: int, fill: np.ndarray | None, sizes: Mapping[str, int]
    ) -> np.ndarray:
        """The `count` results along `axis`, in NumPy. Without a filter, `x` may have any type."""
        start, step, divisor, rounding = (evaluate(size, sizes) for size in self.sizes)
        length, before = x.shape[axis], (slice(None),) * axis
        if self.border == "inside" or count == 0:
            return x[(*before, slice(start, None, step or 1))][(*before, slice(count))]
        position = start + np.arange(count) * step
        if self.border != "fill":
            return self._at(x, axis, position + rounding, divisor)
        y = np.full((*x.shape[:axis], count, *x.shape[axis + 1 :]), fill, np.result_type(x, np.asarray(fill)))
        inside = (position >= 0) & (position <= (length - 1) * divisor)
        y[(*before, inside)] = self._at(x, axis, position[inside] + rounding, divisor)
        return y

    def _at(self, x: np.ndarray, axis: int, position: np.ndarray, divisor: int) -> np.ndarray:
        index, length = position // divisor, x.shape[axis]
        if self.border == "reflect":
            index = length - 1 - abs(index % max(2 * length - 2, 1) - (length - 1))
        if not self.filter:
            return x.take(index, axis, mode="wrap" if self.border == "wrap" else "clip")
        offsets, weights = self.filter.neighbours(position, divisor, length)
        weights = (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        terms = zip(weights, index + offsets, strict=True)
        return np.asarray(sum(weight * x.take(at, axis, mode="clip") for weight, at in terms))
