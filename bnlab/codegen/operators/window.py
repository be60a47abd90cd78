"""The geometry of a sliding window, and convolution and pooling over it in NumPy."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import numpy as np

from bnlab.codegen.expr import Size, ceil_div, evaluate, maximum


@dataclass(frozen=True)
class Axis:
    """At position p of `count`, tap t reads element `p * stride + t * dilation - before` of `size`.

    What lies outside is padding. A pool's last window may pass even the `after` elements that were asked for.
    """

    size: Size
    count: Size
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_identity(self) -> bool:
        return (self.taps, self.stride, self.before, self.count) == (1, 1, 0, self.size)

    def at(self, sizes: Mapping[str, int]) -> "Axis":
        """With these values for its dynamic sizes."""
        dynamic = ("size", "count", "before", "after")
        return replace(self, **{name: evaluate(getattr(self, name), sizes) for name in dynamic})


Window = tuple[Axis, ...]


@dataclass(frozen=True)
class Phase:
    """An ordinary convolution that gives every `step`-th result along each axis, from `first` on.

    `taps` picks its weights, along each axis, from the whole kernel's. It may pick none.
    """

    window: Window
    taps: tuple[tuple[int, ...], ...]
    first: tuple[int, ...]
    step: tuple[int, ...]

    def weights(self, kernel: np.ndarray) -> np.ndarray:
        index: Any = (..., *np.ix_(*(np.array(taps, int) for taps in self.taps)))
        return kernel[index]


def phases(window: Window, transposed: bool) -> Iterator[Phase]:
    """A convolution is one phase. A transposed one is several, and none multiplies by an inserted zero."""
    if not transposed:
        taps = tuple(tuple(range(axis.taps)) for axis in window)
        yield Phase(window, taps, (0,) * len(window), (1,) * len(window))
        return
    steps = tuple(axis.stride for axis in window)
    for first in itertools.product(*map(range, steps)):
        axes, taps = zip(*map(_phase, window, first), strict=True)
        yield Phase(axes, taps, first, steps)


def _phase(axis: Axis, first: int) -> tuple[Axis, tuple[int, ...]]:
    """Result `first + q * stride` gets each whole input `q + (first + before - t * dilation) / stride`."""
    assert isinstance(axis.before, int)
    reach = first + axis.before
    taps = tuple(t for t in reversed(range(axis.taps)) if (reach - t * axis.dilation) % axis.stride == 0)
    before = (taps[0] * axis.dilation - reach) // axis.stride if taps else 0
    count = ceil_div(maximum(axis.size - first, 0) if first else axis.size, axis.stride)
    return Axis(
        axis.count, count, len(taps), 1, axis.dilation // gcd(axis.dilation, axis.stride), before
    ), taps


def convolve(x: np.ndarray, weights: np.ndarray, window: Window, groups: int, transposed: bool) -> np.ndarray:
    """One matrix product for each tap. Here and below, `window` has no dynamic size."""
    filters = weights.reshape(groups, len(weights) // groups, *weights.shape[1:])
    filters = filters.swapaxes(1, 2) if transposed else filters
    _, outputs, inputs = filters.shape[:3]
    sizes: list[Any] = [axis.size if transposed else axis.count for axis in window]
    y = np.zeros((len(x), groups * outputs, *sizes), np.result_type(x, weights))
    for phase in phases(window, transposed):
        index: Any = (..., *map(slice, phase.first, sizes, phase.step))
        part = y[index]
        kernel, pixels = phase.weights(filters), int(np.prod(part.shape[2:]))
        for tap, seen in zip(np.ndindex(kernel.shape[3:]), _taps(x, phase.window, 0), strict=True):
            matrix = np.ascontiguousarray(kernel[(..., *tap)])
            part += (matrix @ seen.reshape(len(x), groups, inputs, pixels)).reshape(part.shape)
    return y


def max_pool(x: np.ndarray, window: Window) -> np.ndarray:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    return functools.reduce(np.maximum, _taps(x, window, lowest))


def max_indices(x: np.ndarray, window: Window, by_columns: bool) -> np.ndarray:
    numbers = np.arange(x.size).reshape(x.shape)
    if by_columns:
        numbers = numbers.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    largest = max_pool(x, window)
    found = np.full(largest.shape, -1)
    for seen, number in zip(_taps(x, window, 0), _taps(numbers, window, -1), strict=True):
        found = np.where((found < 0) & ((seen == largest) | np.isnan(seen)), number, found)
    return found


def sum_pool(x: np.ndarray, window: Window) -> np.ndarray:
    return functools.reduce(np.add, _taps(x, window, 0))


def pool_counts(window: Window, counts_padding: bool) -> np.ndarray:
    """What a mean divides each window's sum by."""
    if counts_padding:
        window = tuple(replace(axis, size=axis.before + axis.size + axis.after, before=0) for axis in window)
    sizes: list[Any] = [axis.size for axis in window]
    return sum_pool(np.ones(sizes), window)


def _taps(x: np.ndarray, window: Window, padding: float) -> Iterator[np.ndarray]:
    """For each tap, the element that it sees at each position."""
    counts: list[Any] = [axis.count for axis in window]
    for tap in np.ndindex(*(axis.taps for axis in window)):
        positions, elements = zip(*map(_inside, window, tap), strict=True)
        seen = np.full((*x.shape[: -len(window)], *counts), padding, x.dtype)
        seen[(..., *positions)] = x[(..., *elements)]
        yield seen


def _inside(axis: Any, tap: int) -> tuple[slice, slice]:
    """The positions at which `tap` sees no padding, and the elements that it sees there."""
    shift = tap * axis.dilation - axis.before
    first = max(-(shift // axis.stride), 0)
    end = max(min(-((shift - axis.size) // axis.stride), axis.count), first)
    return slice(first, end), slice(first * axis.stride + shift, end * axis.stride + shift, axis.stride)
