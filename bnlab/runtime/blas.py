"""A large matrix product, by NumPy's BLAS."""

import numpy as np

K_CHUNK = 4096  # split K above this: a BLAS may sum serially, and its rounding error grows with K


def multiply(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, m: int, k: int, n: int, transpose_a: int, transpose_b: int
) -> None:
    """out = a @ b, where all three are flat and may be longer than their matrix."""
    a = a[: m * k].reshape(k, m).T if transpose_a else a[: m * k].reshape(m, k)
    b = b[: k * n].reshape(n, k).T if transpose_b else b[: k * n].reshape(k, n)
    out = out[: m * n].reshape(m, n)
    if k <= K_CHUNK:
        np.matmul(a, b, out=out)
        return
    total = np.zeros((m, n))
    for first in range(0, k, K_CHUNK):
        total += np.matmul(a[:, first : first + K_CHUNK], b[first : first + K_CHUNK], out=out)
    out[...] = total
