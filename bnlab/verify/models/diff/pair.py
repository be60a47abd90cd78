"""A value of each side, with the steps that made them from the same inputs: one layer of a comparison."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bnlab.dtypes import Array, DType
from bnlab.peers.any_engine import Unavailable
from bnlab.verify.models.diff import rounding
from bnlab.verify.models.diff.epsilon import other_eps
from bnlab.verify.models.diff.layouts import Layout
from bnlab.verify.models.diff.steps import AFFINE, HEAVY, MOVES, Side, Step, Values, is_float
from bnlab.verify.models.diff.walk import Walk
from bnlab.verify.tolerance import for_models

# These compute no transcendental function, so they err only in proportion to their terms.
_EXACT = AFFINE | HEAVY | MOVES | {"Clip", "Concat", "LeakyRelu", "Pad", "Relu"}


@dataclass(frozen=True, eq=False)
class Part:
    """One side of a layer. `values` holds the inputs and outputs of its steps."""

    side: Side
    steps: list[Step]
    values: Values
    output: str
    before: Step | None  # the step that made its input
    partners: dict[str, int]  # the number of the pair that each of its paired inputs is in

    @classmethod
    def of(cls, walk: Walk, output: str) -> "Part":
        steps = walk.stretch(output)
        names = [*(name for step in steps for name in (*step.inputs, *step.outputs)), output]
        values = {name: walk.values[name] for name in names}
        partners = {name: walk.paired[name] for name in names if name in walk.paired}
        return cls(walk.side, steps, values, output, walk.producer.get(names[0]), partners)

    @property
    def y(self) -> Array:
        return self.values[self.output]

    @property
    def inputs(self) -> Values:
        made = {name for step in self.steps for name in step.outputs}
        return {name: value for name, value in self.values.items() if name not in made}

    @cached_property
    def work(self) -> list[Step]:
        """The steps that compute, and don't only move data or work out a shape."""
        return [s for s in self.steps if s.op not in MOVES and is_float(self.values[s.outputs[0]])]

    @property
    def heavy(self) -> list[Step]:
        return [step for step in self.steps if step.op in HEAVY]

    @property
    def main(self) -> Step | None:
        """The step that the layer is named after."""
        return next(iter([*self.heavy[-1:], *self.work[-1:], *self.steps[-1:]]), self.before)

    def find(self, *ops: str) -> Step | None:
        return next((step for step in reversed(self.steps) if step.op in ops), None)


@dataclass(frozen=True, eq=False)
class Pair:
    reference: Part
    suspect: Part
    layout: Layout

    @cached_property
    def dtype(self) -> DType:
        parts = self.reference, self.suspect
        values = (value for part in parts for value in part.values.values())
        return rounding.dtype_of(self.reference.side.stored | self.suspect.side.stored, *values)

    @cached_property
    def actual(self) -> Array:
        """The suspect's result, in the reference's layout."""
        return self.layout.to_reference(self.suspect.y)

    @cached_property
    def scale(self) -> Array:
        return rounding.channel_scale(self.reference.y)

    @cached_property
    def errors(self) -> Array:
        if self.actual.shape != self.reference.y.shape:
            return np.full(self.scale.shape, np.inf)
        return rounding.channel_rms(self.actual, self.reference.y)

    @cached_property
    def allowed(self) -> Array:
        """For each channel. The steps' sensitivity costs a run, so it is measured only if it can matter."""
        bound = self.bound(self.scale)
        if (self.errors <= bound).all() or np.isinf(self.errors).all() or not is_float(self.actual):
            return bound
        return np.asarray(bound + self.noise)

    @property
    def ok(self) -> bool:
        return self.is_close and self.other_eps is None

    @property
    def is_close(self) -> bool:
        return bool((self.errors <= self.allowed).all())

    @cached_property
    def other_eps(self) -> tuple[Part, Step, float] | None:
        """A side's BatchNorm, and the eps that the other side applies in its place."""
        for mine, theirs in (self.reference, self.suspect), (self.suspect, self.reference):
            if found := other_eps(mine.steps, theirs.steps):
                return mine, *found
        return None

    def after(self, earlier: "Pair") -> "Pair":
        """Without an earlier layer's steps. Running those again would take their fault for rounding."""
        reference, suspect = (
            replace(part, steps=[step for step in part.steps if step not in gone.steps])
            for part, gone in ((self.reference, earlier.reference), (self.suspect, earlier.suspect))
        )
        return Pair(reference, suspect, self.layout)

    def bound(self, scale: Array) -> Array:
        if not is_float(self.actual):
            return np.zeros(scale.shape)
        curved = any(step.op not in _EXACT for step in (*self.reference.work, *self.suspect.work))
        return for_models.layer_bound(self.dtype, scale, curved)

    @cached_property
    def noise(self) -> Any:
        """What rounding may add to each channel where terms cancel, from the side with more steps."""
        part = max(self.reference, self.suspect, key=lambda part: len(part.work))
        if self.actual.shape != self.reference.y.shape:
            return 0.0
        view = self.layout.to_reference if part is self.suspect else np.asarray
        try:
            moved = rounding.sensitivity(part.steps, part.inputs, {part.output: part.y}, self.dtype, view)
        except Unavailable:
            return 0.0
        return for_models.LAYER_SENSITIVITY_FACTOR * moved[part.output]
