"""Which cases fail: the smallest, a sample of them, and the condition that they share."""

from collections.abc import Callable, Sequence

from bnlab.verify.cases import Case
from bnlab.verify.diagnosis.claims import Condition, first_unrefuted
from bnlab.verify.diagnosis.conditions import Predicate, find_predicate
from bnlab.verify.diagnosis.evidence import Evidence, Faults
from bnlab.verify.diagnosis.new_cases import NewCases
from bnlab.verify.diagnosis.shrink import neighbours, shrink
from bnlab.verify.suite.entries import Entry
from bnlab.verify.suite.runner import SMALL, Runner


class Failures:
    """The failing cases, less the `ignored` ones, which only warn or are already explained."""

    def __init__(self, runner: Runner, entries: Sequence[Entry], failed: Sequence[Case]) -> None:
        self.runner, self.new_cases = runner, NewCases(entries, runner.budget)
        self.plain, self.ranks, self.budget = entries[0].case, self.new_cases.ranks, runner.budget
        self.ignored = set(runner.trials) - set(failed)
        probes = (runner.trials[e.case] for e in entries if e.group == "ranks" and e.case in runner.trials)
        self.misread = {len(t.case.shape): k for t in probes for k in ("raises", "shape") if k in t.symptoms}

    def key(self, kind: str, case: Case) -> str | None:
        if case not in self.runner.trials and self.runner.exhausted:
            return None
        detail = self.runner.symptoms(case).get(kind)
        # If this rank's ordinary shape gives no result, ignore shapes that broadcast by coincidence.
        misread = self.misread.get(len(case.shape), kind)
        if misread != kind and (1 in case.shape or case.shape.count(case.shape[1]) > 1):
            return None
        return detail and (detail.partition(":")[0] if kind == "raises" else kind)

    def is_wrong(self, case: Case) -> bool:
        return self.key("wrong", case) is not None

    def is_plain(self, case: Case) -> bool:
        evidence = self.runner.evidence(case) if case.size <= 512 and self.is_wrong(case) else None
        return bool(evidence and case not in self.ignored and 300 < evidence.wrong[0].ratio < float("inf"))

    def wrong_cases(self) -> list[Case]:
        return [
            c
            for c, trial in self.runner.trials.items()
            if "wrong" in trial.symptoms and c not in self.ignored
        ]

    def passing(self) -> list[Case]:
        trials = self.runner.trials.items()
        return [
            c for c, trial in trials if not (trial.symptoms or trial.refused) and 0 < c.size <= self.budget
        ]

    def shrink(self, seed: Case, fails: Callable[[Case], bool]) -> Case:
        small = shrink(
            seed, lambda case: case not in self.ignored and fails(case), self.plain, self.ranks, self.budget
        )
        for case in neighbours(small, self.ranks, self.budget):
            fails(case)
        return small

    def condition(self, small: Case, fails: Callable[[Case], bool], faults: Faults = ()) -> Predicate | None:
        """A necessary or sufficient condition for failure, tested on new cases on both sides of it."""

        def find() -> Predicate | None:
            return self.predicate(small, fails, faults)

        def propose() -> Condition | None:
            predicate = find()
            # If cases fail outside it too, a second clause may just exclude those that passed by chance.
            if predicate is None or not (predicate.only or (predicate.exact and predicate.clauses == 1)):
                return None
            alike = (
                c
                for c in list(self.runner.trials)
                if c.size <= max(512, 2 * small.size) and c not in self.ignored
            )
            return Condition(
                predicate,
                [small, *(c for c in alike if c.size and c.spatial and predicate.holds(c) and fails(c))],
                find,
            )

        claim = first_unrefuted(propose, self.runner, self.new_cases)
        return claim.predicate if claim else None

    def predicate(self, small: Case, fails: Callable[[Case], bool], faults: Faults = ()) -> Predicate | None:
        """With `faults`, a pass counts only if they would have shown in it."""
        tried = [case for case in list(self.runner.trials) if case.size or not small.size]
        failing = [case for case in tried if fails(case) and case not in self.ignored]
        passing = [
            case
            for case in tried
            if not (trial := self.runner.trials[case]).refused
            and not fails(case)
            and (trial.evidence or case.size > min(SMALL, self.budget))
            and (case.size <= self.budget or small.size > self.budget)
            and "raises" not in trial.symptoms
        ]
        if faults:
            samples = ((case, self.runner.evidence(case)) for case in passing if case.size < 1 << 18)
            passing = [case for case, e in samples if e and not e.explained_by(faults, loose=True)]
        return find_predicate(small, failing or [small], passing)

    def samples(self, cases: list[Case]) -> dict[Case, Evidence]:
        """The first case, small ones of every sort, and some large ones if those are few."""
        small = [case for case in cases[1:] if case.size <= SMALL]
        chosen = [*cases[:1], *small[:32], *small[32 :: max(1, len(small) // 16)]]
        large = sorted(
            (case for case in cases[1:] if SMALL < case.size < 1 << 19), key=lambda case: case.size
        )
        chosen += large[:8] if len(chosen) < 4 else []
        return {case: e for case in chosen if (e := self.runner.evidence(case)) and e.wrong}
