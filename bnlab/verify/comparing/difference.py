"""How one array differs from the expected one, given the error allowed for each element."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bnlab.verify.comparing.regions import Mask

Array = NDArray[Any]
_MAP_ROWS, _MAP_COLUMNS = 32, 48


@dataclass(frozen=True)
class Difference:
    """`ratio` is the largest error as a multiple of its tolerance. `index` is where that is."""

    name: str
    ok: bool
    shape: tuple[int, ...]
    expected_shape: tuple[int, ...]
    wrong: int = 0
    nans: int = 0
    max_error: float = 0.0
    ratio: float = 0.0
    index: tuple[int, ...] | None = None
    actual: float | None = None
    expected: float | None = None
    ratios: Array | None = field(default=None, repr=False, compare=False)

    @property
    def mask(self) -> Mask:
        assert self.ratios is not None, "arrays of different shapes have no wrong elements"
        return self.ratios > 1

    def with_channels_on(self, axis: int) -> "Difference":
        """Shapes and the index in the caller's order of axes. `ratios` keeps channels on axis 1."""
        if self.shape != self.expected_shape or len(self.shape) < 2:
            return self
        order = [i for i in range(len(self.shape)) if i != 1]
        order.insert(axis % len(self.shape), 1)
        shape = tuple(self.shape[i] for i in order)
        index = self.index and tuple(self.index[i] for i in order)
        return replace(self, shape=shape, expected_shape=shape, index=index)

    def error_map(self) -> tuple[Array, list[str]]:
        """The worst ratio in each cell of a small (channels, positions) grid, and a label for each row."""
        assert self.ratios is not None, "arrays of different shapes have no error map"
        rows = by_channel(self.ratios) if self.ratios.ndim > 1 else self.ratios.reshape(-1, 1)
        first, second = (
            np.unique(np.linspace(0, size, limit, endpoint=False).astype(int))
            for size, limit in zip(rows.shape, (_MAP_ROWS, _MAP_COLUMNS), strict=True)
        )
        ends = [*first[1:], len(rows)]
        labels = [str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in zip(first, ends, strict=True)]
        return np.maximum.reduceat(np.maximum.reduceat(rows, first, 0), second, 1), labels


def measure(name: str, actual: Array, expected: Array, allowed: ArrayLike) -> Difference:
    """NaN on either side is wrong. An infinity is right only where the same one is expected."""
    if actual.shape != expected.shape:
        return Difference(name, False, actual.shape, expected.shape, max_error=np.inf, ratio=np.inf)
    if not actual.size:
        return Difference(name, True, actual.shape, expected.shape)
    with np.errstate(all="ignore"):
        error = np.abs(np.subtract(actual, expected, dtype=np.float64, casting="unsafe")).reshape(-1)
        same = np.reshape(actual == expected, -1)
        if actual.dtype.kind in "iu" and expected.dtype.kind in "iu":
            error = np.maximum(error, ~same)  # float64 can't tell large integers apart
        error[same] = 0
        ratios = error / np.broadcast_to(allowed, actual.shape).reshape(-1)
    ratios[same] = 0
    nans = np.isnan(error)
    ratios[np.isnan(ratios)] = np.inf
    worst, wrong = int(ratios.argmax()), int((ratios > 1).sum())
    index = tuple(int(i) for i in np.unravel_index(worst, actual.shape))
    return Difference(
        name,
        ok=not wrong,
        shape=actual.shape,
        expected_shape=expected.shape,
        wrong=wrong,
        nans=int(nans.sum()),
        max_error=float(error.max()),
        ratio=float(ratios[worst]),
        index=index,
        actual=float(actual[index]),
        expected=float(expected[index]),
        ratios=ratios.reshape(actual.shape),
    )


def by_channel(a: Array) -> Array:
    """An (N, C, ...) array as (C, count) rows."""
    return np.ascontiguousarray(a.swapaxes(0, 1)).reshape(a.shape[1], a.size // max(a.shape[1], 1))
