"""How far two results of a layer are apart in each channel, and how far rounding alone could take them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from bnlab.dtypes import Array, DType, compute_type
from bnlab.verify.models.diff.steps import Step, Values, is_float, run
from bnlab.verify.tolerance import for_models

_BLOCK = 1 << 16  # elements that are subtracted at a time, so that they stay in cache
_FEW = 64  # with fewer values in a channel, one disturbed run says too little


def channel_rms(y: Array, other: Array | None = None) -> Array:
    """The root mean square in each channel of y, or of y - other.

    Equal infinities, and NaN on both sides, count as zero. Any other such difference is infinite.
    """
    shape = (len(y), y.shape[1], -1) if y.ndim > 1 else (1, 1, -1)
    if not y.size:
        return np.zeros(1)
    y, other = y.reshape(shape), None if other is None else other.reshape(shape)
    wide = np.result_type(
        *(compute_type(a.dtype) if is_float(a) else float for a in (y, other) if a is not None)
    )
    channels = max(1, _BLOCK // y.shape[2])
    samples = max(1, channels // y.shape[1])
    total = np.zeros(y.shape[1])
    for n in range(0, len(y), samples):
        for c in range(0, y.shape[1], channels):
            at = slice(n, n + samples), slice(c, c + channels)
            block = y[at].astype(wide, copy=False)
            block = block if other is None else block - other[at].astype(wide, copy=False)
            squares = np.vecdot(block, block).sum(axis=0, dtype=np.float64)
            if not 1e-30 < squares.max() < np.inf and block.any():  # float32 can't square these
                squares = _careful_squares(y[at], None if other is None else other[at])
            total[at[1]] += squares
    return np.sqrt(total * y.shape[1] / y.size)


def _careful_squares(y: Array, other: Array | None) -> Array:
    a = y.astype(np.float64)
    if other is None:
        return np.asarray(np.square(np.where(np.isfinite(a), a, 0)).sum(axis=(0, 2)))
    b = other.astype(np.float64)
    gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(a - b), np.inf, a - b))
    return np.asarray(np.square(gaps).sum(axis=(0, 2)))


def channel_scale(y: Array) -> Array:
    return for_models.channel_scale(channel_rms(y))


def worst(errors: Array, scale: Array) -> float:
    """The largest error as a share of its channel's scale."""
    return float(np.where(errors > 0, errors / scale, 0).max())


def sensitivity(
    steps: Sequence[Step],
    values: Mapping[str, Any],
    plain: Mapping[str, Array],
    dtype: DType,
    view: Callable[[Array], Array] = lambda y: y,
) -> Values:
    """How far each channel of the `plain` results moves when every step's inputs move by a rounding."""
    few = any(y.size < _FEW * (y.shape[1] if y.ndim > 1 else 1) for y in map(view, plain.values()))
    rng, moved = np.random.default_rng(0), dict[str, Any]()
    for _ in range(for_models.LAYER_SENSITIVITY_RUNS if few else 1):
        for name, y in run(steps, values, plain, lambda x: _disturbed(x, dtype, rng)).items():
            if y.shape == plain[name].shape:
                errors = np.nan_to_num(channel_rms(view(y), view(plain[name])), posinf=0)
                moved[name] = np.maximum(moved.get(name, 0), errors)
    # A channel's few values may stay put by chance.
    return {name: np.maximum(m := moved.get(name, 0), few * np.median(m)) for name in plain}


def dtype_of(stored: Collection[DType], *values: Any) -> DType:
    return for_models.working_dtype([*stored, *(value.dtype for value in values if is_float(value))])


def _disturbed(x: Any, dtype: DType, rng: np.random.Generator) -> Any:
    """Each element moves, and so does each channel as a whole, as it does when a weight is rounded."""
    if not is_float(x) or not x.ndim:
        return x
    noise = np.resize(np.roll(_normals(), rng.integers(_normals().size)), x.shape)
    if x.ndim > 1:
        noise += rng.standard_normal((x.shape[1], *[1] * (x.ndim - 2)), np.float32)
    wide = x.astype(compute_type(x.dtype), copy=False)
    step = for_models.disturbance(dtype) * np.abs(wide) + float(ml_dtypes.finfo(dtype).smallest_subnormal)
    # Zeros stay, since they may be flags, and so do infinities.
    return np.where((wide != 0) & np.isfinite(wide), wide + step * noise, wide).astype(x.dtype)


@cache
def _normals() -> Array:
    return np.random.default_rng(0).standard_normal(65537, np.float32)  # a prime, so that no axis lines up
