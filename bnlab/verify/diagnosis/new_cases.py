"""Cases that no diagnosis has seen yet, made by changing one thing or two in a case that fails."""

import math
import random
from collections.abc import Iterator, Sequence

import numpy as np

from bnlab.verify.cases import Case
from bnlab.verify.diagnosis.shrink import SHORT_SUM, reshaped
from bnlab.verify.suite import data
from bnlab.verify.suite.entries import Entry, fit, values

_OPTIONS = ("dtype", "layout", "dy_layout", "absent", "opset")


class NewCases:
    """Makes cases within the suite's ranks, options and kinds of data, at sizes that right code accepts."""

    def __init__(self, entries: Sequence[Entry], budget: int) -> None:
        self.plain, self.budget = entries[0].case, budget
        given = entries[0].group == "given"
        self.ranks = sorted({len(e.case.shape) for e in entries if e.group in ("ranks", "given")})
        self.suite = [e.case for e in (values(self.plain, self.ranks) if given else entries) if e.required]
        self.random = random.Random(self.plain.seed)

    def reseeded(self, case: Case) -> Case:
        return case.but(seed=self.random.randrange(2, 1 << 20))

    def values(self, case: Case) -> Iterator[Case]:
        """Other values at the same shape: of its kind, of every kind, and with eps near the variance."""
        yield from (self.reseeded(case) for _ in range(4))
        yield from self.milder(case)
        for other in self._kinds(case):
            if other.magnitude == 1 or (other.data, other.magnitude > 1) == (case.data, case.magnitude > 1):
                yield self.reseeded(other)
        if case.mode in ("inference", "train"):
            for kind in ("plain", "small variance", "tiny variance")[: 2 if "16" in case.dtype else 3]:
                var = data.extent("scaled x", kind, 1)[0] ** 2
                for share in (0.03, 0.7, 20):
                    yield self.reseeded(case.but(data=kind, magnitude=1.0, eps=float(f"{var * share:.1g}")))

    def milder(self, case: Case) -> list[Case]:
        """Powers of ten on the way to an extreme magnitude, where a threshold must lie."""
        if case.data not in data.STRETCHED:
            return []
        powers = np.linspace(0, math.log10(case.magnitude), 32).round()
        return [self.reseeded(case.but(magnitude=float(f"1e{k:.0f}"))) for k in np.unique(powers)]

    def edges(self, case: Case, numbers: Sequence[int]) -> list[Case]:
        """Boundary shapes: an axis, or a product of axes, equals each number or just exceeds it."""
        found = []
        for number in numbers:
            for axis, size in enumerate(case.shape):
                if size > 2 and case.size:
                    rests = {1, case.size // size, max(case.count // size, 1)}
                    found += [_along(case, axis, number // rest + d) for rest in rests for d in (0, 1)]
                    found += [_along(case, axis, k * number) for k in (2, 3, 4) if size == number + 1]
        return self._usable(found, case)

    def near(self, examples: Sequence[Case], numbers: Sequence[int], count: int) -> list[Case]:
        if not examples[0].size:
            return self._empty(examples[0])
        found = []
        for _ in range(count):
            case = self.random.choice([examples[0], self.random.choice(examples)])
            for _ in range(self.random.choice((1, 1, 2))):
                case = self._changed(case, numbers)
            found.append(case)
        return self._usable(found, max(examples, key=lambda case: case.size))

    def _empty(self, case: Case) -> list[Case]:
        return [
            case.but(shape=fit((n, c, 2, 3), [rank]))
            for n, c in ((0, 3), (0, 4), (2, 3))
            for rank in self.ranks
        ]

    def _changed(self, case: Case, numbers: Sequence[int]) -> Case:
        pick, luck = self.random.choice, self.random.random()
        if luck < 0.1:
            return pick(self._kinds(case))
        if luck < 0.15:
            other = pick(self.suite)
            return case.but(**{option: getattr(other, option) for option in _OPTIONS})
        if luck < 0.22:
            return reshaped(case, fit(case.shape, [pick(self.ranks)]))
        if luck < 0.3:
            return reshaped(case, self.random.sample(case.shape, len(case.shape)))
        if luck < 0.5 and case.data in data.STRETCHED:
            power = round(math.log10(case.magnitude) * self.random.uniform(0.3, 1))
            return case.but(magnitude=float(f"1e{power}"))
        axis = pick([*range(len(case.shape)), case.shape.index(max(case.shape))])
        size = case.shape[axis]
        step = pick([1, 1, 2 ** self.random.randrange(size.bit_length() + 2), pick([1, *numbers]) or 1])
        return _along(case, axis, step * self.random.randint(1, max((3 * size + 6) // step, 2)))

    def _kinds(self, case: Case) -> list[Case]:
        kinds = {(c.data, c.eps, c.momentum, c.magnitude) for c in self.suite if c.dtype == case.dtype}
        return [
            case.but(data=kind, eps=eps, momentum=momentum, magnitude=magnitude)
            for kind, eps, momentum, magnitude in sorted(kinds, key=lambda k: (k[0] != "plain", k))
            if kind not in ("periodic", "exact offset") and (kind != "offset" or case.count <= SHORT_SUM)
        ] or [case]

    def _usable(self, cases: Sequence[Case], example: Case) -> list[Case]:
        if not example.spatial or example.data == "periodic":
            return []
        # A launch past the budget is judged with no run, so it costs nothing.
        most = min(self.budget, max(4096, 4 * example.size)) if example.size <= self.budget else math.inf
        least = min(example.count, 1 if example.mode in ("inference", "backward_eval") else 2)
        return [
            self.reseeded(case)
            for case in dict.fromkeys(cases)
            if 0 < case.size <= most
            and case.count >= least
            and (case.data not in data.FAR or case.count <= max(SHORT_SUM, example.count))
        ]


def _along(case: Case, axis: int, size: int) -> Case:
    return reshaped(case, (*case.shape[:axis], max(size, 1), *case.shape[axis + 1 :]))
