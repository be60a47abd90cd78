"""What each operator does to a Zonotope. Inputs come by position, attributes by keyword."""

import functools
import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.bounding import activations, windows
from bnlab.bounding.activations import CURVES
from bnlab.bounding.interval import EPS, Interval
from bnlab.bounding.layout import MOVES, move
from bnlab.bounding.zonotope import Operand, Zonotope, lift
from bnlab.codegen.constants import evaluate
from bnlab.dtypes import Array
from bnlab.graph import batchnorm
from bnlab.graph.nodes import attributes, is_op

_ONE = np.ones(())
_FLOAT_MAX = float(np.finfo(np.float32).max)


def apply(node: ir.Node, inputs: list[Any], opset: int, output: int) -> Operand:
    """Raises ValueError, with the reason, for a use of an operator that has no bound here."""
    op, attrs = node.op_type, attributes(node)
    if op == "Shape":
        return evaluate(node, [inputs[0].centre])
    if op in MOVES:
        return move(node, inputs, output)
    if op == "BatchNormalization":
        return _batch_norm(batchnorm.parse(node, opset), *inputs)
    if op == "PRelu" and opset < 7 and np.ndim(slope := _fixed(inputs[1])) == 1:  # one slope a channel
        inputs = [inputs[0], slope.reshape(-1, *(1,) * (len(inputs[0].shape) - 2))]
    if op == "Clip" and opset < 11:
        attrs = {"min": -_FLOAT_MAX, "max": _FLOAT_MAX} | attrs
    if op in CURVES:
        parameters = (p if p is None else _fixed(p) for p in inputs[1:])
        return lift(inputs[0]).through(CURVES[op](*parameters, **attrs))
    if op in ("Softmax", "LogSoftmax"):
        odds = _log_odds(lift(inputs[0]).limits, attrs.get("axis", -1 if opset > 12 else 1), opset < 13)
        return Zonotope.box(
            activations.SIGMOID.image(odds) if op == "Softmax" else -activations.SOFTPLUS.image(-odds)
        )
    if op in _RISING:
        sides = zip(*((x.limits.low, x.limits.high) for x in map(lift, inputs)), strict=True)
        return Zonotope.box(Interval(*(_RISING[op](*side, **attrs) for side in sides)))
    if op == "Dropout" and opset < 7 and not attrs.get("is_test"):
        raise ValueError("it is in training mode")
    if op == "Mul" and (gated := _silu_input(node)) is not None:
        return lift(inputs[gated]).through(activations.SILU)
    if attrs.pop("broadcast", 0) and "axis" in attrs:  # up to opset 6, b is aligned at `axis`
        a, b = inputs
        ones = (1,) * (len(a.shape) - attrs.pop("axis") % len(a.shape) - len(b.shape))
        inputs = [a, _rearranged(b, lambda rows: rows.reshape(rows.shape + ones))]
    return (_AFFINE.get(op) or _COMPOSED[op])(*inputs, **attrs)


def is_affine(node: ir.Node, varying: Container[ir.Value | None]) -> bool:
    """Whether the node is affine in the values that depend on the model's input."""
    if node.op_type in _PRODUCTS:
        return not all(value in varying for value in node.inputs[:2])
    if node.op_type == "Div":
        return node.inputs[1] not in varying
    return node.op_type not in _NONLINEAR


def _fixed(x: Operand) -> Array:
    if isinstance(x, Zonotope):
        raise ValueError("a parameter depends on the input")
    return x.astype(np.float64)


def _rearranged(x: Operand, move: Callable[[Array], Array]) -> Operand:
    return x.moved(move) if isinstance(x, Zonotope) else np.asarray(move(x[None])[0])


def _batch_norm(spec: batchnorm.Spec, x: Operand, *parameters: Operand) -> Zonotope:
    if spec.mode == "train":
        raise ValueError("it is in training mode; export the model in eval mode")
    x, fixed = lift(x), [_fixed(parameter) for parameter in parameters]
    if not spec.per_element(x.shape, [parameter.shape for parameter in fixed]):
        fixed = [parameter.reshape(-1, *(1,) * (len(x.shape) - 2)) for parameter in fixed]
    scale, bias, mean, var = fixed
    return (x + lift(-mean)).scale((Interval.of(var) + spec.eps).sqrt().reciprocal() * scale) + lift(bias)


