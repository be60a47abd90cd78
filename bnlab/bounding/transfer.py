"""What each kind of work does to Zonotopes. Operators come down to these in `codegen/operators/`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from bnlab.bounding import curves, elementwise
from bnlab.bounding.elementwise import divide
from bnlab.bounding.interval import EPS, Interval
from bnlab.bounding.zonotope import Zonotope, ZonotopeOrArray, bilinear, fixed, lift, moved
from bnlab.codegen.operators.interpret import compute, factor, numbers, read
from bnlab.codegen.operators.sampling import Sampling
from bnlab.codegen.operators.window import pool_counts, sum_pool
from bnlab.codegen.operators.work import (
    Convolve,
    Map,
    Normalize,
    Operand,
    Pool,
    Product,
    Reduce,
    Resample,
    Softmax,
    Tensor,
    Train,
    Work,
)
from bnlab.dtypes import FLOAT64, Array

_ONE = np.ones(())


def transfer(work: Work, operands: Sequence[ZonotopeOrArray]) -> ZonotopeOrArray:
    """Raises ValueError, with the reason, for work that has no bound here."""
    x, shape = operands[0], numbers(work.out.shape, {})
    if work.moves and not any(isinstance(each, Zonotope) for each in operands):
        return np.broadcast_to(_in_numpy(work, *operands), shape)
    match work:
        case Map():
            return _map(work, operands, partial(elementwise.transfer, work))
        case _ if work.moves:
            return _move(work, operands)
        case Product():
            return _product(work, operands)
        case Convolve():
            convolve, taps = partial(_in_numpy, work), math.prod(axis.taps for axis in work.window)
            return _contract(convolve, partial(_as_batch, convolve), x.shape[1] * taps, *operands)
        case Pool(largest=True) | Reduce(kind="max"):
            return Zonotope.box(lift(x).limits.each(partial(_in_numpy, work))).reshape(shape)
        case Pool():
            taps = math.prod(axis.taps for axis in work.window)
            total = lift(x).map(lambda rows, _: sum_pool(rows, work.window), _ONE, taps)
            return divide(total, pool_counts(work.window, work.counts_padding))
        case Reduce():
            axes, count = tuple(1 + axis for axis in work.axes), math.prod(x.shape[i] for i in work.axes)
            total = lift(x).map(lambda rows, _: rows.sum(axes), _ONE, count).reshape(shape)
            return divide(total, count) if work.kind == "mean" else total
        case Resample():
            return _interpolate(work, *operands)
        case Normalize():
            scale, bias, mean, var = (fixed(p).reshape(-1, *(1,) * (len(x.shape) - 2)) for p in operands[1:])
            gain = (Interval.of(var) + work.eps).sqrt().reciprocal() * scale
            return (lift(x) + lift(-mean)).scale(gain) + lift(bias)
        case Softmax():
            odds = _log_odds(lift(x).limits)
            return Zonotope.box(-curves.SOFTPLUS.image(-odds) if work.log else curves.SIGMOID.image(odds))
        case Train():
            raise ValueError("it is in training mode; export the model in eval mode")
    raise ValueError("it is supported only on constants")


def silu(work: Map, operands: Sequence[ZonotopeOrArray], slot: int) -> Zonotope:
    """For a product of operand `slot` and its own sigmoid. As one curve, that stays above -0.28."""
    return _map(work, operands, lambda both: lift(both[slot]).through(curves.SILU))


def is_affine(work: Work, varies: Sequence[bool]) -> bool:
    """Whether `work` is affine in the operands that vary."""
    match work:
        case Map():
            return elementwise.is_affine(work, varies)
        case Product() | Convolve():
            return not all(varies)
        case Pool():
            return not work.largest
        case Reduce():
            return work.kind != "max"
    return not isinstance(work, Softmax)


def keeps_integers(work: Work) -> bool:
    """Whether `work` on integers gives integers with no truncation."""
    match work:
        case Map():
            return elementwise.function_of(work) in elementwise.WHOLE
        case Product() | Convolve() | Pool(largest=True) | Reduce(kind="sum" | "max"):
            return True
    return False


def is_cubic(work: Work) -> bool:
    """At an edge, such a filter reads one element twice, with opposite signs."""
    return isinstance(work, Resample) and any(s and s.filter and s.filter.cubic for s in work.samplings)


def places(work: Work) -> Array:
    """For work that moves elements: where each result comes from, with the operands laid end to end."""
    shapes = [numbers(operand.tensor.shape, {}) for operand in work.operands]
    starts = np.cumsum([0, *map(math.prod, shapes)])
    indices = (np.arange(*starts[i : i + 2]).reshape(shape) for i, shape in enumerate(shapes))
    return np.broadcast_to(_in_numpy(work, *indices), numbers(work.out.shape, {}))


def _in_numpy(work: Work, *arrays: Any) -> Array:
    return compute(work, arrays, {})[work.out]


def _map(work: Map, operands: Sequence[ZonotopeOrArray], rule: Callable[[list[Any]], Zonotope]) -> Zonotope:
    shape = numbers(work.out.shape, {})
    views = dict(zip(work.operands, operands, strict=True))  # in x * x, both are then one object
    for operand, x in views.items():
        if not (x.shape == shape and operand.fills(shape)):
            views[operand] = moved(x, partial(read, operand, shape=shape, sizes={}))
    y = rule([views[each] for each in work.operands])
    return y if y.shape == shape else y.moved(lambda rows: np.broadcast_to(rows, (len(rows), *shape)))


def _move(work: Work, operands: Sequence[ZonotopeOrArray]) -> Zonotope:
    parts, where = [lift(x) for x in operands], places(work)
    depth = max(len(part.rows) for part in parts)
    rows = np.concatenate([part.stacked(depth, 0).reshape(depth, -1) for part in parts], axis=1)
    sides = zip(*((part.slack, part.limits.low, part.limits.high) for part in parts), strict=True)
    slack, low, high = (np.asarray(np.concatenate(side, axis=None)[where]) for side in sides)
    return Zonotope(rows[:, where], slack, Interval(low, high))


def _product(work: Product, operands: Sequence[ZonotopeOrArray]) -> Zonotope:
    def stacked(rows: Array, w: Array) -> Array:
        if math.prod(w.shape[:-2]) != 1:
            return rows @ w
        return (rows.reshape(-1, rows.shape[-1]) @ w.reshape(w.shape[-2:])).reshape(*rows.shape[:-1], -1)

    a, b = (moved(x, partial(factor, work, side, sizes={})) for side, x in enumerate(operands))
    return _contract(np.matmul, stacked, a.shape[-1], a, b)


def _contract(
    one: Callable[[Array, Array], Array], stacked: Any, count: int, a: ZonotopeOrArray, b: ZonotopeOrArray
) -> Zonotope:
    """`one(a, b)` sums up to `count` products for each output, and `stacked` does it for many a at once."""

    def times(a: ZonotopeOrArray, b: ZonotopeOrArray) -> Zonotope:
        if isinstance(b, Zonotope):
            return b.map(lambda rows, w: np.stack([one(w, row) for row in rows]), fixed(a), count)
        return lift(a).map(stacked, fixed(b), count)

    return bilinear(times, a, b)


def _as_batch(function: Callable[..., Array], rows: Array, weight: Array) -> Array:
    y = function(rows.reshape(-1, *rows.shape[2:]), weight)
    return y.reshape(len(rows), -1, *y.shape[1:])


def _interpolate(work: Resample, x: ZonotopeOrArray, *fill: ZonotopeOrArray) -> ZonotopeOrArray:
    """Axis by axis, a weighted sum of moves: one for each tap of the filter."""

    def tap(axis: int, sampling: Sampling, count: int) -> Zonotope:
        source = Operand.over(Tensor(x.shape, FLOAT64), x.shape)
        out = Tensor((*x.shape[:axis], count, *x.shape[axis + 1 :]), FLOAT64)
        samplings = tuple(sampling if i == axis else None for i in range(out.rank))
        return _move(Resample(work.node, (source, *work.operands[1:]), out, samplings), [x, *fill])

    for axis, (sampling, count) in enumerate(zip(work.samplings, numbers(work.out.shape, {}), strict=True)):
        if sampling and sampling.filter:
            start, step, divisor, _ = numbers(sampling.sizes, {})
            offsets, raw = sampling.filter.neighbours(start + np.arange(count) * step, divisor, x.shape[axis])
            # A distance is within 6 EPS, the filter's slope is under 2 + |cubic|, and it rounds a few times.
            error = 64 * EPS * (1 + abs(sampling.filter.cubic or 0))
            weights = [
                Interval(w - error, w + error)
                for w in raw.reshape(*raw.shape, *(1,) * (work.out.rank - axis - 1))
            ]
            share = reduce(Interval.__add__, weights).reciprocal()
            moves = (replace(sampling, filter=None, rounding=int(i) * divisor) for i in offsets.flat)
            terms = (tap(axis, move, count).scale(w * share) for move, w in zip(moves, weights, strict=True))
            x = reduce(Zonotope.__add__, terms)
        elif sampling:
            x = tap(axis, sampling, count)
    return x


def _log_odds(x: Interval) -> Interval:
    """log(p / (1 - p)) for Softmax's p: each element, less the log of the others' summed exponentials."""

    def others(end: Array) -> Interval:
        nothing, count = np.full_like(end[:, :1], -np.inf), end.shape[1]
        before = np.logaddexp.accumulate(np.concatenate([nothing, end[:, :-1]], 1), 1)
        after = np.logaddexp.accumulate(np.concatenate([nothing, end[:, :0:-1]], 1), 1)[:, ::-1]
        total = np.logaddexp(before, after)
        # Each logaddexp errs by a few EPS, plus EPS of its partial sum, weighted by its share of the total.
        error = 4 * EPS * count * (np.abs(total) + 4) if count > 1 else 0
        return Interval(total - error, total + error)

    return x - Interval(others(x.low).low, others(x.high).high)
