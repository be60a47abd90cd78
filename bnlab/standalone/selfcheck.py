"""The inputs and expected values of a standalone program's self-check."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import ml_dtypes
import numpy as np

from bnlab.codegen.expr import Expr, evaluate
from bnlab.codegen.operators.interpret import interpret
from bnlab.codegen.tracer import Traced
from bnlab.dtypes import C_NAMES, DType
from bnlab.errors import ModelError
from bnlab.magnitudes import scale_of

_SAMPLES = 64
_BAND = 1024  # elements whose scales are within this factor share a tolerance
_SIZES = (3, 2, *range(4, 65), 1)


@dataclass(frozen=True)
class Expected:
    """Some elements of one output, of about one magnitude."""

    index: int
    size: int
    samples: list[tuple[int, float]]
    tolerance: float


@dataclass(frozen=True)
class Check:
    """Each input is its C type, length and lowest value."""

    sizes: list[int]
    inputs: list[tuple[str, int, float]]
    outputs: int
    expected: list[Expected]


def build(traced: Traced) -> Check:
    sizes = _sizes(traced)
    given, inputs = {}, []
    for index, tensor in enumerate(traced.inputs):
        # Later inputs may be variances or divisors, so they are positive. The values are exact in every type.
        length, low = prod(evaluate(size, sizes) for size in tensor.shape), 0.5 if index else -0.5
        given[tensor] = low + (np.arange(length, dtype=np.int64) * 7919 + index * 31) % 10007 % 128 / 128
        inputs.append((C_NAMES[tensor.dtype], length, low))
    exact, rounded = (interpret(traced.work, given, traced.outputs, sizes, rounded=r) for r in (False, True))
    expected = [
        each
        for index, tensor in enumerate(traced.outputs)
        for each in _expected(index, tensor.dtype, exact[index], rounded[index])
    ]
    return Check(list(sizes.values()), inputs, len(traced.outputs), expected)


def _expected(index: int, dtype: DType, exact: np.ndarray, stored: np.ndarray) -> Iterator[Expected]:
    """One entry for each band of magnitudes, so that a mask or a large channel hides nothing."""
    values, stored = exact.ravel(), stored.ravel()
    finite = np.isfinite(values) & np.isfinite(stored)
    if not (finite.any() and values[finite].any()):
        scales = bands = np.zeros(values.size)
    else:
        scales = scale_of(np.where(finite.reshape(exact.shape), exact, 0)).ravel()
        bands = np.log(scales.max() / np.maximum(scales, scales[scales > 0].min())) // np.log(_BAND)
    # The check takes differences, so it fails on a right infinity. With nothing else to check, it should.
    usable = finite | ~finite.any()
    present = np.unique(bands[usable]).tolist() or [0]
    for band in present:
        members = np.flatnonzero(usable & (bands == band))
        judged = members[finite[members]]
        # Sums lose a few hundred roundings at most; a badly conditioned model shows in `stored` as well.
        eps = float(ml_dtypes.finfo(dtype).eps) * (4 if dtype.itemsize == 2 else 256)
        largest = (scales if band else np.abs(values))[judged].max(initial=0)
        tolerance = eps * largest + 8 * np.abs(stored[judged] - values[judged]).max(initial=0)
        count = min(members.size, max(_SAMPLES // len(present), 1))
        places = members[np.linspace(0, members.size - 1, count).astype(int)]
        yield Expected(index, values.size, [(int(i), float(values[i])) for i in places], float(tolerance))


def _sizes(traced: Traced) -> dict[str, int]:
    """Small dynamic sizes that the model accepts."""
    equalities = (condition.args for condition in traced.conditions if condition.op == "==")
    pairs = [pair for args in equalities for pair in (args, args[::-1])]
    fixed = {a.name: b for a, b in pairs if isinstance(a, Expr) and a.op == "symbol" and isinstance(b, int)}
    for guess in _SIZES:
        sizes = {size.name: fixed.get(size.name, guess) for size in traced.sizes}
        if all(evaluate(condition, sizes) for condition in traced.conditions):
            return sizes
    raise ModelError(
        "Found no small dynamic sizes that the model accepts, so there is nothing to check it on. "
        f"It needs {' and '.join(map(str, traced.conditions))}. Export it with fixed sizes."
    )
