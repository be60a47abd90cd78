"""BatchNorm with a hook on every intermediate value, so that any step can be made wrong on purpose.

Diagnosis looks for the change that reproduces someone's wrong results.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.modes import CONVENTIONS, MODES, TENSORS, Inputs, count_of, fuse, fused_steps

Change = Callable[..., Any]  # (the right value, the Formula so far) -> the wrong value


@dataclass(frozen=True)
class Fault:
    """A wrong formula, and the words for it."""

    text: str
    changes: Mapping[str, Change] = field(compare=False, repr=False)
    fitted: bool = field(default=False, compare=False, repr=False)


def evaluate(mode: str, inputs: Inputs, convention: str, faults: Iterable[Fault]) -> dict[str, Array] | None:
    """The outputs with these faults, or None if the faults make no sense for these inputs."""
    try:
        with np.errstate(all="ignore"):
            return Formula(mode, inputs, convention, faults).outputs()
    except (ValueError, TypeError, LookupError, ArithmeticError):
        return None


class Formula:
    """`f["mean"]` is a value as the formula has it so far. Per-channel values broadcast against x."""

    def __init__(self, mode: str, inputs: Inputs, convention: str, faults: Iterable[Fault]) -> None:
        self.mode, self.convention, self.faults = mode, convention, tuple(faults)
        self.inputs = inputs
        self.shape: tuple[int, ...] = inputs["x"].shape
        self.N, self.C, self.n = self.shape[0], self.shape[1], count_of(self.shape)
        self.inner = self.n // max(self.N, 1)
        self.given = {name: self._widen(name, value) for name, value in inputs.items()}
        self.values = dict(self.given)

    def __getitem__(self, name: str) -> Any:
        return self.values[name] if name in self.values else self.right[name]

    @cached_property
    def right(self) -> dict[str, Any]:
        """Every intermediate value without faults, for a fault that needs a later step's value."""
        clean = Formula(self.mode, self.inputs, self.convention, ())
        clean.outputs()
        return clean.values

    def flat(self) -> Array:
        """Each element's offset in the tensor."""
        return np.arange(self.n * self.C).reshape(self.shape)

    def position(self) -> Array:
        """Each element's place among the values of its channel."""
        return np.arange(self.n).reshape(self.N, 1, *self.shape[2:])

    def batch_mean(self, a: Array) -> Array:
        return a.sum(axis=(0, *range(2, a.ndim)), keepdims=True) / np.float64(count_of(a.shape))

    def batch_var(self, a: Array) -> Array:
        return self.batch_mean(np.square(a - self.batch_mean(a)))

    def hook(self, name: str, value: Any) -> Any:
        for fault in self.faults:
            if change := fault.changes.get(name):
                value = change(value, self)
        self.values[name] = value
        return value

    def outputs(self) -> dict[str, Array]:
        for name, value in self.given.items():
            self.hook(name, value)
        self.hook("channel", None)
        self.hook("axes", (0, *range(2, len(self.shape))))
        run = {"inference": self._normalise, "train": self._train, "running": self._running}
        results = run.get(self.mode, self._backward)()
        each = np.ones((1, self.C, *[1] * (len(self.shape) - 2)))
        return {
            name: self._whole(value) if name in TENSORS else (value * each).reshape(-1)
            for name, value in zip(MODES[self.mode].outputs, results, strict=True)
        }

    def _normalise(self) -> list[Any]:
        hook, pick = self.hook, self._pick
        std = hook("std", np.sqrt(hook("var + eps", self["var"] + self["eps"])))
        inv_std = hook("inv_std", 1 / std)
        x_hat = hook("x_hat", hook("centred", self["x"] - pick(self["mean"])) * pick(inv_std))
        y = hook("y", hook("scaled", x_hat * pick(self["scale"])) + pick(self["bias"]))
        return [fuse(y, hook("fused", fused_steps(self.inputs)), self.values.get("residual"))]

    def _train(self) -> list[Any]:
        self._moments()
        return self._normalise() + [self.hook(f"returned {k}", self[k]) for k in ("mean", "var", "inv_std")]

    def _moments(self, bessel: float = 1) -> None:
        hook, x = self.hook, self["x"]
        count = hook("count", np.float64(math.prod(self.shape[axis] for axis in self["axes"])))
        mean = hook("mean", self._sum(x, "mean") / hook("mean count", count))
        squares = hook("squares", np.square(x - hook("var centre", mean)))
        hook("var", self._sum(squares, "var") / hook("var count", count / bessel))
        for name in ("mean", "var"):  # a fault here leaves the variance's own mean intact
            self.values[name] = hook(f"final {name}", self[name])

    def _running(self) -> list[Any]:
        hook = self.hook
        old, unbiased = CONVENTIONS[self.convention]
        weight = hook("weight", 1 - self["momentum"] if old else self["momentum"])
        self._moments(self.n / max(self.n - 1, 1) if unbiased else 1)
        results = []
        for name in ("mean", "var"):
            share = hook(f"{name} weight", weight)
            kept = hook(f"{name} kept", 1 - share) * self[f"running_{name}"]
            results.append(hook(f"new_{name}", kept + share * self[name]))
        return results

    def _backward(self) -> list[Any]:
        hook, pick, dy = self.hook, self._pick, self["dy"]
        x_hat = hook("x_hat", hook("centred", self["x"] - pick(self["mean"])) * pick(self["inv_std"]))
        dbias, dscale = (
            hook("sum(dy)", self._sum(dy, "mean")),
            hook("sum(dy * x_hat)", self._sum(dy * x_hat, "var")),
        )
        inside = hook("direct term", dy)
        if hook("training", self.mode == "backward"):
            count = hook("count", np.float64(math.prod(self.shape[axis] for axis in self["axes"])))
            inside = inside - hook("mean term", pick(dbias) / count)
            inside = inside - hook("variance term", x_hat * pick(dscale) / count)
        dx = hook("dx", inside * pick(hook("factor", self["scale"] * self["inv_std"])))
        rest = tuple(axis for axis in range(len(self.shape)) if axis != 1)
        return [
            dx,
            *(
                hook(k, np.sum(v * np.ones_like(self["mean"]), rest, keepdims=True))
                for k, v in (("dscale", dscale), ("dbias", dbias))
            ),
        ]

    def _sum(self, a: Array, which: str) -> Array:
        weights = self.hook(f"{which} weights", self.hook("weights", None))
        return self._whole(a if weights is None else a * weights).sum(self["axes"], keepdims=True)

    def _whole(self, a: Any) -> Array:
        return a if np.shape(a) == self.shape else np.broadcast_to(a, self.shape)

    def _pick(self, per_channel: Any) -> Any:
        index = self["channel"]
        return per_channel if index is None else np.reshape(per_channel, self.C)[index]

    def _widen(self, name: str, value: Any) -> Any:
        if name in ("eps", "momentum", "relu"):
            return np.float64(value)
        if name in TENSORS:
            return np.asarray(value, np.float64)
        values = np.full(self.C, float(name == "scale")) if value is None else value.astype(np.float64)
        return values.reshape(1, -1, *[1] * (len(self.shape) - 2))
