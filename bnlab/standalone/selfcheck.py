"""The inputs and expected values of a standalone program's self-check."""

from dataclasses import dataclass
from math import prod

import ml_dtypes
import numpy as np

from bnlab.codegen.expr import Expr, evaluate
from bnlab.codegen.operators.interpret import interpret
from bnlab.dtypes import C_NAMES
from bnlab.errors import ModelError
from bnlab.graph.tracer import Traced

_SAMPLES = 64
_SIZES = (3, 2, *range(4, 65), 1)


@dataclass(frozen=True)
class Expected:
    """Some elements of one output."""

    size: int
    samples: list[tuple[int, float]]
    tolerance: float


@dataclass(frozen=True)
class Check:
    """Each input is its C type, length and lowest value."""

    sizes: list[int]
    inputs: list[tuple[str, int, float]]
    outputs: list[Expected]


def build(traced: Traced) -> Check:
    sizes = _sizes(traced)
    given, inputs = {}, []
    for index, tensor in enumerate(traced.inputs):
        # Later inputs may be variances or divisors, so they are positive. The values are exact in every type.
        length, low = prod(evaluate(size, sizes) for size in tensor.shape), 0.5 if index else -0.5
        given[tensor] = low + (np.arange(length, dtype=np.int64) * 7919 + index * 31) % 10007 % 128 / 128
        inputs.append((C_NAMES[tensor.dtype], length, low))
    exact, rounded = (interpret(traced.work, given, traced.outputs, sizes, rounded=r) for r in (False, True))
    outputs = []
    for tensor, values, stored in zip(traced.outputs, exact, rounded, strict=True):
        values, stored = values.ravel(), stored.ravel()
        finite = np.isfinite(values) & np.isfinite(stored)
        # Sums lose a few hundred roundings at most; a badly conditioned model shows in `stored` as well.
        eps = float(ml_dtypes.finfo(tensor.dtype).eps) * (4 if tensor.dtype.itemsize == 2 else 256)
        tolerance = eps * np.abs(values[finite]).max(initial=0) + 8 * np.abs(
            stored[finite] - values[finite]
        ).max(initial=0)
        # The check takes differences, so it fails on a right infinity. With nothing else to check, it should.
        usable = np.flatnonzero(finite | ~finite.any())
        places = usable[np.linspace(0, usable.size - 1, min(usable.size, _SAMPLES)).astype(int)]
        outputs.append(Expected(values.size, [(int(i), float(values[i])) for i in places], float(tolerance)))
    return Check(list(sizes.values()), inputs, outputs)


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
