"""The size against which each element's error is judged, so that one huge value hides no other."""

import numpy as np

from bnlab.dtypes import FLOAT64

Array = np.ndarray
_ORDINARY = 16  # no magnitude up to this counts as huge
_CHANCE = 1e-4  # a pattern of magnitudes that is less likely than this is taken as real


def scale_of(expected: Array) -> Array:
    """Each element's magnitude, plus the typical one around it: a sum near zero errs as its terms do."""
    size = np.nan_to_num(np.abs(expected), posinf=0)
    gaps = _gaps(size)
    groups = np.searchsorted(gaps, size)
    typical = np.zeros(size.shape)
    for group in range(len(gaps) + 1):
        members = groups == group
        judged = members | (groups < group) & _strays(size, members) if group else members
        np.copyto(typical, _typical(size * members, size.max()), where=judged)
    return np.minimum(size + typical, np.finfo(FLOAT64).max)


def _gaps(size: Array) -> Array:
    """The magnitudes after which only huge ones follow, as a mask's -1e9 follows the logits.

    Among values spread evenly about zero, the next is r times the k-th smallest with probability r^-k.
    """
    ordered = np.unique(size)
    with np.errstate(divide="ignore", over="ignore"):
        ratios = ordered[1:] / ordered[:-1]
    chances = ratios ** -np.maximum(np.cumsum(ordered[:-1] > 0), 1)
    return np.asarray(ordered[:-1][(chances < _CHANCE) & (np.minimum(ratios, ordered[1:]) > _ORDINARY)])


def _strays(size: Array, huge: Array) -> Array:
    """The slices that huge values fill. Unlike a mask, a large channel has small values of its own."""
    filled = np.zeros(size.shape, bool)
    if size[huge].min() < np.quantile(size[huge], 0.5, method="lower") / 4:
        for axis in range(size.ndim):
            others = tuple(other for other in range(size.ndim) if other != axis or size.ndim == 1)
            filled |= huge.sum(others, keepdims=True) > 0.8 * (size > 0).sum(others, keepdims=True)
    return filled


def _typical(size: Array, largest: float) -> Array:
    """The median, times a factor for each sample, channel, row and column that stands apart from it."""
    unknown = np.asarray(min(largest, _ORDINARY))  # zeros say nothing of their terms
    live = np.unique(size[size > min(size.max(), 1) * 2**-24])  # dead units may be the majority
    if not live.size:
        return unknown
    typical = np.asarray(live[(live.size - 1) // 2])
    for axis, length in enumerate(size.shape):
        if 1 < length < size.size:
            slices = np.sort(np.moveaxis(size / typical, axis, 0).reshape(length, -1))
            # A ReLU may leave k values of an ordinary channel, all small by chance.
            factors = np.clip(
                1, medians(slices), slices[:, -1] * _CHANCE ** (-1 / np.maximum(_distinct(slices), 1))
            )
            factors = factors.reshape(-1, *[1] * (size.ndim - axis - 1))
            typical = np.where(factors > 0, typical * factors, np.minimum(typical, unknown))
    return typical


def medians(rows: Array) -> Array:
    """The lower median of each sorted row's nonzero values, or 0."""
    return np.asarray(rows[np.arange(len(rows)), -(np.count_nonzero(rows, axis=1) // 2) - 1])


def _distinct(rows: Array) -> Array:
    """How many different nonzero values each sorted row holds."""
    return np.asarray((rows[:, 1:] != rows[:, :-1]).sum(axis=1) + (rows[:, 0] > 0))
