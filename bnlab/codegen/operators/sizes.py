"""Shape arithmetic that keeps dynamic sizes symbolic, so that one trace serves every shape.

An element of such a tensor is a plain number, an Expr if its type is an integer or bool, or a Ratio if it is
floating point. What can't be kept exact raises Undecided.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bnlab.codegen.expr import Expr, Size, all_of, any_of, equal, maximum, minimum, select
from bnlab.codegen.operators.dims import lowest_terms, never_negative, product, quotient
from bnlab.codegen.operators.elementwise import divide
from bnlab.codegen.operators.trace import Trace, Undecided
from bnlab.codegen.operators.work import Map, Tensor, known
from bnlab.dtypes import FLOAT32, FLOAT64

_EXACT = 2**23  # up to here, float32 rounds no quotient of whole numbers onto a whole number
_FINEST = 2**10  # the largest denominator of a constant


@dataclass(frozen=True)
class Ratio:
    """top / bottom, exactly."""

    top: Size
    bottom: Size = 1

    @classmethod
    def of(cls, top: Size, bottom: Size) -> Ratio:
        return cls(*lowest_terms(top, bottom))


def on_sizes(t: Trace, work: Map) -> Tensor:
    """The result of `work`, whose operands are known, and hold a dynamic size."""
    operands = [each.tensor for each in work.operands]
    dtypes = [each.dtype for each in (*operands, work.out)]
    if not all(dtype.kind in "iub" or dtype in (FLOAT32, FLOAT64) for dtype in dtypes):
        raise _undecided(t)

    def one(*items: Any) -> Any:
        if not any(isinstance(item, Expr | Ratio) for item in items):
            with np.errstate(all="ignore"):
                return np.asarray(work.in_numpy(*map(np.array, items, dtypes))).astype(dtypes[-1]).item()
        if work.in_numpy is np.asarray:
            return _cast(t, items[0], dtypes[-1])
        if dtypes[-1].kind == "f" and work.in_numpy in _ON_RATIOS:
            result = _ON_RATIOS[work.in_numpy](*(_exact(t, item, work.in_numpy) for item in items))
            return _checked(t, result)
        if all(dtype.kind in "ib" for dtype in dtypes) and work.in_numpy in _ON_INTEGERS:
            return _ON_INTEGERS[work.in_numpy](t, *(int(i) if isinstance(i, bool) else i for i in items))
        raise _undecided(t)

    values = (np.asarray(each.value).astype(object) for each in operands)
    return known(np.array(np.frompyfunc(one, len(operands), 1)(*values), object), work.out.dtype)


def _undecided(t: Trace) -> Undecided:
    return Undecided(f"{t.node} works on a dynamic size")


def _not_negative(t: Trace, size: Size) -> Size:
    """For a division, which Python and C round differently below zero."""
    if isinstance(size, int) and size < 0:
        raise _undecided(t)
    if not never_negative(size):
        t.require(size >= 0, "")
    return size


def _divisor(t: Trace, size: Size) -> Size:
    if isinstance(size, int) and size <= 0:
        raise _undecided(t)
    t.require(size > 0, "")
    return size


def _floored_mod(t: Trace, a: Size, b: Size) -> Size:
    rest = a % _divisor(t, b)
    return rest if never_negative(a) else (rest + b) % b


def _equal(t: Trace, a: Size, b: Size) -> Size:
    """Exporters test a shape for -1 before an Expand."""
    if isinstance(b, int) and b < 0:
        _not_negative(t, a)
        return 0
    return equal(a, b)


def _plainly(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda t, *items: function(*items)


_ON_INTEGERS: dict[Any, Callable[..., Size]] = {
    np.add: _plainly(operator.add),
    np.subtract: _plainly(operator.sub),
    np.negative: lambda t, a: 0 - a,
    np.multiply: lambda t, a, b: product((a, b)),
    divide: lambda t, a, b: quotient(_not_negative(t, a), _divisor(t, b)),
    np.fmod: lambda t, a, b: _not_negative(t, a) % _divisor(t, b),
    np.mod: _floored_mod,
    np.maximum: _plainly(maximum),
    np.minimum: _plainly(minimum),
    np.equal: _equal,
    np.greater: _plainly(operator.gt),
    np.greater_equal: _plainly(operator.ge),
    np.less: _plainly(operator.lt),
    np.less_equal: _plainly(operator.le),
    np.logical_and: _plainly(all_of),
    np.logical_or: _plainly(any_of),
    np.logical_not: lambda t, a: equal(a, 0),
    np.where: _plainly(select),
}


def _cast(t: Trace, item: Expr | Ratio, to: np.dtype[Any]) -> Size | Ratio | float:
    if to.kind == "f":
        return _checked(t, Ratio(item) if isinstance(item, Expr) else _exact(t, item, np.asarray))
    if to.kind not in "iu" or to.itemsize < 4:
        raise _undecided(t)
    if isinstance(item, Expr):
        return item if to.kind == "i" else _not_negative(t, item)
    return item.top if item.bottom == 1 else quotient(_not_negative(t, item.top), item.bottom)


def _exact(t: Trace, item: Ratio | float, function: Any) -> Ratio:
    """An operand that a float holds without rounding. Floor and Ceil take any quotient."""
    if isinstance(item, Ratio) and function in (np.floor, np.ceil):
        if item.bottom != 1:
            _not_negative(t, item.top)
        return item
    if not isinstance(item, Ratio):
        item = Ratio(*item.as_integer_ratio()) if math.isfinite(item) else Ratio(1, 0)
    if not (isinstance(item.bottom, int) and item.bottom > 0 and _FINEST % item.bottom == 0):
        raise _undecided(t)
    return item


def _checked(t: Trace, ratio: Ratio) -> Ratio | float:
    _divisor(t, ratio.bottom)
    if isinstance(ratio.top, int) and isinstance(ratio.bottom, int):
        return ratio.top / ratio.bottom
    for part in (ratio.top, ratio.bottom):
        if isinstance(part, int) and abs(part) > _EXACT:
            raise _undecided(t)
        t.require(part <= _EXACT if never_negative(part) else all_of(part <= _EXACT, part >= -_EXACT), "")
    return ratio


def _crosswise(function: Callable[[Size, Size], Size], a: Ratio, b: Ratio) -> Ratio:
    top = function(product((a.top, b.bottom)), product((b.top, a.bottom)))
    return Ratio.of(top, product((a.bottom, b.bottom)))


_ON_RATIOS: dict[Any, Callable[..., Ratio]] = {
    np.add: partial(_crosswise, operator.add),
    np.subtract: partial(_crosswise, operator.sub),
    np.maximum: partial(_crosswise, maximum),
    np.minimum: partial(_crosswise, minimum),
    np.multiply: lambda a, b: Ratio.of(product((a.top, b.top)), product((a.bottom, b.bottom))),
    divide: lambda a, b: Ratio.of(product((a.top, b.bottom)), product((a.bottom, b.top))),
    np.floor: lambda a: Ratio(quotient(a.top, a.bottom)),
    np.ceil: lambda a: Ratio(quotient(a.top + (a.bottom - 1), a.bottom)),
}
