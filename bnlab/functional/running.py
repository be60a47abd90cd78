"""Running statistics, under the conventions that engines disagree on."""

from typing import Any

import numpy as np

from bnlab.conventions import CONVENTIONS
from bnlab.dtypes import require_float
from bnlab.errors import InputError
from bnlab.functional.validate import number
from bnlab.runtime import backends
from bnlab.runtime.arrays import as_array, convert, describe, to_numpy


def running_factors(momentum: Any, convention: str) -> tuple[float, float]:
    """The batch's weight in the update, and ddof: its variance divides by n - ddof."""
    rule = CONVENTIONS.get(convention.lower()) if isinstance(convention, str) else None
    if rule is None:
        raise InputError(f"Unknown convention {convention!r}: use 'pytorch', 'onnx' or 'daphne'.")
    if type(momentum) is not float:
        momentum = number(momentum, "momentum")
    if not 0 <= momentum <= 1:
        raise InputError(f"momentum must be between 0 and 1, not {momentum}.")
    return 1 - momentum if rule.weighs_old else momentum, float(rule.unbiased)


def update_running(
    running_mean: Any,
    running_var: Any,
    mean: Any,
    var: Any,
    count: int,
    *,
    momentum: float,
    convention: str,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """New running statistics, from the mean and biased variance of `count` values a channel.

    `convention` is "pytorch", "onnx" or "daphne"; see bnlab.reference.update_running. The inputs are
    not changed, and each result has its input's kind and dtype. This is a few values a channel, so it
    runs on the host whatever the `backend`; batch_norm_train(running=) does it in the kernel.
    """
    weight, ddof = running_factors(momentum, convention)
    if backend != "auto":
        backends.resolve(backend)
    if not hasattr(count, "__index__") or np.ndim(count) or count < 0:
        raise InputError(f"count must be the number of values in a channel, not {count!r}.")
    count = int(count)
    if count == ddof == 1:
        raise InputError(
            "PyTorch's running variance divides by count - 1, so it needs more than one value a channel."
        )
    given = {"running_mean": running_mean, "running_var": running_var, "mean": mean, "var": var}
    arrays = {name: as_array(value, name) for name, value in given.items()}
    shapes = {name: tuple(array.shape) for name, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise InputError(f"The four statistics must have one shape, (C,), but they have {shapes}.")

    def blend(name: str, factor: float) -> Any:
        old, batch = (to_numpy(arrays[each]) for each in (f"running_{name}", name))
        dtype = require_float(old.dtype, f"running_{name}")
        new = (
            (1 - weight) * old.astype(np.float64) + weight * factor * batch.astype(np.float64)
            if count
            else old
        )
        return convert(np.array(new, dtype), describe(arrays[f"running_{name}"]).kind)

    return blend("mean", 1.0), blend("var", count / (count - ddof) if count else 1.0)