def _bilinear(times: Callable[[Any, Any], Zonotope], a: Operand, b: Operand) -> Zonotope:
    """Extend a product that needs one constant side: ab = aq + p(b - q) + (a - p)(b - q)."""
    if not (isinstance(a, Zonotope) and isinstance(b, Zonotope)):
        return times(a, b)
    (p, reach_a), (q, reach_b) = a.limits.ball(), b.limits.ball()
    return times(a, q) + times(p, b + lift(-q)) + times(Zonotope.box(Interval(-reach_a, reach_a)), reach_b)


def _multiply(a: Operand, b: Operand) -> Zonotope:
    if a is b:
        return lift(a).through(activations.SQUARE)
    product = _bilinear(lambda a, b: b.scale(a) if isinstance(b, Zonotope) else lift(a).scale(b), a, b)
    both = isinstance(a, Zonotope) and isinstance(b, Zonotope)
    return product.within(lift(a).limits * lift(b).limits) if both else product


def _silu_input(node: ir.Node) -> int | None:
    """Which input is x, if a Mul is x * Sigmoid(x). As one curve, that stays above -0.28."""
    for index, (x, gate) in enumerate((node.inputs, node.inputs[::-1])):
        if gate and (maker := gate.producer()) and is_op(maker, "Sigmoid") and maker.inputs[0] is x:
            return index
    return None


def _divide(a: Operand, b: Operand) -> Zonotope:
    if isinstance(b, Zonotope):
        return _multiply(a, b.through(CURVES["Reciprocal"]()))
    return lift(a).scale(Interval.of(b).reciprocal())


def _contract(
    one: Callable[[Array, Array], Array], stacked: Any, count: int, a: Operand, b: Operand
) -> Zonotope:
    """`one(a, b)` sums up to `count` products for each output, and `stacked` does it for many a at once."""

    def times(a: Operand, b: Operand) -> Zonotope:
        if isinstance(b, Zonotope):
            return b.map(lambda rows, w: np.stack([one(w, row) for row in rows]), _fixed(a), count)
        return lift(a).map(stacked, _fixed(b), count)

    return _bilinear(times, a, b)


def _matmul(a: Operand, b: Operand) -> Zonotope:
    def stacked(rows: Array, w: Array) -> Array:
        if w.ndim > 2:
            return np.stack([row @ w for row in rows])
        return (rows.reshape(-1, rows.shape[-1]) @ w).reshape(*rows.shape[:-1], *w.shape[1:])

    return _contract(np.matmul, stacked, a.shape[-1], a, b)


