"""Means and variances over values that come in parts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bnlab.dtypes import Array

_CHUNK = 2**20  # elements widened to float64 at a time


@dataclass(frozen=True)
class Moments:
    """In float64, for each channel. `a + b` is exact for all the values of both, whatever their counts."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0  # of the distances from the mean, summed

    @classmethod
    def of(cls, x: Array) -> "Moments":
        """x is (N, C, ...)."""
        total, step = cls(), max(1, _CHUNK * len(x) // max(x.size, 1))
        for start in range(0, len(x) if x.size else 0, step):
            part = x[start : start + step].astype(np.float64, order="C")
            part = part.reshape(*part.shape[:2], -1)
            mean = part.mean(axis=(0, 2))
            part -= mean[:, None]
            total += cls(part.size // mean.size, mean, np.einsum("nci,nci->c", part, part))
        return total

    def __add__(self, other: "Moments") -> "Moments":
        count, step = self.count + other.count, other.mean - self.mean
        if not (self.count and other.count):
            return self if self.count else other
        squares = self.squares + other.squares + step**2 * (self.count * other.count / count)
        return Moments(count, self.mean + step * (other.count / count), squares)

    @property
    def var(self) -> Any:
        """Unbiased, as PyTorch stores it."""
        return self.squares / max(self.count - 1, 1)
