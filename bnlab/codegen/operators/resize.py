"""Resize and Upsample."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce

import numpy as np

from bnlab.codegen.expr import Size, any_of, equal, maximum, select
from bnlab.codegen.operators.dims import never_negative, product, quotient, text
from bnlab.codegen.operators.sampling import Filter, Sampling
from bnlab.codegen.operators.sizes import Ratio
from bnlab.codegen.operators.slicing import resample
from bnlab.codegen.operators.trace import (
    Trace,
    Undecided,
    Unsupported,
    axes_in_order,
    numbers_of,
    operator,
    sizes_of,
    value_of,
)
from bnlab.codegen.operators.work import Tensor, known
from bnlab.dtypes import FLOATS, compute_type

MAX_TAPS = 256  # along one axis
_TAPS_IN_ONE_PASS = 16
_ROI_STEPS = 2**30


@operator("Upsample")
def upsample(
    t: Trace,
    x: Tensor,
    scales: Tensor | Sequence[float] | None = None,
    *,
    mode: str = "nearest",
    height_scale: float = 1.0,
    width_scale: float = 1.0,
) -> Tensor:
    if not isinstance(scales, Tensor):
        scales = known(np.array(scales or [1, 1, height_scale, width_scale], np.float32))
    t.require(t.opset < 11, "ONNX has replaced it with Resize")
    return resize(t, x, scales, mode=mode.replace("bilinear", "linear"))


@operator("Resize")
def resize(
    t: Trace,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Tensor:
    if t.opset < 11:  # the second input holds the scales
        roi, scales, coordinate_transformation_mode = None, roi, "asymmetric"
    t.require(mode in ("nearest", "linear", "cubic"), f"the mode {mode!r} is none of nearest, linear, cubic")
    over = axes_in_order(range(x.rank) if axes is None else axes, x.rank)
    lengths = [x.shape[axis] for axis in over]
    ratios, counts = _extents(t, lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = _regions(t, roi, len(over)) if crops else [(0, 1, 1)] * len(over)
    changes = {}
    for axis, length, scale, count, region in zip(over, lengths, ratios, counts, regions, strict=True):
        if scale.top == scale.bottom and count == length and region == (0, 1, 1):
            continue
        t.require(any_of(length > 0, equal(count, 0)), f"axis {axis} of {text(x.shape)} is empty")
        if crops:
            t.require(length * count < 2**60 // max(map(abs, region)), "the roi is too large")
        sampling = _positions(coordinate_transformation_mode, length, count, scale, region)
        if sampling.keeps(length, count):
            continue
        if mode == "nearest":
            sampling = _nearest(sampling, nearest_mode if t.opset >= 11 else None, scale)
        else:
            weights = Filter(cubic_coeff_a if mode == "cubic" else None, 1.0, bool(exclude_outside))
            sampling = replace(sampling, filter=_widened(weights, scale) if antialias else weights)
        changes[axis] = sampling, count
    with np.errstate(over="ignore"):  # an attribute is a float32, which a half may not hold
        fill = known(np.array(extrapolation_value).astype(x.dtype))
    if math.prod(sampling.taps for sampling, _ in changes.values()) <= _TAPS_IN_ONE_PASS:
        return resample(t, x, changes, fill)
    *first, last = ({axis: change} for axis, change in changes.items())
    between = compute_type(x.dtype) if x.dtype in FLOATS else np.dtype(np.float64)
    return resample(
        t, reduce(lambda y, one: resample(t, y, one, fill, between), first, x), last, fill, x.dtype
    )


def _extents(
    t: Trace, lengths: Sequence[Size], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> tuple[list[Ratio], list[Size]]:
    """The scale and the new size of each axis."""
    given = [each for each in (scales, sizes) if each and each.size != 0]
    t.require(len(given) == 1, "it needs either scales or sizes")
    t.require(given[0].shape == (len(lengths),), f"it needs a scale or size for each of {len(lengths)} axes")
    if given[0] is scales:
        ratios = [_scale(t, scale) for scale in value_of(given[0], "the scales").tolist()]
        return ratios, [quotient(product((n, r.top)), r.bottom) for n, r in zip(lengths, ratios, strict=True)]
    counts = sizes_of(given[0], "the sizes")
    for count in counts:
        t.require(1 if never_negative(count) else count >= 0, f"the sizes {text(counts)} hold a negative one")
    ratios = [Ratio.of(count, length) for count, length in zip(counts, lengths, strict=True)]
    if policy == "stretch":
        return ratios, counts
    t.require(policy in ("not_larger", "not_smaller"), f"keep_aspect_ratio_policy {policy!r} is unknown")
    scale = ratios[0]
    for other in ratios[1:]:
        ours, theirs = scale.top * other.bottom, other.top * scale.bottom
        keep = ours <= theirs if policy == "not_larger" else ours >= theirs
        scale = Ratio(select(keep, scale.top, other.top), select(keep, scale.bottom, other.bottom))
    return [scale] * len(lengths), [
        quotient(2 * n * scale.top + scale.bottom, 2 * scale.bottom) for n in lengths
    ]


def _scale(t: Trace, scale: Ratio | float) -> Ratio:
    if isinstance(scale, Ratio):
        t.require(scale.top > 0, "a scale is 0")
        return scale
    t.require(2.0**-24 <= scale <= 2.0**24, f"the scale {scale:g} is not between 2^-24 and 2^24")
    return Ratio(*_simplest(scale).as_integer_ratio())


def _simplest(value: float) -> Fraction:
    """The fraction that a float32 stands for. 0.7 is stored as 0.69999999, yet is meant to take 10 to 7."""
    simple = (Fraction(value).limit_denominator(2**bits) for bits in range(32))
    return next((each for each in simple if np.float32(float(each)) == np.float32(value)), Fraction(value))


def _regions(t: Trace, roi: Tensor | None, count: int) -> list[tuple[int, int, int]]:
    """Each axis's start and end, and their common denominator."""
    ends = numbers_of(roi, "the roi").astype(np.float64).ravel() if roi else np.empty(0)
    t.require(
        ends.size == 2 * count and bool((abs(ends) < 2**24).all()),
        "the roi needs a start and an end for each axis",
    )
    regions = []
    for pair in ends.reshape(2, count).T.tolist():
        start, end = map(_simplest, pair)
        steps = min(math.lcm(start.denominator, end.denominator), _ROI_STEPS)
        regions.append((round(start * steps), round(end * steps), steps))
    return regions


