"""Bounds on a model's outputs over a box of inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.errors import InputError
from bnlab.graph.constants import Array
from bnlab.graph.load import Source
from bnlab.graph.network import Network
from bnlab.graph.zonotope import Zonotope, between


def bounds(source: Source, lower: Any, upper: Any, *, intervals: bool = False) -> tuple[Any, Any]:
    """(lower, upper) on the output, for every input between `lower` and `upper`.

    They are exact for an affine network, and sound through monotone activations. They hold for real
    arithmetic, and are computed in float64. `lower` and `upper` broadcast to the input's shape; with
    several inputs they are dicts by name. With several outputs, each result is a tuple in their order.
    `intervals=True` takes one layer at a time, which is quick and loose.
    """
    limits = limits_of(Network(source), lower, upper, intervals)
    least, most = zip(*limits, strict=True)
    return (least, most) if len(limits) > 1 else limits[0]


def limits_of(network: Network, lower: Any, upper: Any, intervals: bool) -> list[tuple[Array, Array]]:
    """The lower and upper bounds of each output."""
    boxes = [_box(network, value, lower, upper) for value in network.graph.inputs]
    outputs = network.run(boxes)
    if network.nonlinear and not intervals:
        outputs = network.run(boxes, refine=True)
    elif not intervals and not network.intervals_are_exact():
        radii = [np.zeros(output.shape) for output in outputs]
        for part, _ in network.columns(boxes):
            for radius, output in zip(radii, part, strict=True):
                radius += output.radius()
        outputs = [Zonotope.box(output.centre, radius) for output, radius in zip(outputs, radii, strict=True)]
    return [output.limits() for output in outputs]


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
    return between(np.broadcast_to(low, shape), np.broadcast_to(high, shape))
