"""Gemm and MatMul."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from bnlab.codegen.operators.dims import Shape, text
from bnlab.codegen.operators.trace import Trace, literal, one_type, operator
from bnlab.codegen.operators.work import Map, Operand, Product, Tensor


@operator("Gemm")
def gemm(
    t: Trace,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    problem = f"can't multiply {text(a.shape)} by {text(b.shape)}" + ", as transposed" * bool(
        transA or transB
    )
    t.require(b.rank == 2 and (a.rank == 2 or (a.rank > 0 and t.opset >= 29)), problem)
    one_type(a, b, c or a)
    y = _multiply(t, a, b, problem, bool(transA and a.rank > 1), bool(transB))
    terms = [(alpha, Operand.over(y, y.shape)), *([(beta, t.stretch(c, y.shape))] if c and beta else [])]
    formula = " + ".join(
        f"{{{i}}}" if f == 1 else f"{literal(f)} * {{{i}}}" for i, (f, _) in enumerate(terms)
    )
    if formula == "{0}":
        return y
    out = Tensor(y.shape, y.dtype)
    addends = tuple(term for _, term in terms)
    return t.add(Map(t.node, addends, out, formula, partial(weighted_sum, factors=[f for f, _ in terms])))


def weighted_sum(*terms: np.ndarray, factors: Sequence[float]) -> np.ndarray:
    return np.asarray(sum(x if f == 1 else f * x for x, f in zip(terms, factors, strict=True)))


@operator("MatMul")
def matmul(t: Trace, a: Tensor, b: Tensor) -> Tensor:
    problem = f"can't multiply {text(a.shape)} by {text(b.shape)}"
    t.require(a.rank > 0 and b.rank > 0, problem)
    return _multiply(t, a, b, problem, False, False)


def _multiply(t: Trace, a: Tensor, b: Tensor, problem: str, transpose_a: bool, transpose_b: bool) -> Tensor:
    """NumPy's matmul. A transposition swaps the last two axes, and costs only strides."""
    left = a if a.rank > 1 else a.view((1, *a.shape))
    right = b if b.rank > 1 else b.view((*b.shape, 1))
    (m, k), (k_of_b, n) = _swapped(left.shape, transpose_a)[-2:], _swapped(right.shape, transpose_b)[-2:]
    k = t.same(k, k_of_b, problem)
    batch = t.broadcast(left.shape[:-2], right.shape[:-2])
    operands = tuple(
        Operand(x, _swapped(Operand.over(x, _swapped((*batch, *matrix), swap)).strides, swap))
        for x, matrix, swap in ((left, (m, k), transpose_a), (right, (k, n), transpose_b))
    )
    y = t.add(Product(t.node, operands, Tensor((*batch, m, n), one_type(a, b)), k))
    return y.view((*batch, *(m,) * (a.rank > 1), *(n,) * (b.rank > 1)))


def _swapped(axes: Shape, swap: bool) -> Shape:
    return (*axes[:-2], axes[-1], axes[-2]) if swap else axes
