"""The ways in which a tensor can lie in memory when a function under test receives it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bnlab.verify.comparing.difference import Array

LAYOUTS = {
    "contiguous": "contiguous",
    "channels_last": "in channels-last memory (shape NCHW, strides of NHWC)",
    "nhwc": "an NHWC array (channels on the last axis)",
    "sliced": "a strided view of a larger array",
    "unaligned": "contiguous but not aligned to 16 bytes",
}


def place(array: Array, layout: str, convert: Callable[[Array], Any]) -> Any:
    """A fresh copy of a channels-first array in a layout. `convert` makes NumPy arrays the kind wanted."""
    if layout == "unaligned":
        return convert(np.concatenate([np.full(1, np.nan, array.dtype), array.reshape(-1)]))[1:].reshape(
            array.shape
        )
    if layout == "sliced":
        inside = np.s_[1:, ..., ::2]
        base = np.full((len(array) + 1, *array.shape[1:-1], 2 * array.shape[-1] + 1), np.nan, array.dtype)
        base[inside][..., :-1] = array
        return convert(base)[inside][..., :-1]
    if layout == "contiguous":
        return convert(array.copy())
    placed = convert(np.moveaxis(array, 1, -1).copy())
    if layout == "channels_last":
        for axis in range(array.ndim - 1, 1, -1):
            placed = placed.swapaxes(axis, axis - 1)
    return placed


def channels_first(array: Array, layout: str) -> Array:
    return np.moveaxis(array, -1, 1) if layout == "nhwc" and array.ndim > 2 else array
