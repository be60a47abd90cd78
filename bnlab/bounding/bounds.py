"""Bounds on a model's outputs over a box of inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.bounding.interval import Interval
from bnlab.bounding.propagate import Network
from bnlab.bounding.zonotope import Zonotope, lift
from bnlab.dtypes import Array
from bnlab.errors import InputError
from bnlab.graph.load import Source

_EXACT = 1e-6  # of an output's size: the most that rounding may have added to bounds that are called exact


def bounds(source: Source, lower: Any, upper: Any, *, intervals: bool = False) -> tuple[Any, Any]:
    """(lower, upper) on the output, for every input between `lower` and `upper`.

    They hold for real arithmetic: they are computed in float64, and rounded outward. For an affine network
    they are exact but for that rounding. `lower` and `upper` broadcast to the input's shape; with several
    inputs they are dicts by name. With several outputs, each result is a tuple in their order.
    `intervals=True` takes one layer at a time, which is quick and loose.
    """
    limits, _ = limits_of(Network(source), lower, upper, intervals)
    least, most = zip(*limits, strict=True)
    return (least, most) if len(limits) > 1 else limits[0]


@np.errstate(all="ignore")
def limits_of(
    network: Network, lower: Any, upper: Any, intervals: bool
) -> tuple[list[tuple[Array, Array]], bool]:
    """The lower and upper bounds of each output, and whether they are known to be exact."""
    boxes = [_box(network, value, lower, upper) for value in network.graph.inputs]
    limits = [output.limits for output in network.run(boxes)]
    exact = network.intervals_are_exact()
    if not (intervals or exact):
        if network.nonlinear:
            closer = [output.limits for output in network.run(boxes, refine=True)]
        else:
            closer, exact = _affine_limits(network, boxes)
        limits = [a & b for a, b in zip(limits, closer, strict=True)]
    return [(np.array(each.low), np.array(each.high)) for each in limits], exact


def _affine_limits(network: Network, boxes: list[Zonotope]) -> tuple[list[Interval], bool]:
    """The value at the box's centre, plus what each group of inputs can add to it."""
    middles = [output.limits for output in network.run([lift(box.centre) for box in boxes], refine=True)]
    totals, reached = list(middles), [np.zeros(()) for _ in middles]
    for outputs, count in network.columns(boxes, refine=True):
        for i, output in enumerate(outputs):
            totals[i] += output.limits - middles[i]
            reached[i] = reached[i] + np.abs(output.rows[1 : 1 + count]).sum(axis=0)
    pairs = zip(totals, reached, strict=True)
    return totals, all((t.ball()[1] - r <= _EXACT * t.magnitude()).all() for t, r in pairs)


def _box(network: Network, value: ir.Value, lower: Any, upper: Any) -> Zonotope:
    names = [each.name for each in network.graph.inputs]
    for limit in (lower, upper):
        if set(limit) != set(names) if isinstance(limit, Mapping) else len(names) > 1:
            raise InputError(
                f"The model's inputs are {names}. Give lower and upper as dicts with those names."
            )
    try:
        low, high = np.broadcast_arrays(
            *(np.asarray(x[value.name] if isinstance(x, Mapping) else x, np.float64) for x in (lower, upper))
        )
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"lower and upper must be arrays of numbers with one shape: {error}") from error
    shape = network.input_shape(value, low.shape)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise InputError(f"The box for {value.name!r} is not finite. Give finite lower and upper limits.")
    if (low > high).any():
        raise InputError(f"lower is above upper for {value.name!r}. Were they swapped?")
    return Zonotope.box(Interval(np.broadcast_to(low, shape), np.broadcast_to(high, shape)))
