"""What each operator does to a Zonotope. Inputs come by position, attributes by keyword."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from bnlab.graph import batchnorm, windows
from bnlab.graph.constants import Array, evaluate
from bnlab.graph.moves import MOVES, move
from bnlab.graph.nodes import attributes
from bnlab.graph.zonotope import Operand, Zonotope, between, lift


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
    if op in _ELEMENTWISE:
        function, kinks = _ELEMENTWISE[op](*(p if p is None else _fixed(p) for p in inputs[1:]), **attrs)
        return lift(inputs[0]).through(function, kinks)
    if op in ("Softmax", "LogSoftmax"):
        low, high = _log_softmax(lift(inputs[0]), attrs.get("axis", -1 if opset > 12 else 1), opset < 13)
        return between(np.exp(low), np.exp(high)) if op == "Softmax" else between(low, high)
    if op in _RISING:
        sides = zip(*(lift(x).limits() for x in inputs), strict=True)
        return between(*(_RISING[op](*side, **attrs) for side in sides))
    if op == "Div" and not isinstance(inputs[1], Zonotope) and inputs[1].dtype.kind in "iu":
        raise ValueError("integer division is not affine")
    if op == "Dropout" and opset < 7 and not attrs.get("is_test"):
        raise ValueError("it is in training mode")
    if attrs.pop("broadcast", 0) and "axis" in attrs:  # up to opset 6, b is aligned at `axis`
        a, b = (lift(x) for x in inputs)
        ones = (1,) * (len(a.shape) - attrs.pop("axis") % len(a.shape) - len(b.shape))
        inputs = [a, b.map(lambda rows: rows.reshape(rows.shape + ones))]
    return _AFFINE[op](*inputs, **attrs)


def _fixed(x: Operand) -> Array:
    if isinstance(x, Zonotope):
        raise ValueError("a factor or parameter depends on the input")
    return x.astype(np.float64)


def _batch_norm(spec: batchnorm.Spec, x: Operand, *parameters: Operand) -> Zonotope:
    if spec.mode == "train":
        raise ValueError("it is in training mode; export the model in eval mode")
    x, fixed = lift(x), [_fixed(parameter) for parameter in parameters]
    if not spec.per_element(x.shape, [parameter.shape for parameter in fixed]):
        fixed = [parameter.reshape(-1, *(1,) * (len(x.shape) - 2)) for parameter in fixed]
    scale, bias, mean, var = fixed
    return (x + lift(-mean)).scale(batchnorm.gain(scale, var, spec.eps)) + lift(bias)


def _weighted(x: Operand, weight: Operand, linear: Callable[[Array, Array], Array]) -> Zonotope:
    fixed = _fixed(weight)
    return lift(x).map(lambda rows: linear(rows, fixed), lambda rows: linear(rows, np.abs(fixed)))


def _matmul(a: Operand, b: Operand) -> Zonotope:
    def right(rows: Array, w: Array) -> Array:
        return rows @ w if w.ndim <= 2 else np.stack([row @ w for row in rows])

    if isinstance(b, Zonotope):
        return _weighted(b, a, lambda rows, w: np.stack([w @ row for row in rows]))
    return _weighted(a, b, right)


def _gemm(a: Any, b: Any, c: Any = None, alpha: float = 1, beta: float = 1, **flags: int) -> Zonotope:
    def transposed(x: Operand) -> Operand:
        return x.map(lambda rows: rows.swapaxes(1, 2)) if isinstance(x, Zonotope) else x.T

    y = _matmul(transposed(a) if flags.get("transA") else a, transposed(b) if flags.get("transB") else b)
    return y.scale(alpha) if c is None else y.scale(alpha) + lift(c).scale(beta)


def _as_batch(function: Callable[..., Array], rows: Array, *arguments: Any) -> Array:
    y = function(rows.reshape(-1, *rows.shape[2:]), *arguments)
    return y.reshape(len(rows), -1, *y.shape[1:])


def _convolution(function: Callable[..., Array], x: Any, w: Any, b: Any = None, **attrs: Any) -> Zonotope:
    y = _weighted(x, w, lambda rows, weight: _as_batch(function, rows, weight, attrs))
    return y if b is None else y + lift(_fixed(b).reshape(-1, *(1,) * (len(y.shape) - 2)))


def _reduce(
    function: Any, x: Operand, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Zonotope:
    x = lift(x)
    if axes is None or not len(axes):
        axes = () if noop_with_empty_axes else range(len(x.shape))
    shifted = tuple(1 + int(axis) % len(x.shape) for axis in axes)
    return x.map(lambda rows: function(rows, axis=shifted, keepdims=bool(keepdims)))


def _cast(x: Operand, to: int, **_: Any) -> Operand:
    if to not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        raise ValueError(f"a cast to {ir.DataType(to).name} is not affine")
    return x


def _dropout(x: Operand, ratio: Any = None, training_mode: Any = False, **_: Any) -> Operand:
    if training_mode:
        raise ValueError("it is in training mode; export the model in eval mode")
    return x


def _log_softmax(x: Zonotope, axis: int, flatten: bool) -> tuple[Array, ...]:
    """An element is least where it is at its own least and all the others are at their most."""

    def against(own: Array, others: Array) -> Array:
        if flatten:  # before opset 13, all axes from `axis` on are one
            own, others = (a.reshape(math.prod(a.shape[:axis]), -1) for a in (own, others))
        own, others = (np.moveaxis(a, 1 if flatten else axis, 0) for a in (own, others))
        nothing = np.full_like(others[:1], -np.inf)
        before = np.logaddexp.accumulate(np.concatenate([nothing, others[:-1]]))
        after = np.logaddexp.accumulate(np.concatenate([nothing, others[:0:-1]]))[::-1]
        result = -np.logaddexp(0, np.logaddexp(before, after) - own)
        return np.moveaxis(result, 0, 1 if flatten else axis).reshape(x.shape)

    low, high = x.limits()
    return against(low, high), against(high, low)


def _clip(min: Any = None, max: Any = None) -> Any:
    low, high = -np.inf if min is None else min, np.inf if max is None else max
    return lambda x: np.minimum(np.maximum(x, low), high), (low, high)


_AFFINE: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: lift(a) + lift(b),
    "AveragePool": lambda x, **attrs: lift(x).map(lambda rows: _as_batch(windows.average_pool, rows, attrs)),
    "Cast": _cast,
    "Conv": functools.partial(_convolution, windows.conv),
    "ConvTranspose": functools.partial(_convolution, windows.conv_transpose),
    "Div": lambda a, b: lift(a).scale(1 / _fixed(b)),
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: _reduce(np.mean, x, range(2, len(x.shape))),
    "MatMul": _matmul,
    "Mean": lambda *parts: _AFFINE["Sum"](*parts).scale(1 / len(parts)),
    "Mul": lambda a, b: b.scale(_fixed(a)) if isinstance(b, Zonotope) else lift(a).scale(_fixed(b)),
    "Neg": lambda x: lift(x).scale(-1),
    "ReduceMean": functools.partial(_reduce, np.mean),
    "ReduceSum": functools.partial(_reduce, np.sum),
    "Sub": lambda a, b: lift(a) + lift(b).scale(-1),
    "Sum": lambda *parts: functools.reduce(Zonotope.__add__, map(lift, parts)),
}
# Each gives the function, and its kinks if it is straight between them.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": lambda: (np.abs, (0,)),
    "Asinh": lambda: (np.arcsinh, None),
    "Atan": lambda: (np.arctan, None),
    "Celu": lambda alpha=1.0: (lambda x: np.where(x < 0, alpha * np.expm1(x / alpha), x), None),
    "Clip": _clip,
    "Elu": lambda alpha=1.0: (lambda x: np.where(x < 0, alpha * np.expm1(x), x), None),
    "Erf": lambda: (np.vectorize(math.erf, [np.float64]), None),
    "Exp": lambda: (np.exp, None),
    "HardSigmoid": lambda alpha=0.2, beta=0.5: (lambda x: np.clip(alpha * x + beta, 0, 1), None),
    "LeakyRelu": lambda alpha=0.01: (lambda x: np.where(x < 0, alpha * x, x), (0,)),
    "Log": lambda: (np.log, None),
    "PRelu": lambda slope: (lambda x: np.where(x < 0, slope * x, x), (0,)),
    "Relu": lambda: (lambda x: np.maximum(x, 0), (0,)),
    "Selu": lambda alpha=1.67326319217681884765625, gamma=1.05070102214813232421875: (
        lambda x: gamma * np.where(x < 0, alpha * np.expm1(x), x),
        None,
    ),
    "Sigmoid": lambda: (lambda x: 1 / (1 + np.exp(-x)), None),
    "Softplus": lambda: (lambda x: np.logaddexp(0, x), None),
    "Softsign": lambda: (lambda x: x / (1 + np.abs(x)), None),
    "Sqrt": lambda: (np.sqrt, None),
    "Tanh": lambda: (np.tanh, None),
}
# No output of these falls when an input rises.
_RISING: dict[str, Callable[..., Any]] = {
    "GlobalMaxPool": lambda x: x.max(axis=tuple(range(2, x.ndim)), keepdims=True),
    "Max": lambda *parts: functools.reduce(np.maximum, parts),
    "MaxPool": lambda x, **attrs: windows.max_pool(x, attrs),
    "Min": lambda *parts: functools.reduce(np.minimum, parts),
}
MIXING = {
    "AveragePool",
    "Conv",
    "ConvTranspose",
    "Gemm",
    "GlobalAveragePool",
    "MatMul",
    "ReduceMean",
    "ReduceSum",
}
NONLINEAR = {*_ELEMENTWISE, *_RISING, "LogSoftmax", "Softmax"}
SUPPORTED = {*_AFFINE, *NONLINEAR, *MOVES, "BatchNormalization", "Shape"}
