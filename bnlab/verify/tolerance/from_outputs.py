"""The error that rounding can explain when only the outputs are known. docs/tolerances.md gives the rule."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, compute_type
from bnlab.magnitudes import medians, scale_of
from bnlab.verify.comparing.difference import Array, by_channel


class Limits(NamedTuple):
    """Errors as a share of an element's scale, set by measuring trained networks."""

    median: float  # of the elements that differ
    tail: float  # times that median, for any one element
    worst: float


LIMITS = {  # from the coarsest type
    BFLOAT16: Limits(2**-6, 24, 2**-4),
    FLOAT16: Limits(2**-8, 24, 2**-4),
    FLOAT32: Limits(2**-15, 2048, 2**-10),
    FLOAT64: Limits(2**-37, 2048, 2**-32),
}
CHANNEL_FACTOR = 4  # a channel's median may be this many times the array's limit
CHANNEL_SAMPLES = 16  # values that must differ for a channel's median to count


def allowed(actual: Array, expected: Array, dtype: DType | None = None) -> tuple[Array, str]:
    """A bound for each element, and the rule in words. `dtype` is the arithmetic's, if that is known."""
    own = next((own for own in LIMITS if own in (actual.dtype, expected.dtype)), None)
    if own is None or not expected.size or actual.shape != expected.shape:
        return np.zeros(()), "none, for values that are exact"
    dtype = own if dtype is None else dtype
    limits = LIMITS[dtype]
    with np.errstate(all="ignore"):
        a, e = actual.astype(FLOAT64), expected.astype(FLOAT64)
        scale = scale_of(e)
        probabilities = all(-side.min() * 2**20 < side.max() <= 1 + 2**-20 for side in (a, e))
        floor = float(ml_dtypes.finfo(dtype).smallest_subnormal) + _cancellation(a, e, dtype, probabilities)
        errors = np.abs(a - e) / scale
        if probabilities:  # they take on their logits' absolute error, except where they saturate
            limits = Limits(max(limits.median, limits.worst / 8), np.inf, limits.worst)
            errors /= np.maximum(1, np.log(e.max() / scale) / 2)
        errors = np.where((floor < limits.median * scale) & (errors <= limits.worst), errors, 0)
    # The longer a computation, the larger its usual error, and the further its worst lies from that.
    median = medians(np.sort(errors.reshape(1, -1)))[0]
    share = limits.median
    if 0 < median <= limits.median:
        share = float(np.clip(limits.tail * median, limits.median, limits.worst))
    shares = np.asarray(share)
    if e.ndim > 1:  # a fault in one channel leaves the whole array's median low
        rows, limit = np.sort(by_channel(errors)), min(share, CHANNEL_FACTOR * limits.median)
        biased = (medians(rows) > limit) & (np.count_nonzero(rows, axis=1) >= CHANNEL_SAMPLES)
        shares = np.where(biased, limit, share).reshape(-1, *[1] * (e.ndim - 2))
    return shares * scale + floor, f"{share:.2g} of |expected| plus the typical size around it ({dtype})"


def _cancellation(actual: Array, expected: Array, dtype: DType, probabilities: bool) -> Array:
    """Activations that subtract from 1 err by roundings of 1, however small the result.

    GELU, ELU and log-softmax do so where they are negative. A sigmoid computed as 0.5 + p(x), as
    onnxruntime's is, gives whole multiples of the spacing below 0.5.
    """
    eps = float(np.finfo(compute_type(dtype)).eps)
    if probabilities:
        return np.asarray(4 * eps * (_multiples(actual, eps / 4) | _multiples(expected, eps / 4)))
    error = 4 * eps * min(1, 64 * np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    # A channel that is as tiny on the positive side is small, and not saturated.
    peaks = expected.max(axis=tuple(axis for axis in range(expected.ndim) if axis != 1), keepdims=True)
    return np.asarray(error * ((np.maximum(actual, expected) <= 0) & ((peaks <= 0) | (peaks > error))))


def _multiples(values: Array, step: float) -> Array:
    """Which values are multiples of `step`, if more of the small ones are than chance would make so."""
    whole = values / step % 1 == 0
    small = whole[(values > 0) & (values < 2**-6)]
    return np.asarray(whole & (4 * small.sum() >= small.size))
