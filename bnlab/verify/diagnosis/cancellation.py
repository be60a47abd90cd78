"""Tells a variance that is lost to cancellation, in any dtype, from other errors far from zero."""

from collections.abc import Sequence

import numpy as np

from bnlab.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, compute_type
from bnlab.verify import tolerance
from bnlab.verify.comparing.difference import Array, by_channel
from bnlab.verify.diagnosis.evidence import Evidence


def dtypes(sample: Evidence) -> list[DType]:
    """The dtypes that the statistics may have been computed in, most precise first."""
    if sample.mode not in ("train", "running", "backward"):
        return []
    given = sample.inputs["x"].dtype
    if given.itemsize == 2:
        return [FLOAT32, given]
    return [FLOAT64] * (given == FLOAT64) + [FLOAT32, FLOAT16, BFLOAT16]


def words(dtype: DType, sample: Evidence) -> str:
    narrow = _narrow(sample, dtype) is not None
    return (
        f"the variance is lost to cancellation{f' in {dtype}' * narrow} when the mean is large beside the "
        "spread, as with the one-pass formula E[x^2] - E[x]^2: subtract the mean first, or use Welford's "
        f"method{', and sum in a wider type' * narrow}"
    )


def within(sample: Evidence, dtype: DType) -> bool:
    """Is the error within the bound for E[x^2] - E[x]^2? NaN counts too, if that can go negative."""
    return _excess(sample, dtype, one_pass=True) <= 1 and _keeps_the_mean(sample, dtype)


def shows(samples: Sequence[Evidence], dtype: DType) -> bool:
    """Is the error far above the two-pass bound in that dtype, and of both signs?"""
    too_high = np.array([high for sample in samples for high in _too_high(sample)])
    scattered = len(too_high) < 12 or 0 < too_high.mean() < 1
    return scattered and any(_excess(sample, dtype, one_pass=False) > 2 for sample in samples)


@np.errstate(all="ignore")
def _too_high(sample: Evidence) -> Array:
    """For each wrong channel, whether its variance came out too high. NaN means too low."""
    for d in sample.wrong:
        actual, right = sample.outputs[d.name].astype(np.float64), _expected(sample)[d.name]
        if actual.ndim > 1:
            return (by_channel(actual).std(axis=1) < by_channel(right).std(axis=1))[
                by_channel(d.mask).any(axis=1)
            ]
        if "var" in d.name:
            return (actual > right)[d.mask]
    return np.zeros(0, bool)


def _narrow(sample: Evidence, dtype: DType) -> DType | None:
    return None if dtype == compute_type(sample.inputs["x"].dtype) else dtype


def _expected(sample: Evidence) -> dict[str, Array]:
    return (sample.predict(sample.assumed) if sample.assumed else None) or sample.expected


@np.errstate(all="ignore")
def _excess(sample: Evidence, dtype: DType, one_pass: bool) -> float:
    bounds = tolerance.allowed(
        sample.mode, sample.inputs, sample.convention, one_pass=one_pass, narrow=_narrow(sample, dtype)
    )
    expected, worst = _expected(sample), 0.0
    for name, actual in sample.outputs.items():
        room = bounds[name] * (2 if sample.assumed else 1)
        ratios = np.nan_to_num(np.abs(actual - expected[name]) / room, nan=np.inf)
        unbounded = ~(room < 1e50 * np.abs(sample.expected[name]).max(initial=0))
        worst = max(worst, float(np.where(unbounded, 0, ratios).max(initial=0)))
    return worst


@np.errstate(all="ignore")
def _keeps_the_mean(sample: Evidence, dtype: DType) -> bool:
    """Is each channel of y the right one, scaled about its bias? A wrong variance does only that."""
    if "y" not in sample.outputs:
        return True
    x, y, right = (
        by_channel(a.astype(np.float64))
        for a in (sample.inputs["x"], sample.outputs["y"], _expected(sample)["y"])
    )
    bias = right.mean(axis=1, keepdims=True)
    y, right = y - bias, right - bias
    centred = y - y.mean(axis=1, keepdims=True)
    stretch = np.maximum(
        (centred * right).sum(axis=1, keepdims=True) / (right * right).sum(axis=1, keepdims=True), 0
    )
    bounds = tolerance.allowed(sample.mode, sample.inputs, narrow=_narrow(sample, dtype))
    off = np.abs(y - stretch * right) > 2 * np.maximum(stretch, 1) * by_channel(bounds["y"])
    return not (off & (x.std(axis=1, keepdims=True) > 0)).any()
