"""Checks the arguments of the BN functions."""

import math
import operator
from collections.abc import Mapping
from typing import Any

from bnlab.dtypes import require_float
from bnlab.errors import InputError
from bnlab.runtime.arrays import Description

TENSORS = ("x", "dy", "y", "residual", "dx", "dresidual")


def number(value: Any, what: str) -> float:
    try:
        return math.fsum([value])  # takes any real number, but not text
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{what} must be a number, not {value!r}.") from None


def checked_eps(eps: Any) -> float:
    if type(eps) is not float:
        eps = number(eps, "eps")
    if not 0 <= eps < math.inf:
        raise InputError(f"eps must be finite and at least 0, not {eps}. The usual value is 1e-5.")
    return eps


def pair(value: Any, what: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2 or value[0] is None or value[1] is None:
        raise InputError(f"{what} must be a pair of arrays.")
    return value[0], value[1]


def channel_axis_of(x: Description, channel_axis: Any) -> int | None:
    """The axis as a number from 0; None for a rank-1 x, which is one channel."""
    rank = len(x.shape)
    if rank == 0:
        raise InputError("x is a scalar, but BN needs a batch: give it the shape (N, C, ...).")
    if not hasattr(channel_axis, "__index__") or not -max(rank, 2) <= channel_axis < max(rank, 2):
        raise InputError(f"channel_axis={channel_axis!r} is not an axis of x, which has shape {x.shape}.")
    return None if rank == 1 else operator.index(channel_axis) % rank


def check_arrays(arrays: Mapping[str, Description], axis: int | None) -> None:
    x = arrays["x"]
    channels = 1 if axis is None else x.shape[axis]
    for name, array in arrays.items():
        require_float(array.dtype, name)
        if name in TENSORS:
            if array.shape != x.shape:
                raise InputError(f"{name} has shape {array.shape}, but must have x's shape, {x.shape}.")
            if array.dtype != x.dtype:
                raise InputError(
                    f"{name} is {array.dtype} and x is {x.dtype}: convert one to the other's dtype."
                )
        elif array.shape != (channels,):
            others = [i for i, size in enumerate(x.shape) if (size,) == array.shape and axis is not None]
            remedy = "Pass one value for each channel."
            if others:
                remedy = f"If the channels are on axis {others[-1]}, pass channel_axis={others[-1]}."
            raise InputError(
                f"{name} has shape {array.shape}, but x {x.shape} has {channels} channel(s), so it must have "
                f"shape ({channels},). {remedy}"
            )
