"""Comparisons, logic and Where. The formulas take booleans as the numbers 0 and 1: see lowering/masks.py."""

from collections.abc import Callable

import numpy as np

from bnlab.codegen.operators.elementwise import lined_up
from bnlab.codegen.operators.trace import Trace, one_type, operator
from bnlab.codegen.operators.work import Map, Operand, Tensor
from bnlab.dtypes import DType

BOOL: DType = np.dtype(bool)
_COMPARISONS = {
    "Equal": ("==", np.equal),
    "Greater": (">", np.greater),
    "GreaterOrEqual": (">=", np.greater_equal),
    "Less": ("<", np.less),
    "LessOrEqual": ("<=", np.less_equal),
}
_CONNECTIVES = {
    "And": ("at_most({0}, {1})", "{0} && {1}", np.logical_and),
    "Or": ("at_least({0}, {1})", "{0} || {1}", np.logical_or),
    "Xor": ("indicator<V>({0} != {1})", "{0} != {1}", np.logical_xor),
}


@operator(*_COMPARISONS)
def comparison(t: Trace, a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    return compare(t, a, lined_up(a, b, axis if broadcast else None), *_COMPARISONS[t.node.op_type])


def compare(t: Trace, a: Tensor, b: Tensor, sign: str, in_numpy: Callable[..., np.ndarray]) -> Tensor:
    one_type(a, b)
    test = f"{{0}} {sign} {{1}}"
    return _map(t, f"indicator<V>({test})", test, in_numpy, BOOL, a, b)


@operator(*_CONNECTIVES)
def connective(t: Trace, a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    _require_booleans(t, a, b)
    return _map(t, *_CONNECTIVES[t.node.op_type], BOOL, a, lined_up(a, b, axis if broadcast else None))


@operator("Not")
def not_(t: Trace, x: Tensor) -> Tensor:
    _require_booleans(t, x)
    return t.map("1 - {0}", np.logical_not, x, plain="!{0}")


@operator("Where")
def where(t: Trace, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    _require_booleans(t, condition)
    return _map(t, "{0} != 0 ? {1} : {2}", "{0} ? {1} : {2}", np.where, one_type(x, y), condition, x, y)


def _require_booleans(t: Trace, *conditions: Tensor) -> None:
    for each in conditions:
        t.require(each.dtype == BOOL, f"a condition must be bool, not {each.dtype}")


def _map(
    t: Trace, formula: str, plain: str, in_numpy: Callable[..., np.ndarray], dtype: DType, *inputs: Tensor
) -> Tensor:
    shape = t.broadcast(*(x.shape for x in inputs))
    operands = tuple(Operand.over(x, shape) for x in inputs)
    return t.add(Map(t.node, operands, Tensor(shape, dtype), formula, in_numpy, plain=plain))
