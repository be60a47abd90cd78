"""What a diagnosis may claim, and the new cases that each claim must survive before it is stated."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from bnlab.dtypes import DType
from bnlab.verify.cases import Case
from bnlab.verify.diagnosis import cancellation
from bnlab.verify.diagnosis.conditions import Predicate
from bnlab.verify.diagnosis.evidence import Faults
from bnlab.verify.diagnosis.new_cases import NewCases
from bnlab.verify.suite import data
from bnlab.verify.suite.runner import Runner

_ROUNDS = 8
_MAX_ELEMENTS = 1 << 19  # elements run against one claim, beyond its first few cases


class Claim(Protocol):
    def challenges(self, new_cases: NewCases) -> Iterable[Case]:
        """New cases that could refute the claim, the most informative first."""

    def holds_on(self, runner: Runner, cases: Sequence[Case]) -> bool:
        """Does the claim predict the results of these cases?"""


C = TypeVar("C", bound=Claim)


def first_unrefuted(propose: Callable[[], C | None], runner: Runner, new_cases: NewCases) -> C | None:
    """The first proposal that new cases fail to refute. Each one sees the cases run so far."""
    for _ in range(_ROUNDS):
        if runner.exhausted or (claim := propose()) is None:
            break
        cases: list[Case] = []
        work = 0
        for case in dict.fromkeys(claim.challenges(new_cases)):
            if runner.exhausted or (work > _MAX_ELEMENTS and len(cases) >= 5):
                break
            runner.symptoms(case)
            cases.append(case)
            work += case.size * (case.size <= runner.budget)
        if not runner.exhausted and claim.holds_on(runner, cases):
            return claim
    return None


@dataclass
class Condition:
    """The predicate is necessary or sufficient for failure. `find` fits one to the cases run so far."""

    predicate: Predicate
    examples: Sequence[Case]
    find: Callable[[], Predicate | None]

    def challenges(self, new_cases: NewCases) -> Iterator[Case]:
        holds = self.predicate.holds
        numbers = [int(k) for k in re.findall(r"[>%=<] (\d+)", self.predicate.text)]
        yield from new_cases.edges(self.examples[0], numbers)
        yield from new_cases.milder(max(self.examples, key=lambda case: case.size))
        pool = new_cases.near(self.examples, numbers, 240)
        inside = {case: holds(case) for case in pool}
        disputed = (
            next((c for c in pool if rival.holds(c) != inside[c]), None) for rival in self.predicate.rivals
        )
        yield from list(dict.fromkeys(filter(None, disputed)))[:16]
        sides = ([case for case in pool[::-1] if inside[case] == side][:10] for side in (True, False))
        yield from filter(None, itertools.chain(*itertools.zip_longest(*sides)))

    def holds_on(self, runner: Runner, cases: Sequence[Case]) -> bool:
        return self.find() == self.predicate


@dataclass
class WrongFormula:
    """These faults reproduce the outputs of `example`, and of every case (that satisfies `within`).

    `output` limits the claim to one output. With `only_failures`, a passing case does not refute it.
    """

    faults: Faults
    example: Case
    within: Predicate | None = None
    output: str | None = None
    only_failures: bool = False
    against: list[Case] = field(default_factory=list)

    def challenges(self, new_cases: NewCases) -> Iterator[Case]:
        cases = [*new_cases.values(self.example), *new_cases.near([self.example], [], 12)]
        return (case for case in cases if not self.within or self.within.holds(case))

    def holds_on(self, runner: Runner, cases: Sequence[Case]) -> bool:
        """A second fault may affect some cases. So the formula need only fit ordinary values, the values
        on which it has the most effect, and every case that passes.
        """
        seen = {
            case: e.about(self.output) if self.output else e for case in cases if (e := runner.evidence(case))
        }
        seen = {case: e for case, e in seen.items() if e.wrong or not self.only_failures}
        fits = {case: e.explained_by(self.faults) for case, e in seen.items()}
        self.against = [
            c for c, e in seen.items() if not e.wrong and not e.explained_by(self.faults, loose=True)
        ]
        alike = [case for case in seen if case.shape == self.example.shape]
        ordinary = [c for c in alike if c.data in ("plain", "exact") and c.eps == Case.eps]
        # Refute a formula that fits only special shapes, such as those with an axis of 1.
        shapes = [c for c, e in seen.items() if c not in alike and e.wrong and c.data in ("plain", "exact")]
        if sum(not fits[case] for case in shapes) > max(len(shapes) / 2, 2):
            self.against += [case for case in shapes if not fits[case]]
        holds = not self.against
        for fault in self.faults:
            others = tuple(other for other in self.faults if other is not fault)
            effect = {case: seen[case].effect(fault, others) for case in alike}
            usual = np.median([effect[case] for case in ordinary] or [0])
            # A fault that amplifies the values amplifies their rounding errors too, so skip huge effects.
            most = np.inf if self.example.data in data.STRETCHED else 1e4
            tests = [c for c in alike if (effect[c] > 0 if c in ordinary else 10 * usual < effect[c] <= most)]
            missed = [case for case in tests if not fits[case]]
            self.against += missed
            shown = sum(fits[case] for case in alike if effect[case])
            # Rounding may spoil a few fits. A threshold at an extreme magnitude is sharp, so allow fewer.
            lucky = len(tests) / (12 if self.example.data in data.STRETCHED else 6)
            holds &= len(missed) <= lucky and shown >= max(min(3, len(alike) / 2), 1)
        return holds


@dataclass
class Cancellation:
    """The variance is E[x^2] - E[x]^2 in `dtype`: then its error grows with the mean, as rounding allows."""

    dtype: DType
    example: Case

    def challenges(self, new_cases: NewCases) -> Iterator[Case]:
        ratio = data.OFFSETS[self.dtype.name] / data.OFFSETS[self.example.dtype]
        for share in (
            0.001,
            0.01,
            0.03,
            0.1,
            0.3,
            0.6,
            0.9,
            1,
            1,
            1.5 if self.example.data == "offset" else 1,
        ):
            yield new_cases.reseeded(self.example.but(magnitude=share * ratio * self.example.magnitude))

    def holds_on(self, runner: Runner, cases: Sequence[Case]) -> bool:
        seen = [evidence for case in cases if (evidence := runner.evidence(case))]
        return all(cancellation.within(e, self.dtype) for e in seen) and cancellation.shows(seen, self.dtype)


@dataclass
class Pattern:
    """Words for where and how the values are wrong. `describe` finds them from new cases and the old."""

    words: tuple[str, bool]
    examples: Sequence[Case]
    describe: Callable[[Sequence[Case]], tuple[str, bool]]

    def challenges(self, new_cases: NewCases) -> list[Case]:
        numbers = [int(k) for k in re.findall(r"\d+", self.words[0])]
        return new_cases.near(self.examples, numbers, 24) if self.words[1] else []

    def holds_on(self, runner: Runner, cases: Sequence[Case]) -> bool:
        return not cases or self.describe(cases) == self.words
