"""Slice, Split and Pad: each moves the ends of some axes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from bnlab.codegen.expr import Expr, Size, any_of, ceil_div, equal, maximum, minimum, select
from bnlab.codegen.operators.dims import is_static, never_negative, text
from bnlab.codegen.operators.sampling import Border, Sampling
from bnlab.codegen.operators.trace import (
    Trace,
    Undecided,
    axes_in_order,
    axis_of,
    one_type,
    operator,
    sizes_of,
)
from bnlab.codegen.operators.work import Operand, Resample, Tensor, known
from bnlab.dtypes import DType

Integers = Tensor | Sequence[int]  # an input or, in older opsets, an attribute
Changes = Mapping[int, tuple[Sampling, Size]]  # for each axis that changes, its sampling and its new size

_PAST_THE_END = 10**9  # exporters write this, or the largest int32 or int64, for "to the end"
_BORDERS: dict[str, Border] = {"constant": "fill", "edge": "edge", "reflect": "reflect", "wrap": "wrap"}


def resample(
    t: Trace, x: Tensor, changes: Changes, fill: Tensor | None = None, dtype: DType | None = None
) -> Tensor:
    changes = {
        axis: (sampling, size)
        for axis, (sampling, size) in changes.items()
        if not sampling.keeps(x.shape[axis], size)
    }
    if not changes:
        return x
    shape = tuple(changes[axis][1] if axis in changes else size for axis, size in enumerate(x.shape))
    samplings = tuple(changes[axis][0] if axis in changes else None for axis in range(x.rank))
    places = [size for sampling, _ in changes.values() for size in sampling.sizes]
    if x.value is not None and is_static(shape) and not is_static(places):
        raise Undecided("a constant is cut at a dynamic size")
    operands = [Operand.over(x, x.shape)]
    if fill and any(sampling.border == "fill" for sampling, _ in changes.values()):
        operands.append(Operand.over(fill.view(()), shape))
    return t.add(
        Resample(t.node, tuple(operands), Tensor(shape, x.dtype if dtype is None else dtype), samplings)
    )


def _integers(given: Integers, what: str) -> list[Size]:
    return sizes_of(given, what) if isinstance(given, Tensor) else list(given)


@operator("Slice")
def slice_(
    t: Trace,
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = _integers(starts, "starts"), _integers(ends, "ends")
    strides = sizes_of(steps, "steps") if steps else [1] * len(firsts)
    over = axes_in_order(range(len(firsts)) if axes is None else axes, x.rank)
    t.require(
        len(firsts) == len(lasts) == len(over) == len(strides),
        "starts, ends, axes and steps differ in length",
    )
    changes = {}
    for axis, start, end, step in zip(over, firsts, lasts, strides, strict=True):
        if isinstance(step, Expr):
            raise Undecided("a step depends on a dynamic size")
        t.require(step != 0, "a step is 0")
        length = x.shape[axis]
        if step > 0:
            if not (isinstance(start, int) and 0 <= start < _PAST_THE_END):  # else the count takes care of it
                start = _place(t, start, length, 0, 0)
            end = _place(t, end, length, 0, 0)
        else:
            start, end = _place(t, start, length, 0, -1), _place(t, end, length, -1, -1)
        span = end - start if step > 0 else start - end
        step = min(max(step, -(2**48)), 2**48)  # as good as any longer one, and a position can't overflow
        count = ceil_div(span if start == 0 and step > 0 else maximum(span, 0), abs(step))
        changes[axis] = Sampling(start, step), count
    return resample(t, x, changes)


def _place(t: Trace, index: Size, length: Size, low: int, past: int) -> Size:
    """An index, which counts from the end if it is negative, clamped to [low, length + past]."""
    high = length + past
    if isinstance(index, Expr):
        if index == length or never_negative(index):
            return high if index == length else minimum(index, high)
        return minimum(select(index < 0, maximum(length + index, low), index), high)
    if isinstance(length, Expr) and abs(index) >= _PAST_THE_END:
        if abs(index) < 2**62:
            t.require(length < _PAST_THE_END, "")
        place = high if index > 0 else low
    elif index >= 0:
        place = 0 if index == past == 0 else minimum(index, high)
    else:
        place = maximum(length + index, low)
    return minimum(place, high) if index < 0 and low > past else place  # the axis may be empty


@operator("Split")
def split(
    t: Trace, x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor | None, ...]:
    axis, count = axis_of(axis, x.rank), len(t.used)
    length = x.shape[axis]
    if split is not None:
        t.require(num_outputs is None, "it has both split and num_outputs")
        lengths = _integers(split, "split")
    else:
        t.require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count} outputs")
        each = ceil_div(length, count)
        lengths = [each] * (count - 1) + [each if t.opset < 18 else length - each * (count - 1)]
    problem = f"can't split axis {axis} of {text(x.shape)} into {count} parts of {text(lengths)}"
    t.require(len(lengths) == count, problem)
    for size in lengths:
        t.require(size >= 0, problem)
    t.same(sum(lengths), length, problem)
    starts = accumulate(lengths, initial=0)
    return tuple(resample(t, x, {axis: (Sampling(s), n)}) for s, n in zip(starts, lengths, strict=False))


@operator("Pad")
def pad(
    t: Trace,
    x: Tensor,
    pads: Integers,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    t.require(mode in _BORDERS, f"the mode {mode!r} is none of {', '.join(_BORDERS)}")
    amounts, over = _integers(pads, "pads"), axes_in_order(axes or range(x.rank), x.rank)
    t.require(len(amounts) == 2 * len(over), f"it has {len(amounts)} pads for {len(over)} axes")
    if constant_value is None or constant_value.size == 0:
        with np.errstate(over="ignore"):  # an attribute is a float32, which a half may not hold
            constant_value = known(np.array(value).astype(x.dtype))
    t.same(constant_value.size, 1, "the constant value must be one number")
    one_type(x, constant_value)
    crops, changes = {}, {}
    for axis, before, after in zip(over, amounts, amounts[len(over) :], strict=False):
        length, problem = (
            x.shape[axis],
            f"the pads {text(amounts)} leave nothing of axis {axis} of {text(x.shape)}",
        )
        cut = [-n if isinstance(n, int) and n < 0 else 0 for n in (before, after)]
        size = length + before + after
        for amount in (before, after):
            if isinstance(amount, Expr) and not never_negative(amount):
                t.require(size >= 0 if mode == "constant" else amount >= 0, problem)
        if mode != "constant":  # what is cut off is not repeated
            before += cut[0]
            crops[axis] = Sampling(cut[0]), length - sum(cut)
            if any(cut) or size != length:
                t.require(any_of(length > sum(cut), equal(size, length - sum(cut))), problem)
        if any(cut):
            t.require(size >= 0 if mode == "constant" else length >= sum(cut), problem)
        changes[axis] = Sampling(0 - before, border=_BORDERS[mode]), size
    return resample(t, resample(t, x, crops), changes, constant_value)
