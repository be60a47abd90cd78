"""Constants and shape arithmetic, evaluated ahead of time in NumPy.

Each operator is one short function: its inputs by position, its attributes by keyword. Where an
opset turned an attribute into an input (`axes`, `shape`), one parameter serves for both.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.numpy_helper import saturate_cast, to_float8e8m0

from bnlab.dtypes import Array
from bnlab.errors import ModelError
from bnlab.graph import validate
from bnlab.graph.files import MAX_BYTES
from bnlab.graph.nodes import attributes, dims_of, has_reference, title
from bnlab.graph.shape_inference import Inferred


def _constant(**attrs: Any) -> Any:
    ((name, value),) = attrs.items()
    if name == "value":
        return value.numpy()
    return np.array(value, {"value_f": np.float32, "value_i": np.int64, "value_s": np.bytes_}[name[:7]])


def _constant_of_shape(shape: Array, value: Any = None) -> Array:
    fill = np.float32(0) if value is None else value.numpy().reshape(())
    return np.broadcast_to(fill, _ints(shape))  # a view: nothing is allocated


def _expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, _ints(shape)))


def _reshape(x: Array, shape: Array, allowzero: int = 0, **_: Any) -> Array:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(_ints(shape))])


def _slice(x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _gather(x: Array, indices: Array, axis: int = 0) -> Any:
    _reserve(x.nbytes // max(x.shape[axis], 1) * indices.size)
    return np.asarray(np.take(x, indices, axis), x.dtype)


def _concat(*parts: Array, axis: int = 1) -> Array:
    _reserve(sum(part.nbytes for part in parts))
    return np.concatenate(parts, axis)


def _cast(x: Array, to: int, saturate: int = 1, round_mode: str = "up", **_: Any) -> Array:
    dtype = ir.DataType(to)
    _reserve(x.size * dtype.numpy().itemsize)
    if not dtype.name.startswith("FLOAT8"):
        return x.astype(dtype.numpy())
    _reserve(x.size * 8)
    if dtype == ir.DataType.FLOAT8E8M0:
        return to_float8e8m0(x, bool(saturate), round_mode).astype(dtype.numpy())
    wide = x.astype(np.float64)  # a narrow type may not hold the limits
    return saturate_cast(wide, dtype.numpy()) if saturate else wide.astype(dtype.numpy())


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b  # integers round towards zero


def _elementwise(function: Callable[..., Any]) -> Callable[..., Array]:
    def apply(*inputs: Array, broadcast: int = 0, axis: int | None = None, **_: Any) -> Array:
        if broadcast and axis is not None:  # up to opset 6, b is aligned at `axis`
            a, b = inputs
            inputs = (a, b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim)))
        _reserve(math.prod(np.broadcast_shapes(*(x.shape for x in inputs))) * inputs[0].itemsize)
        return np.asarray(function(*inputs), inputs[0].dtype)

    return apply


def _ints(sizes: Any) -> tuple[int, ...]:
    if np.size(sizes) > 64:
        raise ValueError(f"it asks for {np.size(sizes):,} axes")
    return tuple(int(size) for size in np.ravel(sizes))


def _reserve(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"constants would take {size:,} bytes, and the limit is 2 GiB")


# These only move elements, so they also work on a shape that holds symbols.
MOVES: dict[str, Callable[..., Any]] = {
    "Concat": _concat,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": _gather,
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else _ints(axes)),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _ints(axes)),
}
OPERATORS: dict[str, Callable[..., Any]] = MOVES | {
    "Add": _elementwise(np.add),
    "Cast": _cast,
    "CastLike": lambda x, like, **attrs: _cast(x, ir.DataType.from_numpy(like.dtype), **attrs),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Div": _elementwise(_divide),
    "Expand": _expand,
    "Mod": lambda a, b, fmod=0: _elementwise(np.fmod if fmod else np.mod)(a, b),
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Pow": _elementwise(np.power),
    "Reciprocal": _elementwise(np.reciprocal),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Sqrt": _elementwise(np.sqrt),
    "Sub": _elementwise(np.subtract),
}


def evaluate(node: ir.Node, inputs: Sequence[Array | None]) -> Array:
    """The output of a node of OPERATORS on these inputs. It may be a read-only view."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(OPERATORS[node.op_type](*inputs, **attributes(node)))
    except (ValueError, TypeError, IndexError, KeyError, OverflowError, ZeroDivisionError) as error:
        raise ModelError(f"Can't evaluate {title(node)}: {error}. Export the model again.") from error


