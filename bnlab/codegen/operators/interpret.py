"""Runs traced work in NumPy, to evaluate constants, and to check kernels, with which it shares no code."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bnlab import reference
from bnlab.codegen.expr import Size, evaluate
from bnlab.codegen.operators.dims import dense_strides
from bnlab.codegen.operators.window import convolve, max_indices, max_pool, pool_counts, sum_pool
from bnlab.codegen.operators.work import (
    Convolve,
    Locate,
    Map,
    Normalize,
    Operand,
    Pool,
    Product,
    Reduce,
    Resample,
    Slide,
    Softmax,
    Splice,
    Tensor,
    Train,
    Work,
)
from bnlab.dtypes import FLOATS


def interpret(
    work: Sequence[Work],
    given: Mapping[Tensor, np.ndarray],
    outputs: Sequence[Tensor],
    sizes: Mapping[str, int],
    *,
    rounded: bool = False,
    own_types: bool = False,
) -> list[np.ndarray]:
    """In float64. With `rounded`, each intermediate is rounded to its own type, as if it were stored.

    `own_types` rounds too, but widens only floats, and only for work of several steps. A result may then be
    a view of a constant.
    """
    values = dict(given)

    def whole(tensor: Tensor, exact: bool) -> np.ndarray:
        stored = np.asarray(values[tensor.memory] if tensor.value is None else tensor.value)
        if not own_types or (not exact and stored.dtype in FLOATS):
            stored = stored.astype(np.float64, copy=False)
        return stored.reshape(numbers(tensor.shape, sizes))

    with np.errstate(all="ignore"):
        for item in work:
            exact = item.moves or (isinstance(item, Map) and _rounds_once(item))
            results = compute(item, [whole(operand.tensor, exact) for operand in item.operands], sizes)
            for tensor, value in results.items():
                value = np.asarray(value)
                if (rounded or own_types) and value.dtype != object:
                    value = value.astype(tensor.dtype, copy=False)
                # Only now, so that an expanded constant stays a view.
                shape = numbers(tensor.shape, sizes)
                values[tensor] = np.broadcast_to(value, shape) if isinstance(item, Map) else value
    return [whole(tensor, True) for tensor in outputs]


def _rounds_once(work: Map) -> bool:
    return isinstance(work.in_numpy, np.ufunc) or work.in_numpy is np.asarray


def numbers(shape: Sequence[Size], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in shape)


def read(operand: Operand, x: np.ndarray, shape: Sequence[Size], sizes: Mapping[str, int]) -> np.ndarray:
    """A view of the operand's values `x`, for work that walks `shape`. An axis that repeats has size 1.

    `x` may stack several values on leading axes, which are kept.
    """
    strides, stack = numbers(operand.strides, sizes), x.shape[: x.ndim - operand.tensor.rank]
    if 0 in (full := numbers(shape, sizes)):
        return np.empty((*stack, *full), x.dtype)
    own = [n if stride else 1 for n, stride in zip(full, strides, strict=True)]
    size = math.prod(x.shape[len(stack) :])
    if math.prod(own) == size and strides == dense_strides(own):
        return x.reshape((*stack, *own))
    flat = np.ascontiguousarray(x).reshape(*stack, size)
    if flat.dtype != object:
        flat = flat.view(f"V{x.itemsize}")  # as_strided can't describe the types of ml_dtypes
    steps = (*flat.strides[:-1], *(stride * x.itemsize for stride in strides))
    return as_strided(flat, (*stack, *own), steps, writeable=False).view(x.dtype)


def compute(work: Work, arrays: Sequence[np.ndarray], sizes: Mapping[str, int]) -> dict[Tensor, np.ndarray]:
    """The results of `work` on its operands' values. That of a Map may still need broadcasting."""
    if isinstance(work, Map):
        pairs = zip(work.operands, arrays, strict=True)
        return {work.out: work.in_numpy(*(read(operand, x, work.out.shape, sizes) for operand, x in pairs))}
    if isinstance(work, Product):
        a, b = (factor(work, side, x, sizes) for side, x in enumerate(arrays))
        return {work.out: np.broadcast_to(a @ b, numbers(work.out.shape, sizes))}
    if isinstance(work, Slide):
        return {work.out: _slide(work, sizes, *arrays)}
    if isinstance(work, Locate):
        window = tuple(axis.at(sizes) for axis in work.window)
        return {work.out: max_indices(arrays[0], window, work.by_columns)}
    if isinstance(work, Resample):
        y, fill = arrays[0], arrays[1] if len(arrays) > 1 else None
        for axis, count in enumerate(numbers(work.out.shape, sizes)):
            y = sampling.apply(y, axis, count, fill, sizes) if (sampling := work.samplings[axis]) else y
        return {work.out: y}
    return _along_axes(work, *arrays)


def _slide(work: Slide, sizes: Mapping[str, int], x: np.ndarray, *weights: np.ndarray) -> np.ndarray:
    window = tuple(axis.at(sizes) for axis in work.window)
    if isinstance(work, Convolve):
        return convolve(x, weights[0], window, work.groups, work.transposed)
    assert isinstance(work, Pool)
    return (
        max_pool(x, window)
        if work.largest
        else sum_pool(x, window) / pool_counts(window, work.counts_padding)
    )


def factor(work: Product, side: int, x: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
    """The left (0) or right (1) operand of a product, as `@` takes it."""
    *batch, m, n = work.out.shape
    return read(work.operands[side], x, (*batch, work.k, n) if side else (*batch, m, work.k), sizes)


def _along_axes(work: Work, x: np.ndarray, *parameters: np.ndarray) -> dict[Tensor, np.ndarray]:
    if isinstance(work, Reduce) and work.kind == "max":
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else False if x.dtype == bool else -np.inf
        return {work.out: x.max(work.axes, initial=lowest)}
    if isinstance(work, Reduce):
        return {work.out: x.mean(work.axes) if work.kind == "mean" else x.sum(work.axes)}
    if isinstance(work, Splice):
        return {work.out: np.concatenate([x, *parameters], 1) if work.picks is None else x[:, work.picks]}
    if isinstance(work, Softmax):
        logarithms = x - np.logaddexp.reduce(x, 1, keepdims=True)
        return {work.out: logarithms if work.log else np.exp(logarithms)}
    scale, bias, old_mean, old_var = parameters
    if isinstance(work, Normalize):
        return {work.out: reference.batch_norm(x, scale, bias, old_mean, old_var, eps=work.eps)}
    assert isinstance(work, Train)
    y, mean, var, _ = reference.batch_norm_train(x, scale, bias, eps=work.eps)
    running = reference.update_running(
        old_mean, old_var, mean, var, x.size // max(mean.size, 1), momentum=work.momentum, convention="onnx"
    )
    return {work.out: y, **{t: v for t, v in zip(work.statistics, (*running, mean, var), strict=True) if t}}
