"""The ways in which two sides may hold the same tensor, and a quick measure of whether they do."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from math import prod

import numpy as np

from bnlab.dtypes import Array

Shape = tuple[int, ...]
_SAMPLE = 2048  # elements by which partners are looked for
_MOST_AXES = 5  # with more, only the channels may have moved


@dataclass(frozen=True)
class Layout:
    """The suspect's tensor, transposed by `axes`, has the reference's order of elements."""

    axes: Shape
    suspect: Shape
    reference: Shape

    @property
    def fits(self) -> bool:
        return prod(self.suspect) == prod(self.reference)

    @property
    def regroups(self) -> bool:
        """Whether it also takes a reshape that does more than add and drop axes of size 1."""
        return [n for axis in self.axes if (n := self.suspect[axis]) > 1] != [
            n for n in self.reference if n > 1
        ]

    def to_reference(self, y: Array) -> Array:
        if y.ndim != len(self.axes):
            return y
        moved = y.transpose(self.axes)
        return moved.reshape(self.reference) if self.fits and y.shape == self.suspect else moved

    def to_suspect(self, y: Array) -> Array:
        if self.fits and y.shape == self.reference:
            y = y.reshape([self.suspect[axis] for axis in self.axes])
        return y.transpose(np.argsort(self.axes)) if y.ndim == len(self.axes) else y


@lru_cache(maxsize=1024)
def layouts(reference: Shape, suspect: Shape) -> tuple[Layout, ...]:
    """The plain reshape first, then the transpositions that give the reference's shape."""
    if prod(reference) != prod(suspect):
        return ()
    orders = dict.fromkeys(_orders(reference, suspect))
    return tuple(Layout(axes, suspect, reference) for axes in orders)


def _orders(reference: Shape, suspect: Shape) -> Iterator[Shape]:
    def fit(axes: Shape) -> bool:
        return not Layout(axes, suspect, reference).regroups

    yield (same := tuple(range(len(suspect))))
    if len(suspect) > 2:
        moves = [(0, same[-1], *same[1:-1]), (0, *same[2:], 1)]
        yield from filter(fit, moves)
        if any(map(fit, [same, *moves])):
            return
    if len(suspect) <= _MOST_AXES:
        yield from filter(fit, permutations(same))


def distance(reference: Array, suspect: Array, layout: Layout) -> float:
    """The root-mean-square difference of a sample, as a share of the values. At most 2."""
    a, b = sample(reference), sample(suspect.transpose(layout.axes))
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    if same.all():
        return 0.0
    size = np.linalg.norm(a[np.isfinite(a)]) + np.linalg.norm(b[np.isfinite(b)])
    return float(np.fmin(2 * np.linalg.norm((a - b)[~same]) / size, 2))


def sample(array: Array) -> Array:
    return (array[_places(array.shape)] if array.size > _SAMPLE else array.ravel()).astype(np.float64)


@lru_cache(maxsize=64)
def _places(shape: Shape) -> tuple[Array, ...]:
    return np.unravel_index(np.sort(np.random.default_rng(0).integers(prod(shape), size=_SAMPLE)), shape)
