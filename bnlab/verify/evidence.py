"""Someone's outputs for some inputs, set beside the right ones and beside wrong formulas."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bnlab.verify import modes, tolerance, traits
from bnlab.verify.difference import Array, Difference, measure
from bnlab.verify.formula import Fault, evaluate
from bnlab.verify.modes import Inputs

Faults = tuple[Fault, ...]
DRIFT = (
    "long sums drift: the error is within the worst that rounding allows, but pairwise or wider sums "
    "would do better"
)


@dataclass(eq=False)
class Evidence:
    """With `assumed` faults, only what they leave unexplained counts as wrong.

    With `only_wrong`, a formula need explain only the wrong elements.
    """

    mode: str
    inputs: Inputs
    outputs: dict[str, Array]
    convention: str = "pytorch"
    assumed: Faults = ()
    only_wrong: bool = False
    drift: bool = False

    @property
    def size(self) -> int:
        return self.inputs["x"].size

    @cached_property
    def expected(self) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            return modes.expected(self.mode, self.inputs, self.convention)

    @cached_property
    def allowed(self) -> dict[str, Array]:
        return tolerance.allowed(self.mode, self.inputs, self.convention, drift=self.drift)

    @cached_property
    def differences(self) -> list[Difference]:
        guess = self.predict(self.assumed) if self.assumed else None
        found = []
        for name, actual in self.outputs.items():
            expected, allowed = self.expected[name], self.allowed[name]
            if guess and actual.shape == expected.shape == guess[name].shape:
                known = np.isfinite(guess[name])
                allowed = np.where(known, self._slack(name, guess[name], loose=True), 1)
                # A small fault may be a rounding, which falls the other way now and then.
                change = _peak(guess[name] - expected)
                allowed += np.where(change < _peak(expected) / 64, 3 * change, 0)
                actual, expected = np.where(known, actual, 0), np.where(known, guess[name], 0)
            found.append(measure(name, actual, expected, allowed))
        return found

    @property
    def wrong(self) -> list[Difference]:
        return [difference for difference in self.differences if not difference.ok]

    @property
    def has_numbers(self) -> bool:
        return any(np.isfinite(self.outputs[d.name][d.mask].astype(np.float64)).any() for d in self.wrong)

    def forgiving_drift(self) -> "Evidence":
        """The same with the worst-case bound on long sums, if that is all it takes to pass."""
        if (
            self.mode == "inference"
            or not self.wrong
            or modes.count_of(self.inputs["x"].shape) <= tolerance.LONG
        ):
            return self
        forgiving = replace(self, drift=True)
        return self if forgiving.wrong else forgiving

    def about(self, name: str) -> "Evidence":
        return replace(self, outputs={name: self.outputs[name]})

    def wrong_part(self) -> "Evidence":
        return replace(self, only_wrong=True)

    def predict(self, faults: Faults) -> dict[str, Array] | None:
        return evaluate(self.mode, self.inputs, self.convention, faults)

    def explained_by(self, faults: Faults, loose: bool = False) -> bool:
        """Would the formula with these faults give these outputs, NaN included?"""
        guess = self.predict((*self.assumed, *faults))
        if guess is None:
            return False
        with np.errstate(all="ignore"):
            for difference in self.differences:
                name = difference.name
                actual = self.outputs[name].astype(np.float64)
                if actual.shape != guess[name].shape:
                    return False
                close = np.abs(actual - guess[name]) <= self._slack(name, guess[name], loose)
                overflows = ~np.isfinite(guess[name].astype(self.outputs[name].dtype))
                close = np.where(overflows, ~np.isfinite(actual), close)
                close |= traits.is_poison(self.outputs[name])  # never written: another fault's doing
                if not (close[difference.mask] if self.only_wrong else close).all():
                    return False
        return True

    def residual(self, faults: Faults) -> Array | None:
        """(outputs - the faulty formula) / tolerance, as one vector."""
        guess = self.predict((*self.assumed, *faults))
        if guess is None or any(guess[name].shape != a.shape for name, a in self.outputs.items()):
            return None
        with np.errstate(all="ignore"):
            parts = [((a - guess[name]) / self.allowed[name]).reshape(-1) for name, a in self.outputs.items()]
        return np.concatenate(parts)

    def cancellation_explains(self) -> bool:
        """Is the error no more than E[x^2] - E[x]^2 can make? Where that may go negative, so is NaN."""
        bounds = tolerance.allowed(self.mode, self.inputs, self.convention, one_pass=True)
        with np.errstate(all="ignore"):
            return all(
                ((np.abs(actual - self.expected[name]) <= bounds[name]) | ~(bounds[name] < 1e100)).all()
                for name, actual in self.outputs.items()
            )

    def _slack(self, name: str, guess: Array, loose: bool) -> Array:
        """The tolerance, grown with the wrong values, plus a small share of what the fault changes."""
        with np.errstate(all="ignore"):
            change = _peak(guess - self.expected[name])
            stored = 4 * tolerance.roundoff(self.inputs["x"].dtype)
            if loose:
                return 4 * self.allowed[name] + (0.05 + stored) * change
            return self.allowed[name] + (1e-3 + stored) * change


def _peak(a: Array) -> Array:
    """The largest finite magnitude in each channel."""
    axes = (0, *range(2, a.ndim)) if a.ndim > 1 else ()
    return np.abs(np.where(np.isfinite(a), a, 0)).max(axis=axes, keepdims=True, initial=0)
