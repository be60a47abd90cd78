"""Whether two sides give the same outputs, each running freely."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bnlab.dtypes import Array, DType
from bnlab.peers.any_engine import Unavailable
from bnlab.verify.comparing.compare import describe, host_array
from bnlab.verify.comparing.difference import Difference, measure
from bnlab.verify.comparing.files import Arrays, Ordered, arrange
from bnlab.verify.models.diff import rounding
from bnlab.verify.models.diff.steps import Side, Values, is_float
from bnlab.verify.tolerance import for_models, from_outputs


def partners(reference: list[str], suspect: list[str]) -> dict[str, str] | None:
    """The reference's output for each of the suspect's: by name, or else by position."""
    if set(reference) >= set(suspect) or set(suspect) >= set(reference) != set():
        return {name: name for name in suspect if name in reference}
    names: Any = Ordered(zip(reference, reference, strict=True))  # type: ignore[arg-type]
    return arrange(names, suspect)  # type: ignore[return-value]


def flat(results: Values) -> Arrays:
    """A sequence counts as one output for each of its items."""
    arrays: Arrays = {}
    for name, result in results.items():
        items = (
            {f"{name}[{i}]": y for i, y in enumerate(result)} if isinstance(result, list) else {name: result}
        )
        arrays |= {name: host_array(y, f"Output {name!r}") for name, y in items.items()}
    return arrays


def judge(
    reference: Side,
    suspect: Side,
    expected: Arrays,
    actual: Arrays,
    names: dict[str, str],
    layers_agree: bool,
) -> tuple[list[Difference], list[str]]:
    """The differences, and words for those that are wrong."""
    dtype = rounding.dtype_of(reference.stored | suspect.stored, *expected.values(), *actual.values())
    differences, words = [], []
    noise: dict[Side, Values] = {}
    for name, other in names.items():
        a, e = actual[name], expected[other]
        if reference.moved != suspect.moved and a.ndim == e.ndim > 2 and a.shape != e.shape:
            a = next((m for m in (np.moveaxis(a, 1, -1), np.moveaxis(a, -1, 1)) if m.shape == e.shape), a)
        allowed = from_outputs.allowed(a, e, dtype)[0]
        difference = measure(name, a, e, allowed)
        if not difference.ok and layers_agree and a.shape == e.shape:
            # A module that is one step can be disturbed only at its inputs.
            whole = len(reference.steps) == 1 and actual[name].shape == e.shape
            side, results, key = (suspect, actual, name) if whole else (reference, expected, other)
            if side not in noise:
                noise[side] = _noise(side, results, dtype)
            allowed = allowed + _spread(noise[side].get(side.outputs.get(key, ""), 0), e)
            difference = measure(name, a, e, allowed)
        differences.append(difference)
        words += describe(replace(difference, name=f"output {name!r}"), a, e, allowed)
    return differences, words


def _noise(side: Side, results: Arrays, dtype: DType) -> Values:
    """A deep network amplifies rounding. A run with every step's inputs disturbed shows how much."""
    plain = {value: results[name] for name, value in side.outputs.items() if name in results}
    with suppress(Unavailable):
        return rounding.sensitivity(side.steps, side.feeds, plain, dtype)
    return {}


def _spread(noise: Any, expected: Array) -> Array:
    """Each element's allowance, from its channel's."""
    allowed = for_models.OUTPUT_SENSITIVITY_FACTOR * np.atleast_1d(noise)
    if not is_float(expected):  # an index that rounding changes may become any other
        allowed = np.where(allowed > 0, np.inf, 0)
    return np.asarray(allowed.reshape(-1, *[1] * (expected.ndim - 2)) if expected.ndim > 1 else allowed[0])