def _gemm(a: Any, b: Any, c: Any = None, alpha: float = 1, beta: float = 1, **flags: int) -> Zonotope:
    """From opset 29, A has any rank. transA swaps its last two axes, if it has two."""
    a, b = (
        _rearranged(x, lambda rows: rows.swapaxes(-1, -2)) if flags.get(flag) and len(x.shape) > 1 else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    y = _matmul(a, b) if alpha == 1 else _matmul(a, b).scale(alpha)
    return y if c is None or beta == 0 else y + lift(c).scale(beta)


def _as_batch(function: Callable[..., Array], rows: Array, *arguments: Any) -> Array:
    y = function(rows.reshape(-1, *rows.shape[2:]), *arguments)
    return y.reshape(len(rows), -1, *y.shape[1:])


def _convolution(function: Callable[..., Array], x: Any, w: Any, b: Any = None, **attrs: Any) -> Zonotope:
    one, count = functools.partial(function, attrs=attrs), x.shape[1] * math.prod(w.shape[2:])
    y = _contract(one, functools.partial(_as_batch, one), count, x, w)
    ones = (1,) * (len(y.shape) - 2)
    return y if b is None else y + lift(_rearranged(b, lambda rows: rows.reshape(rows.shape + ones)))


def _average_pool(x: Operand, **attrs: Any) -> Zonotope:
    count = math.prod(attrs["kernel_shape"])
    total = lift(x).map(lambda rows, _: _as_batch(windows.sum_pool, rows, attrs), _ONE, count)
    return _divide(total, windows.pool_counts(x.shape, attrs))


def _reduce(
    mean: bool, x: Operand, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Zonotope:
    if axes is None or not len(axes):
        axes = () if noop_with_empty_axes else range(len(x.shape))
    count = math.prod(x.shape[int(axis)] for axis in axes)
    shifted = tuple(1 + int(axis) % len(x.shape) for axis in axes)
    total = lift(x).map(lambda rows, _: rows.sum(axis=shifted, keepdims=bool(keepdims)), _ONE, count)
    return _divide(total, np.array(count)) if mean else total


def _cast(x: Operand, to: int, **_: Any) -> Operand:
    if to not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        raise ValueError(f"a cast to {ir.DataType(to).name} is not affine")
    return x


def _dropout(x: Operand, ratio: Any = None, training_mode: Any = False, **_: Any) -> Operand:
    if training_mode:
        raise ValueError("it is in training mode; export the model in eval mode")
    return x


def _hard_sigmoid(x: Operand, alpha: Any = 0.20000000298023223876953125, beta: Any = 0.5) -> Zonotope:
    return (lift(x).scale(alpha) + lift(beta)).through(CURVES["Clip"](0, 1))


def _log_odds(x: Interval, axis: int, flatten: bool) -> Interval:
    """log(p / (1 - p)) for Softmax's p: each element, less the log of the others' summed exponentials."""

    def others(end: Array) -> Interval:
        if flatten:  # before opset 13, all axes from `axis` on are one
            end = end.reshape(math.prod(end.shape[:axis]), -1)
        end = np.moveaxis(end, 1 if flatten else axis, 0)
        nothing = np.full_like(end[:1], -np.inf)
        before = np.logaddexp.accumulate(np.concatenate([nothing, end[:-1]]))
        after = np.logaddexp.accumulate(np.concatenate([nothing, end[:0:-1]]))[::-1]
        total = np.moveaxis(np.logaddexp(before, after), 0, 1 if flatten else axis).reshape(x.low.shape)
        # Each logaddexp errs by a few EPS, plus EPS of its partial sum, weighted by its share of the total.
        error = 4 * EPS * len(end) * (np.abs(total) + 4) if len(end) > 1 else 0
        return Interval(total - error, total + error)

    return x - Interval(others(x.low).low, others(x.high).high)


_AFFINE: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: lift(a) + lift(b),
    "AveragePool": _average_pool,
    "Cast": _cast,
    "Conv": functools.partial(_convolution, windows.conv),
    "ConvTranspose": functools.partial(_convolution, windows.conv_transpose),
    "Div": _divide,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: _reduce(True, x, range(2, len(x.shape)), noop_with_empty_axes=1),
    "MatMul": _matmul,
    "Mean": lambda *parts: _divide(_AFFINE["Sum"](*parts), np.array(len(parts))),
    "Mul": _multiply,
    "Neg": lambda x: -lift(x),
    "ReduceMean": functools.partial(_reduce, True),
    "ReduceSum": functools.partial(_reduce, False),
    "Sub": lambda a, b: lift(a) + -lift(b),
    "Sum": lambda *parts: functools.reduce(Zonotope.__add__, map(lift, parts)),
}
# A curve, with an affine map before or after it.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "HardSigmoid": _hard_sigmoid,
    "Swish": lambda x, alpha=1.0: _divide(lift(x).scale(alpha).through(activations.SILU), np.array(alpha)),
}
# Non-decreasing in every input.
_RISING: dict[str, Callable[..., Any]] = {
    "GlobalMaxPool": lambda x: x.max(axis=tuple(range(2, x.ndim)), keepdims=True),
    "Max": lambda *parts: functools.reduce(np.maximum, parts),
    "MaxPool": lambda x, **attrs: windows.max_pool(x, attrs),
    "Min": lambda *parts: functools.reduce(np.minimum, parts),
}
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Mul"}
_NONLINEAR = {*CURVES, *_COMPOSED, *_RISING, "LogSoftmax", "Softmax"}
MIXING = {*_PRODUCTS - {"Mul"}, "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"}
TRUNCATING = {"Div", "Erf", "Gemm", "ReduceMean"}  # on integers
SUPPORTED = {*_AFFINE, *_NONLINEAR, *MOVES, "BatchNormalization", "Shape"}
