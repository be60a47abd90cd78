"""Convolution and pooling in NumPy, one kernel tap at a time, for bounds in float64."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bnlab.dtypes import Array

Attrs = dict[str, Any]


def conv(x: Array, weight: Array, attrs: Attrs) -> Array:
    groups = attrs.get("group", 1)
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    total: Any = 0
    for tap, view in enumerate(_taps(x, weight.shape[2:], attrs, 0)):
        total += filters[..., tap] @ view.reshape(len(x), groups, weight.shape[1], -1)
    return np.reshape(total, (len(x), len(weight), *view.shape[2:]))


def conv_transpose(x: Array, weight: Array, attrs: Attrs) -> Array:
    groups, kernel, sizes = attrs.get("group", 1), weight.shape[2:], np.array(x.shape[2:])
    strides, dilations, spans, before, after = _geometry(kernel, attrs)
    full = (sizes - 1) * strides + spans + attrs.get("output_padding", 0)
    if (auto := attrs.get("auto_pad", "")).startswith("SAME") or "output_shape" in attrs:
        excess = full - attrs.get("output_shape", sizes * strides)[-len(sizes) :]
        if (excess < 0).any():
            raise ValueError("its output is larger than its kernel reaches; give explicit pads")
        before = (excess + (auto != "SAME_UPPER")) // 2
        after = excess - before
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).swapaxes(1, 2)
    y = np.zeros((len(x), groups * weight.shape[1], *full))
    rows = x.reshape(len(x), groups, len(weight) // groups, -1)
    for tap, index in enumerate(_slices(kernel, sizes, strides, dilations)):
        y[index] += (filters[..., tap] @ rows).reshape(len(x), -1, *sizes)
    crop: Any = (..., *map(slice, before, full - after))
    return y[crop]


def max_pool(x: Array, attrs: Attrs) -> Array:
    return functools.reduce(np.maximum, _taps(x, attrs["kernel_shape"], attrs, -np.inf))


def sum_pool(x: Array, attrs: Attrs) -> Array:
    return np.asarray(sum(_taps(x, attrs["kernel_shape"], attrs, 0)))


def pool_counts(shape: Sequence[int], attrs: Attrs) -> Array:
    """What AveragePool divides each window's sum by."""
    ones, padding = np.ones((1, 1, *shape[2:])), attrs.get("count_include_pad", 0)
    return np.asarray(sum(_taps(ones, attrs["kernel_shape"], attrs, 0, padding)))


def _taps(x: Array, kernel: Sequence[int], attrs: Attrs, fill: float, padding: Any = None) -> Iterator[Array]:
    """For each tap, the elements that it sees. `padding` fills the pads, and `fill` all beyond them."""
    sizes = np.array(x.shape[2:])
    strides, dilations, spans, before, after = _geometry(kernel, attrs)
    if (auto := attrs.get("auto_pad", "")).startswith("SAME"):
        needed = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        before = (needed + (auto == "SAME_LOWER")) // 2
        after = needed - before
    travel = sizes + before + after - spans
    counts = travel // strides + 1
    if attrs.get("ceil_mode"):  # one more window, if it starts inside the data
        counts += (travel % strides > 0) & (counts * strides < sizes + before)
    pads = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    x = np.pad(x, pads, constant_values=fill if padding is None else padding)
    if attrs.get("ceil_mode"):
        x = np.pad(x, [(0, 0), (0, 0), *((0, stride) for stride in strides)], constant_values=fill)
    return (x[index] for index in _slices(kernel, counts, strides, dilations))


def _geometry(kernel: Sequence[int], attrs: Attrs) -> tuple[Array, ...]:
    rank = len(kernel)
    strides, dilations = (np.array(attrs.get(name, [1] * rank)) for name in ("strides", "dilations"))
    pads = np.array(attrs.get("pads", [0] * 2 * rank))
    return strides, dilations, (np.array(kernel) - 1) * dilations + 1, pads[:rank], pads[rank:]


def _slices(kernel: Sequence[int], counts: Array, strides: Array, dilations: Array) -> Iterator[Any]:
    for tap in np.ndindex(*kernel):
        starts = dilations * tap
        yield (..., *map(slice, starts, starts + counts * strides - strides + 1, strides))
