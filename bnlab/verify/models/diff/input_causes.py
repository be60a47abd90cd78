"""Why a first layer is wrong, if the sides expect the model's input in different forms."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from bnlab.dtypes import Array
from bnlab.verify.models.diff.steps import is_float
from bnlab.verify.models.diff.trial import Cause, Causes, Trial, shown

_COLOURS = 4  # an input with more channels is no picture
_PREPARE = "Give both sides the same preprocessing."


def _model_inputs(trial: Trial) -> Iterator[tuple[str, Array, int | None]]:
    """The model's own inputs that the layer reads, each with the axis of its colours."""
    if all(step.op == "BatchNormalization" for step in (*trial.mine.work, *trial.theirs.work)):
        return  # a fault in its own parameters would fit as well
    for name, x in trial.mine.inputs.items():
        if name in trial.mine.side.feeds and is_float(x) and trial.mine.steps:
            axes = [axis for axis in (1, -1) if x.ndim > 2 and x.shape[axis] <= _COLOURS]
            yield name, x, next(iter(axes), None)


def scale_or_order(trial: Trial) -> Causes:
    for name, x, axis in _model_inputs(trial):
        for order in list(permutations(range(x.shape[axis])))[:0:-1] if axis else ():
            if trial.reproduces(trial.result(inputs={name: x.take(order, axis)})):
                hint = " (RGB against BGR)" * (order == (2, 1, 0))
                text = f"the input's channel order differs: {trial.them} takes the channels as {order}{hint}"
                yield Cause("input_order", text, remedy=_PREPARE)
        if (fit := _fit_input(trial, name, x, [x])) is not None:
            factor = f"{fit[0]:.4g}" if abs(fit[0]) > 0.1 or not fit[0] else f"1/{1 / fit[0]:.4g}"
            text = f"the input's scale differs: {trial.them} takes it multiplied by {factor}"
            yield Cause("input_scale", text, remedy=_PREPARE)


def normalisation(trial: Trial) -> Causes:
    for name, x, axis in _model_inputs(trial):
        if axis is None:
            continue
        shape = [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)]
        masks = [np.broadcast_to(row.reshape(shape), x.shape) for row in np.eye(x.shape[axis], dtype=x.dtype)]
        if (fit := _fit_input(trial, name, x, [*(x * mask for mask in masks), *masks])) is not None:
            factors, shifts = (shown(np.round(half, 4) + 0) for half in np.split(fit, 2))
            text = (
                f"the input's scale differs (its normalisation): {trial.them} takes the channels multiplied "
                f"by {factors}, plus {shifts}"
            )
            yield Cause("input_scale", text, remedy=_PREPARE)


def _fit_input(trial: Trial, name: str, x: Array, terms: list[Array]) -> Array | None:
    """The weights of a sum of terms that, as my input, reproduces their values. A first layer is affine."""
    stride = 1 + trial.target.size // 50_021
    results = [trial.result(inputs={name: np.ascontiguousarray(term)}) for term in (np.zeros_like(x), *terms)]
    if any(y is None or y.shape != trial.target.shape for y in results):
        return None
    base, *columns, target = (np.ravel(y)[::stride].astype(np.float64) for y in (*results, trial.target))  # type: ignore[arg-type]
    matrix = (np.array(columns) - base).T
    if not (np.isfinite(matrix).all() and np.isfinite(target).all()):
        return None
    fit = np.linalg.lstsq(matrix, target - base)[0]
    fitted = sum(weight * term.astype(np.float64) for weight, term in zip(fit, terms, strict=True))
    return fit if trial.reproduces(trial.result(inputs={name: np.asarray(fitted, x.dtype)})) else None
