"""Someone's outputs for some inputs, set beside the right ones and beside wrong formulas."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bnlab.verify import tolerance
from bnlab.verify.comparing import patterns
from bnlab.verify.comparing.difference import Array, Difference, measure
from bnlab.verify.diagnosis.formula import Fault, evaluate
from bnlab.verify.suite import modes
from bnlab.verify.suite.modes import Inputs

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
    coarseness: float = 1.0  # multiplies the tolerance

    @property
    def size(self) -> int:
        return self.inputs["x"].size

    @cached_property
    def expected(self) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            return modes.expected(self.mode, self.inputs, self.convention)

    @cached_property
    def allowed(self) -> dict[str, Array]:
        bounds = tolerance.allowed(self.mode, self.inputs, self.convention, drift=self.drift)
        return bounds if self.coarseness == 1 else {name: self.coarseness * b for name, b in bounds.items()}

    @cached_property
    @np.errstate(all="ignore")
    def differences(self) -> list[Difference]:
        guess = self.predict(self.assumed) if self.assumed else None
        found = []
        for name, actual in self.outputs.items():
            expected, allowed = self.expected[name], self.allowed[name]
            if guess and actual.shape == expected.shape == guess[name].shape:
                # Where a fault takes values far out of range, the code's own arithmetic may overflow.
                tame = 1e6 * _peak(expected).max(initial=0)
                known = (np.abs(guess[name]) <= tame) & np.isfinite(guess[name].astype(actual.dtype))
                allowed = np.where(known, self._slack(name, guess[name], loose=True), 1)
                # A fault that is a rounding step may round the other way in a few elements.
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
                if not self.only_wrong and self._is_far(name, actual, guess[name]):
                    return False
                close = np.abs(actual - guess[name]) <= self._slack(name, guess[name], loose)
                overflows = ~np.isfinite(guess[name].astype(self.outputs[name].dtype))
                close = np.where(overflows, ~np.isfinite(actual), close)
                close |= patterns.is_poison(self.outputs[name])  # unwritten elements are a separate fault
                if not (close[difference.mask] if self.only_wrong else close).all():
                    return False
        return True

    def effect(self, fault: Fault, beside: Faults) -> float:
        """How far a fault moves the outputs, as a share of their size. 0 if that would hardly be seen."""
        with_it, without = (self.predict((*self.assumed, *beside, *more)) for more in ([fault], []))
        if with_it is None or without is None:
            return 0.0
        shares = [0.0]
        with np.errstate(all="ignore"):
            for name in self.outputs:
                a, b = with_it[name], without[name]
                if a.shape != b.shape or (np.isfinite(a) != np.isfinite(b)).any():
                    return np.inf
                if (np.abs(a - b) > 2 * self._slack(name, b, loose=False)).any():
                    shares.append(_peak(a - b).max() / _peak(b).max())
        return max(shares)

    def residual(self, faults: Faults) -> Array | None:
        """(outputs - the faulty formula) / tolerance, as one vector."""
        guess = self.predict((*self.assumed, *faults))
        if guess is None or any(guess[name].shape != a.shape for name, a in self.outputs.items()):
            return None
        with np.errstate(all="ignore"):
            parts = [((a - guess[name]) / self.allowed[name]).reshape(-1) for name, a in self.outputs.items()]
        return np.concatenate(parts)

    def _is_far(self, name: str, actual: Array, guess: Array) -> bool:
        """A cheap early rejection: is the guess further off than any slack could allow?"""
        change = np.abs(guess - self.expected[name]).max(initial=0)
        return bool(
            np.inf
            > np.abs(actual - guess).max(initial=0)
            > 4 * self.allowed[name].max(initial=0) + change / 8
            and change < 6e4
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