def _positions(mode: str, length: Size, count: Size, scale: Ratio, region: tuple[int, int, int]) -> Sampling:
    """ONNX's coordinate transformations, each brought to a common denominator."""
    p, q = scale.top, scale.bottom
    gaps = maximum(count - 1, 1)
    line: tuple[Size, Size, Size]
    match mode:
        case "asymmetric":  # i / scale
            line = 0, q, p
        case "half_pixel":  # (i + 1/2) / scale - 1/2
            line = q - p, 2 * q, 2 * p
        case "pytorch_half_pixel":
            line = select(count > 1, q - p, 0), 2 * q, 2 * p
        case "tf_half_pixel_for_nn":
            line = q, 2 * q, 2 * p
        case "half_pixel_symmetric":  # half_pixel, plus (length - count / scale) / 2
            line = q - p + length * p - count * q, 2 * q, 2 * p
        case "align_corners":
            line = 0, length - 1, gaps
        case "tf_crop_and_resize":  # a lone result lies in the middle
            start, end, steps = region
            first = select(count > 1, 2 * start * gaps, start + end) * (length - 1)
            return Sampling(first, 2 * (end - start) * (length - 1), 2 * steps * gaps, "fill")
        case _:
            raise ValueError(f"coordinate_transformation_mode {mode!r} is unknown")
    return Sampling(line[0], line[1], maximum(line[2], 1), "edge")


def _nearest(sampling: Sampling, mode: str | None, scale: Ratio) -> Sampling:
    """Before opset 11 there is no mode: an axis that shrinks rounds up, as in ONNX's tests of the time."""
    divisor = sampling.divisor
    roundings: dict[str | None, Size] = {
        "floor": 0,
        "ceil": divisor - 1,
        "round_prefer_floor": (divisor - 1) // 2,
        "round_prefer_ceil": divisor // 2,
        None: select(scale.top < scale.bottom, divisor - 1, 0),
    }
    if mode not in roundings:
        raise ValueError(f"nearest_mode {mode!r} is unknown")
    return replace(sampling, rounding=roundings[mode])


def _widened(weights: Filter, scale: Ratio) -> Filter:
    if not (isinstance(scale.top, int) and isinstance(scale.bottom, int)):
        raise Undecided("the width of an antialiasing filter depends on a dynamic size")
    weights = replace(weights, scale=scale.top / scale.bottom if 0 < scale.top < scale.bottom else 1.0)
    if 2 * weights.radius > MAX_TAPS:
        raise Unsupported(
            f"its antialiasing filter spans {2 * weights.radius} values, and the limit is {MAX_TAPS}"
        )
    return weights
