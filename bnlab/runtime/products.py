"""A large matrix product, by the array library's BLAS."""

from collections.abc import Callable
from typing import Any


def multiply(
    matmul: Callable[..., Any],
    a: Any,
    b: Any,
    out: Any,
    m: int,
    k: int,
    n: int,
    transpose_a: int,
    transpose_b: int,
) -> None:
    """out = a @ b, where all three are flat and may be longer than their matrix."""
    a = a[: m * k].reshape(k, m).T if transpose_a else a[: m * k].reshape(m, k)
    b = b[: k * n].reshape(n, k).T if transpose_b else b[: k * n].reshape(k, n)
    matmul(a, b, out=out[: m * n].reshape(m, n))
