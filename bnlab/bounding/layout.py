"""Operators that only move elements. Each runs on flat indices, to learn where the elements go."""

from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.bounding.interval import Interval
from bnlab.bounding.zonotope import Operand, Zonotope, lift
from bnlab.codegen import constants
from bnlab.dtypes import Array
from bnlab.graph.nodes import attributes

MAX_ELEMENTS = 2**26  # of an input, and of a tensor that is padded or repeated
COPYING = {"Expand", "Gather", "Pad", "Tile"}
MOVES = {*constants.MOVES, *COPYING, "Split"}


def move(node: ir.Node, inputs: list[Any], output: int) -> Zonotope:
    op, attrs = node.op_type, attributes(node)
    count = len(inputs) if op == "Concat" else 1
    data, rest = inputs[:count], inputs[count:]
    if any(isinstance(x, Zonotope) for x in rest):
        raise ValueError("its indices depend on the input")
    if op == "Pad":  # the constant is one more element, after all the others
        fill: Operand = rest[1] if rest[1:] and rest[1] is not None else np.array(attrs.pop("value", 0))
        data.append(fill)
    parts = [lift(x) for x in data]
    starts = np.cumsum([0, *(part.slack.size for part in parts)])
    numbers = [
        start + np.arange(p.slack.size).reshape(p.shape) for start, p in zip(starts, parts, strict=False)
    ]
    if op == "Pad":
        where = _pad(numbers[0], *rest, **attrs)
    elif op == "Split":
        where = _split(len(node.outputs), numbers[0], *rest, **attrs)[output]
    elif op == "Tile":
        _limit(np.multiply(numbers[0].shape, rest[0]))
        where = np.tile(numbers[0], rest[0])
    else:
        where = constants.evaluate(node, [*numbers, *rest])
        if op == "Expand":
            _limit(where.shape)
    depth = max(len(part.rows) for part in parts)
    rows = np.concatenate([part.stacked(depth, 0).reshape(depth, -1) for part in parts], axis=1)
    sides = zip(*((part.slack, part.limits.low, part.limits.high) for part in parts), strict=True)
    slack, low, high = (np.asarray(np.concatenate(side, axis=None)[where]) for side in sides)
    return Zonotope(rows[:, where], slack, Interval(low, high))


def _pad(x: Array, pads: Any, _: Any = None, axes: Any = None, mode: Any = "constant") -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    _limit(x.shape + widths.sum(axis=1))
    cuts = zip(x.shape, np.maximum(-widths, 0), strict=True)
    kept = x[tuple(slice(before, size - after) for size, (before, after) in cuts)]
    fill: dict[str, Any] = {"constant_values": x.size} if mode == "constant" else {}
    return np.asarray(np.pad(kept, np.maximum(widths, 0), mode, **fill))


def _split(count: int, x: Array, split: Any = None, axis: int = 0, **_: Any) -> list[Array]:
    sizes = [-(-x.shape[axis] // count)] * count if split is None else split
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _limit(shape: Any) -> None:
    if np.prod(shape, dtype=np.float64) > MAX_ELEMENTS:
        raise ValueError(f"its result would have more than {MAX_ELEMENTS:,} elements")
