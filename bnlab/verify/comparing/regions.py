"""Finds a rule for where the wrong elements lie, such as "only the last C % 4 channels"."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
_WIDTHS = (4, 8, 2, 16, 32, 64, 128, 256, 512, 1024, 3)
_FILLED = 0.7  # a wrong kernel gets some elements right by luck


@dataclass(frozen=True)
class Axis:
    """One way to number the elements of an (N, C, inner) array."""

    size: str
    unit: str
    within: str
    fold: Callable[[Mask, int], Mask]  # (array, W) -> one row for each index


_AXES = (
    Axis("C", "channel", "", lambda m, w: m.swapaxes(0, 1).reshape(m.shape[1], -1)),
    Axis("N", "sample", "", lambda m, w: m.reshape(len(m), -1)),
    Axis("(H*W)", "element", " of each plane", lambda m, w: m.reshape(-1, m.shape[2]).T),
    Axis("size", "element", " of the tensor", lambda m, w: m.reshape(-1, 1)),
    Axis("(C*H*W)", "element", " of each sample", lambda m, w: m.reshape(len(m), -1).T),
    Axis("(N*H*W)", "value", " of each channel", lambda m, w: m.swapaxes(1, 2).reshape(-1, m.shape[1])),
    Axis("(N*C)", "plane", "", lambda m, w: m.reshape(-1, m.shape[2])),
    Axis("W", "column", "", lambda m, w: m.reshape(-1, w).T),
    Axis(
        "H",
        "row",
        "",
        lambda m, w: m.reshape(-1, m.shape[2] // w, w).swapaxes(0, 1).reshape(m.shape[2] // w, -1),
    ),
)


@dataclass(frozen=True)
class Region:
    """Some indices along an axis. `holds(index, size)` says which."""

    text: str
    axis: Axis
    holds: Callable[[Any, int], Any]

    def share(self, shape: Sequence[int]) -> float:
        """How much of an array of this shape lies inside."""
        size = len(_fold(self.axis, np.broadcast_to(False, shape))) if math.prod(shape) else 0
        return float(np.mean(self.holds(np.arange(size), size))) if size else 0.0


def locate(wrong: Sequence[Mask], right: Sequence[Sequence[int]] = ()) -> Region | None:
    """The region that holds the wrong elements of every mask, and none of the shapes that were `right`.

    Channels are on axis 1. A rank-1 mask has one value per channel.
    """
    if all(mask.mean() >= 0.999 for mask in wrong):
        return None
    best, best_fill = None, _FILLED
    for axis in _AXES:
        profiles = [_fold(axis, mask).mean(axis=1) for mask in wrong]
        for region in _candidates(axis, max(profiles, key=lambda p: (p == 0).sum())):
            fill = _fill(region, profiles)
            if fill > best_fill + 0.02 and sum(region.share(s) > 0 for s in right) <= len(right) / 4:
                best, best_fill = region, fill
    return best


def _fold(axis: Axis, mask: Mask) -> Mask:
    if mask.ndim < 2:
        mask = mask.reshape(1, -1)
    return axis.fold(mask.reshape(*mask.shape[:2], -1), mask.shape[-1] if mask.ndim > 2 else 1)


def _fill(region: Region, profiles: Sequence[NDArray[Any]]) -> float:
    fills, spared = [], []
    for profile in profiles:
        inside = region.holds(np.arange(len(profile)), len(profile))
        if profile[~inside].any():
            return 0.0
        fills.append(profile[inside].mean())
        spared.append(1 - inside.mean())
    # To rule out chance, several cases must be right outside the region.
    support = sum(share > 0.01 for share in spared)
    return float(np.mean(fills)) if support >= max(min(2, len(profiles)), len(profiles) / 10) else 0.0


def _candidates(axis: Axis, profile: NDArray[Any]) -> Iterator[Region]:
    def region(text: str, holds: Callable[..., Any]) -> Region:
        return Region(text.format(unit=axis.unit, within=axis.within, size=axis.size), axis, holds)

    wrong = np.flatnonzero(profile)
    first, last, size = int(wrong[0]), int(wrong[-1]), len(profile)
    yield region("the last {unit}{within}", lambda i, n: i == n - 1)
    yield region("the first {unit}{within}", lambda i, n: i == 0)
    for k in _WIDTHS:
        yield region(f"the last {{size}} % {k} {{unit}}s{{within}}", lambda i, n, k=k: i >= n - n % k)
    if len(wrong) == 1:
        yield region(f"{{unit}} {first}{{within}}", lambda i, n: i == first)
    yield region("{unit}s after the first{within}", lambda i, n: i > 0)
    yield region(f"{{unit}}s from index {first} on{{within}}", lambda i, n: i >= first)
    yield region(f"the last {size - first} {{unit}}s{{within}}", lambda i, n: i >= n - (size - first))
    yield region(f"the first {last + 1} {{unit}}s{{within}}", lambda i, n: i <= last)
    yield region("the second half of the {unit}s{within}", lambda i, n: i >= n // 2)
    for k in sorted(_WIDTHS):
        r = first % k
        where = "{unit}s{within} whose index % " + str(k)
        yield region(f"{where} is {r}", lambda i, n, k=k, r=r: i % k == r)
        yield region(f"{where} is {r} or more", lambda i, n, k=k, r=r: i % k >= r)
    if len(wrong) <= 8:
        yield region(f"{{unit}}s {', '.join(map(str, wrong))}{{within}}", lambda i, n: np.isin(i, wrong))
