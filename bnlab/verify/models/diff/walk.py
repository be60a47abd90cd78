"""One side's way through its steps, a little ahead of the values that have found a partner.

A step is open once it has run, and settled once a value after it is paired. A value is dropped when all
its readers are settled, so memory follows the graph's width and not its depth.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from bnlab.peers.any_engine import Unavailable
from bnlab.verify.models.diff.steps import AFFINE, HEAVY, MOVES, Side, Step, Values, is_float

_LIGHT = 1 / 16  # the depth of a step that is not heavy


class Walk:
    """With `shadowed`, `free` holds the values that the side gets when nothing is put right for it."""

    def __init__(self, side: Side, shadowed: bool) -> None:
        self.side = side
        self.values: Values = dict(side.feeds)
        self.free: Values | None = dict(side.feeds) if shadowed else None
        self.order = {step: index for index, step in enumerate(side.steps)}
        self.producer = {name: step for step in side.steps for name in step.outputs}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in side.steps:
            for name in step.inputs:
                self.readers[name].append(step)
        self.open: set[Step] = set()
        self.settled: set[Step] = set()
        self.failed: dict[Step, Unavailable] = {}
        self.paired = dict.fromkeys(side.feeds, -1)  # the number of each value's pair
        # The pairs that each settled value comes from. A pair is its own root; the inputs count as one.
        self._roots = {name: frozenset([-1]) for name in side.feeds}
        self._sources = [step for step in side.steps if not step.inputs]

    def advance(self, horizon: int) -> bool:
        """Run the next step that has at most `horizon` heavy ones between it and paired values."""
        depths = self._depths()
        waiting = {*self._sources, *(step for name in self.values for step in self.readers[name])}
        for step in self._sorted(waiting):
            if step in self.settled or step in self.open or step in self.failed:
                continue
            if all(name in self.values for name in step.inputs) and self._depth(step, depths) < horizon + 1:
                try:
                    self.values |= step(self.values)
                    self.open.add(step)
                except Unavailable as error:
                    self.failed[step] = error
                return True
        return False

    def unpaired(self) -> list[str]:
        names = (
            name for name, y in self.values.items() if name not in self.paired and is_float(y) and y.size
        )
        return sorted(names, key=self.position)

    def position(self, name: str) -> int:
        return self.order[self.producer[name]] if name in self.producer else -1

    def stretch(self, name: str) -> list[Step]:
        """The open steps that lead to a value."""
        found, pending = set(), [name]
        while pending:
            if (step := self.producer.get(pending.pop())) in self.open and step not in found:
                found.add(step)
                pending += step.inputs
        return self._sorted(found)

    def roots(self, name: str) -> frozenset[int]:
        if name in self._roots:
            return self._roots[name]
        steps = self.stretch(name)
        sources = (source for step in steps for source in step.inputs if is_float(self.values[source]))
        return frozenset().union(*(self._roots.get(source, ()) for source in sources))

    def is_midway(self, name: str) -> bool:
        """Whether only a step that a converter could fold into the one before it reads this value."""
        readers = self.readers[name]
        if len(readers) != 1 or len(readers[0].inputs) != 1 or name in self.side.outputs.values():
            return False
        step = readers[0]
        return step.op in AFFINE or (step.op in MOVES and self.is_midway(step.outputs[0]))

    def after(self, name: str) -> list[Step]:
        """The open steps that depend on a value."""
        names, steps = {name}, []
        for step in self._sorted(self.open):
            if names.intersection(step.inputs):
                names.update(step.outputs)
                steps.append(step)
        return steps

    def overwrite(self, name: str, value: object) -> None:
        """Set a value, and forget all that came of the old one."""
        for step in self.after(name):
            self.open.remove(step)
            for output in step.outputs:
                del self.values[output]
        self.values[name] = value
        self.failed = {step: error for step, error in self.failed.items() if self._still_fails(step, name)}

    def settle(self, name: str, pair: int) -> None:
        steps = self.stretch(name)
        self._roots |= {output: self.roots(output) for step in steps for output in step.outputs}
        self._roots[name] = frozenset([pair])
        self.paired[name] = pair
        for step in steps:
            if self.free is not None:
                with suppress(Unavailable):  # a wrong layer may have changed a shape
                    self.free |= step(self.free)
            step.session = None
        self.open.difference_update(steps)
        self.settled.update(steps)

    def drop_unused(self) -> None:
        for name in self.values.keys() - self.side.outputs.values():
            if self.settled.issuperset(self.readers[name]) and self.producer.get(name) not in self.open:
                del self.values[name]
                (self.free or {}).pop(name, None)

    def rest(self) -> list[Step]:
        return [step for step in self.side.steps if step not in self.settled]

    def _still_fails(self, step: Step, changed: str) -> bool:
        return changed not in step.inputs and all(name in self.values for name in step.inputs)

    def _depths(self) -> dict[str, float]:
        depths: dict[str, float] = {}
        for step in self._sorted(self.open):
            depths |= dict.fromkeys(step.outputs, self._depth(step, depths))
        return depths

    def _depth(self, step: Step, depths: dict[str, float]) -> float:
        before = max((depths.get(name, 0) for name in step.inputs), default=0)
        if not any(is_float(self.values[name]) for name in step.inputs):
            return before  # arithmetic on shapes
        return before + (1 if step.op in HEAVY else _LIGHT)

    def _sorted(self, steps: Iterable[Step]) -> list[Step]:
        return sorted(steps, key=self.order.__getitem__)
