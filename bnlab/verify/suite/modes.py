"""The five things that can be checked: their arguments, their results and the right values."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnlab import conventions, reference
from bnlab.errors import InputError
from bnlab.verify.comparing.difference import Array

Inputs = Mapping[str, Any]  # arrays with channels on axis 1, and eps or momentum
TENSORS = ("x", "dy", "y", "dx", "residual")  # every other array has one value per channel
FUSED = ("residual", "relu")  # steps that may follow y. Inputs hold them as keys, in their order


@dataclass(frozen=True)
class Mode:
    inputs: tuple[str, ...]
    keyword: str | None
    outputs: tuple[str, ...]

    def signature(self) -> str:
        return f"fn({', '.join(self.inputs)}{f', {self.keyword}=' if self.keyword else ''})"


_BACKWARD = Mode(("dy", "x", "scale", "mean", "inv_std"), None, ("dx", "dscale", "dbias"))
MODES = {
    "inference": Mode(("x", "scale", "bias", "mean", "var"), "eps", ("y",)),
    "train": Mode(("x", "scale", "bias"), "eps", ("y", "mean", "var", "inv_std")),
    "backward": _BACKWARD,
    "backward_eval": _BACKWARD,
    "running": Mode(("x", "running_mean", "running_var"), "momentum", ("new_mean", "new_var")),
}

# No engine has the fourth combination, but code that mixes two conventions does.
CONVENTIONS = conventions.CONVENTIONS | {"mixed": conventions.Convention(weighs_old=True, unbiased=True)}


def mode_named(name: str) -> Mode:
    return MODES[one_of(name, MODES, "mode")]


def one_of(value: Any, choices: Any, what: str) -> Any:
    if not isinstance(value, str | int) or value not in choices:
        raise InputError(f"Unknown {what} {value!r}. Choose from: {', '.join(map(str, choices))}.")
    return value


def describe_convention(name: str) -> str:
    old, unbiased = CONVENTIONS[name]
    owner = {"pytorch": "PyTorch's", "onnx": "ONNX's", "daphne": "DAPHNE's"}.get(name, "a mixed")
    return (
        f"{owner} convention (momentum weighs {'the old value' if old else 'the batch'}, "
        f"and the variance divides by {'n - 1' if unbiased else 'n'})"
    )


def count_of(shape: tuple[int, ...]) -> int:
    """How many values each channel has."""
    return math.prod(shape[:1] + shape[2:])


def check_fused(fused: Any, mode: str) -> tuple[str, ...]:
    steps = tuple(
        one_of(s, FUSED, "fused step") for s in (fused if isinstance(fused, list | tuple) else [fused])
    )
    if len(set(steps)) < len(steps) or (steps and "y" not in MODES[mode].outputs):
        raise InputError(
            f"Can't fuse {', '.join(steps)} in mode {mode!r}. Each step follows y, at most once."
        )
    return steps


def fused_steps(inputs: Inputs) -> list[str]:
    return [name for name in inputs if name in FUSED]


def fuse(y: Array, steps: Iterable[str], residual: Any) -> Array:
    for step in steps:
        y = np.maximum(y, 0) if step == "relu" else y + np.asarray(residual, np.float64)
    return y


def expected(mode: str, inputs: Inputs, convention: str = "pytorch") -> dict[str, Array]:
    """The float64 reference's results, by name."""
    arguments = [inputs[name] for name in MODES[mode].inputs]
    results: Any
    if mode == "inference":
        results = [reference.batch_norm(*arguments, eps=inputs["eps"])]
    elif mode == "train":
        results = reference.batch_norm_train(*arguments, eps=inputs["eps"])
    elif mode == "running":
        x, running_mean, running_var = arguments
        _, mean, var, _ = reference.batch_norm_train(x, None, None)
        old, unbiased = CONVENTIONS[convention]
        count = count_of(x.shape)
        results = reference.update_running(
            *(running_mean, running_var, mean, var, count),
            momentum=1 - inputs["momentum"] if old else inputs["momentum"],
            convention="pytorch" if unbiased and count > 1 else "daphne",
        )
    else:
        results = reference.batch_norm_backward(*arguments, training=mode == "backward")
    first, *rest = results
    first = fuse(first, fused_steps(inputs), inputs.get("residual"))
    return dict(zip(MODES[mode].outputs, (first, *rest), strict=True))
