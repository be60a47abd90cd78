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
_WORK = 1 << 19  # elements run against one claim, beyond its first few cases


class Claim(Protocol):
    def attacks(self, fresh: NewCases) -> Iterable[Case]:
        """New cases that could prove it false, the most telling first."""

    def stands(self, runner: Runner, cases: Sequence[Case]) -> bool:
        """Did it foretell what these cases did?"""


C = TypeVar("C", bound=Claim)


def survivor(propose: Callable[[], C | None], runner: Runner, fresh: NewCases) -> C | None:
    """The first proposal that new cases fail to refute. Each is made knowing what refuted the last."""
    for _ in range(_ROUNDS):
        if runner.exhausted or (claim := propose()) is None:
            break
        cases: list[Case] = []
        work = 0
        for case in dict.fromkeys(claim.attacks(fresh)):
            if runner.exhausted or (work > _WORK and len(cases) >= 5):
                break
            runner.symptoms(case)
            cases.append(case)
            work += case.size * (case.size <= runner.budget)
        if not runner.exhausted and claim.stands(runner, cases):
            return claim
    return None


@dataclass
class Condition:
    """The failures lie only in a predicate, or fill it. `find` fits one to all the cases run so far."""

    predicate: Predicate
    examples: Sequence[Case]
    find: Callable[[], Predicate | None]

    def attacks(self, fresh: NewCases) -> Iterator[Case]:
        holds = self.predicate.holds
        numbers = [int(k) for k in re.findall(r"[>%=<] (\d+)", self.predicate.text)]
        yield from fresh.edges(self.examples[0], numbers)
        yield from fresh.milder(max(self.examples, key=lambda case: case.size))
        pool = fresh.near(self.examples, numbers, 240)
        inside = {case: holds(case) for case in pool}
        disputed = (
            next((c for c in pool if rival.holds(c) != inside[c]), None) for rival in self.predicate.rivals
        )
        yield from list(dict.fromkeys(filter(None, disputed)))[:16]
        sides = ([case for case in pool[::-1] if inside[case] == side][:10] for side in (True, False))
        yield from filter(None, itertools.chain(*itertools.zip_longest(*sides)))

    def stands(self, runner: Runner, cases: Sequence[Case]) -> bool:
        return self.find() == self.predicate


@dataclass
class WrongFormula:
    """These faults give the outputs, in a predicate or everywhere. They do so in `example`.

    It may speak of one `output` alone, or of `only_failures`: then a pass says nothing against it.
    """

    faults: Faults
    example: Case
    within: Predicate | None = None
    output: str | None = None
    only_failures: bool = False
    against: list[Case] = field(default_factory=list)

    def attacks(self, fresh: NewCases) -> Iterator[Case]:
        cases = [*fresh.values(self.example), *fresh.near([self.example], [], 12)]
        return (case for case in cases if not self.within or self.within.holds(case))

    def stands(self, runner: Runner, cases: Sequence[Case]) -> bool:
        """Another fault may spoil a case too. So a fault answers for ordinary values, for those that bring
        it out most, and for every case that is right where it should not be.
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
        # A formula that fits only lucky shapes, such as those with an axis of 1, misses most others.
        shapes = [c for c, e in seen.items() if c not in alike and e.wrong and c.data in ("plain", "exact")]
        if sum(not fits[case] for case in shapes) > max(len(shapes) / 2, 2):
            self.against += [case for case in shapes if not fits[case]]
        stands = not self.against
        for fault in self.faults:
            others = tuple(other for other in self.faults if other is not fault)
            effect = {case: seen[case].effect(fault, others) for case in alike}
            usual = np.median([effect[case] for case in ordinary] or [0])
            # Where a fault blows the values up, it blows up their roundings too.
            most = np.inf if self.example.data in data.STRETCHED else 1e4
            tests = [c for c in alike if (effect[c] > 0 if c in ordinary else 10 * usual < effect[c] <= most)]
            missed = [case for case in tests if not fits[case]]
            self.against += missed
            shown = sum(fits[case] for case in alike if effect[case])
            # Roundings fall either way now and then, but a threshold is where it is.
            lucky = len(tests) / (12 if self.example.data in data.STRETCHED else 6)
            stands &= len(missed) <= lucky and shown >= max(min(3, len(alike) / 2), 1)
        return stands


@dataclass
class Cancellation:
    """The variance is E[x^2] - E[x]^2 in `dtype`: then its error grows with the mean, as rounding allows."""

    dtype: DType
    example: Case

    def attacks(self, fresh: NewCases) -> Iterator[Case]:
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
            yield fresh.reseeded(self.example.but(magnitude=share * ratio * self.example.magnitude))

    def stands(self, runner: Runner, cases: Sequence[Case]) -> bool:
        seen = [evidence for case in cases if (evidence := runner.evidence(case))]
        return all(cancellation.within(e, self.dtype) for e in seen) and cancellation.shows(seen, self.dtype)


@dataclass
class Pattern:
    """Words for where and how the values are wrong. `describe` finds them from new cases and the old."""

    words: tuple[str, bool]
    examples: Sequence[Case]
    describe: Callable[[Sequence[Case]], tuple[str, bool]]

    def attacks(self, fresh: NewCases) -> list[Case]:
        numbers = [int(k) for k in re.findall(r"\d+", self.words[0])]
        return fresh.near(self.examples, numbers, 24) if self.words[1] else []

    def stands(self, runner: Runner, cases: Sequence[Case]) -> bool:
        return not cases or self.describe(cases) == self.words