class Constants:
    """The values of a graph that don't depend on its inputs, each evaluated once and on demand.

    Shape and CastLike use the declared (or `inferred`) shape and type of a value that isn't constant, so a
    channel count can be picked from a shape whose batch is dynamic.
    """

    def __init__(self, inferred: Inferred | None = None, *, trust_shapes: bool = True) -> None:
        self._inferred, self._trust_shapes = inferred, trust_shapes
        self._known: dict[ir.Value, Array | None] = {}
        self._made = 0

    def get(self, value: ir.Value | None) -> Array | None:
        """The array that `value` always holds, or None. Don't write to it."""
        if value is None:
            return None
        pending = [value]  # a stack, since chains may be deeper than Python's recursion
        while pending:
            top = pending[-1]
            node = top.producer()
            if top in self._known:
                pending.pop()
            elif node is None:
                stored = None if top.is_graph_input() else top.const_value
                self._known[top] = None if stored is None else stored.numpy()
            elif node.domain or node.op_type not in OPERATORS or has_reference(node):
                self._known[top] = None
            elif unseen := [v for v in node.inputs if v is not None and v not in self._known]:
                pending += unseen
            else:
                self._known[top] = self._evaluate(node)
        array = self._known[value]
        return None if array is None or array.dtype == object else array

    def _evaluate(self, node: ir.Node) -> Array | None:
        given = [None if value is None else self._known[value] for value in node.inputs]
        if node.op_type == "Shape" and given[0] is None and self._trust_shapes:
            attrs, dims = (
                attributes(node),
                (self._inferred.dims if self._inferred else dims_of)(node.inputs[0]),
            )
            return (
                None
                if dims is None
                else _settle(np.array(dims[attrs.get("start") : attrs.get("end")], object))
            )
        if node.op_type == "CastLike" and given[1] is None and (like := node.inputs[1]):
            dtype = self._inferred.dtype(like) if self._inferred else like.dtype and like.dtype.numpy()
            given[1] = np.empty(0, dtype) if isinstance(dtype, np.dtype) else None
        for index, (value, array) in enumerate(zip(node.inputs, given, strict=True)):
            may_hold_symbols = node.op_type == "Concat" or (node.op_type in MOVES and index == 0)
            if value is not None and (array is None or (array.dtype == object and not may_hold_symbols)):
                return None
        result = evaluate(node, given)
        if node.op_type != "Constant" and (node.op_type not in MOVES or result.base is None):
            self._made += result.nbytes
        if self._made > MAX_BYTES:
            raise ModelError(
                f"{title(node)} makes a constant of shape {list(result.shape)}, which is too large: "
                "the limit for all constants is 2 GiB. Export the model again with its real sizes."
            )
        return _settle(result)


def _settle(array: Array) -> Array:
    """A piece of a shape becomes a plain int64 array once no symbol is left in it."""
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):
        return array.astype(np.int64)
    return array


def check_made_constants(model: ir.Model) -> None:
    """ConstantOfShape and Expand declare sizes too. Constants holds them as views, and counts them."""
    constants = Constants()
    for node in model.graph.all_nodes():
        if node.op_type in ("ConstantOfShape", "Expand") and node.domain == "":
            shape = constants.get(node.inputs[-1])
            if shape is not None and shape.ndim == 1 and shape.dtype == np.int64:
                validate.check_shape(
                    shape[: validate.MAX_RANK + 1].tolist(), f"Node {node.outputs[0].name!r}"
                )
            constants.get(node.outputs[0])
