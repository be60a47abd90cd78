"""Runs traced work in float64 NumPy. It shares no code with the kernels, so it can check them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bnlab import reference
from bnlab.codegen.expr import Size, evaluate
from bnlab.codegen.operators.work import (
    Map,
    Mean,
    Normalize,
    Operand,
    Product,
    Softmax,
    Splice,
    Tensor,
    Train,
    Work,
)


def interpret(
    work: Sequence[Work],
    given: Mapping[Tensor, np.ndarray],
    outputs: Sequence[Tensor],
    sizes: Mapping[str, int],
    *,
    rounded: bool = False,
) -> list[np.ndarray]:
    """With `rounded`, each intermediate is rounded to its own type, as if it were stored."""
    values = dict(given)

    def numbers(shape: Sequence[Size]) -> list[int]:
        return [evaluate(size, sizes) for size in shape]

    def whole(tensor: Tensor) -> np.ndarray:
        stored = values[tensor.memory] if tensor.value is None else tensor.value
        return np.array(stored, np.float64, order="C").reshape(numbers(tensor.shape))

    def read(operand: Operand, shape: Sequence[Size]) -> np.ndarray:
        return as_strided(whole(operand.tensor), numbers(shape), [8 * s for s in numbers(operand.strides)])

    with np.errstate(all="ignore"):
        for item in work:
            shape = item.out.shape
            if isinstance(item, Map):
                results = {item.out: item.in_numpy(*(read(operand, shape) for operand in item.operands))}
            elif isinstance(item, Product):
                (a, b), (*batch, m, n) = item.operands, shape
                results = {item.out: read(a, (*batch, m, item.k)) @ read(b, (*batch, item.k, n))}
            else:
                results = _along_axes(item, *(whole(operand.tensor) for operand in item.operands))
            values.update({t: v.astype(t.dtype) if rounded else v for t, v in results.items()})
    return [whole(tensor) for tensor in outputs]


def _along_axes(work: Work, x: np.ndarray, *parameters: np.ndarray) -> dict[Tensor, np.ndarray]:
    if isinstance(work, Mean):
        return {work.out: x.mean(work.axes)}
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
