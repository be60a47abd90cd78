"""An experiment on a wrong layer: change one side, and see whether it then gives the other side's values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bnlab.dtypes import Array
from bnlab.peers.any_engine import Unavailable
from bnlab.verify.models.diff import rounding
from bnlab.verify.models.diff.pair import Pair, Part
from bnlab.verify.models.diff.steps import Step, Values, is_float, run
from bnlab.verify.tolerance import for_models

AGAIN = "Export or convert the model again."


@dataclass(frozen=True)
class Cause:
    """`steps` are those at fault, of either side. The layer is named after them."""

    kind: str
    text: str
    steps: tuple[Step | None, ...] = ()
    remedy: str = AGAIN


Causes = Iterator[Cause]


@dataclass(frozen=True, eq=False)
class Trial:
    """`mine` is the part that is changed, and `theirs` the one whose values it must reproduce."""

    pair: Pair
    mine: Part
    theirs: Part

    @property
    def me(self) -> str:
        return self.mine.side.label

    @property
    def them(self) -> str:
        return self.theirs.side.label

    @cached_property
    def target(self) -> Array:
        """Their values, in my layout."""
        layout = self.pair.layout
        return (layout.to_reference if self.mine is self.pair.reference else layout.to_suspect)(self.theirs.y)

    def twins(self) -> Iterator[tuple[Step, Step]]:
        """The steps of the same operator on both sides, where each side has one."""
        for step in self.mine.steps:
            mine, theirs = ([s for s in part.steps if s.op == step.op] for part in (self.mine, self.theirs))
            if len(mine) == len(theirs):
                yield step, theirs[mine.index(step)]

    def result(
        self,
        steps: Mapping[Step, Step] | None = None,
        inputs: Values | None = None,
        disturb: Callable[[Any], Any] = lambda x: x,
    ) -> Array | None:
        """My result with these steps and inputs in place of my own. None if it can't run so."""
        changed = [(steps or {}).get(step, step) for step in self.mine.steps]
        try:
            return run(changed, self.mine.inputs | (inputs or {}), [self.mine.output], disturb)[
                self.mine.output
            ]
        except Unavailable:
            return None

    def reproduces(self, y: Array | None) -> bool:
        """Whether y is their values, as nearly as rounding allows, and much more nearly than mine are."""
        if y is None or y.shape != self.target.shape:
            return False
        left = rounding.worst(rounding.channel_rms(self._view(y), self._view(self.target)), self._allowed)
        before = rounding.worst(self.pair.errors, self._allowed) if self.pair.layout.fits else np.inf
        return left <= min(1, for_models.CAUSE_REMAINDER * before) and self._is_informative

    def agree(self, a: Array, b: Array) -> bool:
        """Whether two values on the way to the results are the same, but for rounding."""
        allowed = for_models.CAUSE_FACTOR * self.pair.bound(rounding.channel_scale(a))
        return a.shape == b.shape and bool((rounding.channel_rms(a, b) <= allowed).all())

    def works(self, step: Step, changes: Mapping[Any, Any]) -> bool:
        return self.reproduces(self.result({step: step.changed(changes)}))

    def needed(self, step: Step, changes: dict[Any, Any]) -> dict[Any, Any]:
        """The fewest of these changes that reproduce their values; none if all together don't."""
        if not changes or not self.works(step, changes):
            return {}
        for key in list(changes):
            fewer = {other: value for other, value in changes.items() if other != key}
            if fewer and self.works(step, fewer):
                changes = fewer
        return changes

    def _view(self, y: Array) -> Array:
        return y if self.mine is self.pair.reference else self.pair.layout.to_reference(y)

    @cached_property
    def _is_informative(self) -> bool:
        """Almost any mistake can make nothing but NaN."""
        return bool(np.isfinite(self.target).any())

    @cached_property
    def _allowed(self) -> Array:
        scale = rounding.channel_scale(self._view(self.target))
        allowed = self.pair.bound(scale)
        if self.pair.layout.fits and scale.shape == self.pair.scale.shape:
            allowed = allowed + self.pair.noise * np.maximum(1, scale / self.pair.scale)
        return np.asarray(for_models.CAUSE_FACTOR * allowed)


def shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.astype(float if is_float(value) else int).tolist()
    if isinstance(value, list):
        return f"({', '.join(map(shown, value))})"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "not set" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
