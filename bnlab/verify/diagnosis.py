"""Turns the suite's failures into a few findings: what is wrong, when, and a small case that shows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bnlab.verify import clues, experiments, traits
from bnlab.verify.cases import Case
from bnlab.verify.difference import Difference
from bnlab.verify.domain import Domain, find_domain
from bnlab.verify.evidence import Evidence, Faults
from bnlab.verify.lab import SMALL, Lab
from bnlab.verify.search import Match, search
from bnlab.verify.shrink import neighbours, shrink

_KINDS = ("returns", "raises", "shape", "changes", "varies", "wrong")
_FLAKY = "it is wrong in some runs and right in others: its results vary between runs"
_MOST = 3  # findings of one kind


@dataclass
class Finding:
    """`case` is the smallest failure found. `known` is False where the cause could not be told."""

    causes: list[str]
    case: Case
    known: bool = True
    outputs: list[Difference] = field(default_factory=list)
    values: dict[str, object] = field(default_factory=dict)
    picture: Difference | None = field(default=None, repr=False)


class Diagnosis:
    """`plain` is the suite's first case. Experiments keep to the suite's ranks and budget."""

    def __init__(self, lab: Lab, plain: Case, ranks: Sequence[int], budget: int) -> None:
        self.lab, self.plain, self.ranks, self.budget = lab, plain, ranks, budget
        self.ignored: set[Case] = set()
        self.varies = False

    def findings(self, failures: Sequence[Case]) -> list[Finding]:
        self.ignored = set(self.lab.trials) - set(failures)
        found = []
        self.varies = any("varies" in self.lab.symptoms(case) for case in failures)
        for kind in _KINDS:
            pending = list(failures)
            for attempt in range(_MOST):
                pending = [case for case in pending if kind in self.lab.symptoms(case)]
                if not pending:
                    break
                finding, covered = (
                    self._wrong(pending) if kind == "wrong" else self._behaviour(kind, pending[0])
                )
                # Noise has no formula, and what a found cause leaves over is mostly its own rounding.
                if finding.known or not (self.varies or attempt):
                    found.append(finding)
                pending = [case for case in pending[1:] if not covered(case)]
        # What was never written varies too, which is the lesser news.
        found.sort(key=lambda finding: traits.UNWRITTEN not in finding.causes[0])
        return found or [Finding([_FLAKY], failures[0], known=False)]

    def _behaviour(self, kind: str, seed: Case) -> tuple[Finding, Callable[[Case], bool]]:
        """An exception, a bad result, a changed input or a result that varies."""
        key = self._key(kind, seed)

        def fails(case: Case) -> bool:
            return self._key(kind, case) == key

        small = self._shrink(seed, fails)
        domain = self._domain(small, fails)
        detail = self.lab.symptoms(small)[kind]
        when = f" {domain}" if domain and kind != "varies" and (domain.exact or kind == "raises") else ""
        text = {
            "raises": f"it raises an exception{when}: {detail[:600]}",
            "returns": f"it {detail}{when}",
            "changes": f"it changes (overwrites) its input {detail} in place{when}",
        }.get(kind, f"{detail}{',' if when else ''}{when}")
        if detail.startswith("KernelError: "):
            text = f"it fails{when}: {detail.removeprefix('KernelError: ')}"
        if not small.size and kind == "raises":
            text += " (skip='empty batch' leaves that case out)"
        covers = domain.holds if domain and when else lambda case: True
        return Finding([text], small), lambda case: fails(case) and covers(case)

    def _wrong(self, pending: list[Case]) -> tuple[Finding, Callable[[Case], bool]]:
        seed = pending[0]
        if stale := self._stale(seed):
            return self._finding([stale], seed, seed), lambda case: True
        small = self._shrink(seed, self._is_wrong)
        domain = self._domain(small, self._is_wrong)
        cases = [seed, *(c for c in self._wrong_cases() if c != seed and (not domain or domain.holds(c)))]
        samples = self._samples(cases)
        if not samples:
            return Finding([_FLAKY], seed, known=False), lambda case: True
        name = samples[0].wrong[0].name
        match = (
            None if clues.filling(samples[:1], name) == traits.UNWRITTEN else self._search(pending, samples)
        )
        # What a first formula leaves over is easily fitted by chance, so a second needs more support.
        enough = max(0.8 * len(samples), 3 if self.lab.assumed else 1)
        if match and not match.contradicted and match.explained >= enough:
            return self._formula(match.faults, seed, small, domain), lambda case: False
        if seed.data == "offset" and (lost := clues.lost_mean(samples[0])):
            return self._finding([lost], small, seed), lambda case: case.data == "offset"
        if self._cancels(pending):
            offset = next(case for case in pending if case.data == "offset")
            small = self._shrink(offset, self._is_wrong)
            return self._finding([clues.CANCELLATION], small, offset), self._excused
        right = [case.shape for case in self._passing() if case.size <= 4096][::3]
        # Special values sit in every other channel, which is the data's pattern and not the fault's.
        special = all(case.data not in ("plain", "exact") for case in cases)
        text, known = clues.describe(
            samples,
            f" {domain}" if domain and (domain.only or domain.exact) else "",
            None if special else right,
        )
        if (
            match
            and match.explained >= max(2, enough)
            and (not known or (domain and match.explained == len(samples)))
        ):
            domain = self._domain(small, self._is_wrong, match.faults) or domain
            formula = ", and ".join(fault.text for fault in match.faults)
            text, known = f"{name} is wrong {domain or 'in some cases'}: {formula}", True
            known = bool(domain) or not self.lab.assumed
        elif not known:
            text, known = self._experiment(text, seed, samples)
        finding = self._finding([text], small, seed)
        finding.known = known or bool(domain and domain.exact)
        return finding, domain.holds if domain and domain.exact else lambda case: True

    def _experiment(self, head: str, seed: Case, samples: list[Evidence]) -> tuple[str, bool]:
        base = self.lab.evidence(seed)
        if seed.size > 1 << 18 or self.lab.exhausted or not base or not base.wrong or self.varies:
            return clues.guesswork(head, samples), False
        if found := clues.formula_of_one_output(samples) or experiments.explain(self.lab, seed, base):
            return f"{head}: {found}", True
        return clues.guesswork(head, samples, experiments.innocent_values(self.lab, seed, base)), False

    def _formula(self, faults: Faults, seed: Case, small: Case, domain: Domain | None) -> Finding:
        causes = [fault.text for fault in faults]
        if domain and domain.only and domain.exact and len(self._wrong_cases()) < len(self._passing()):
            causes[-1] += f" (wrong {domain})"
        # An error just past the tolerance convinces nobody: show a plain one if there is any.
        if not self._is_plain(small) and (plain := next(filter(self._is_plain, self._wrong_cases()), None)):
            seed, small = plain, shrink(plain, self._is_plain, self.plain, self.ranks)
        finding = self._finding(causes, small, seed)
        self.lab.assume(faults)
        return finding

    def _search(self, pending: list[Case], samples: list[Evidence]) -> Match | None:
        def clarity(sample: Evidence) -> float:
            ratio = sample.wrong[0].ratio
            return ratio if ratio < float("inf") and 20 <= sample.size <= 512 else 0

        # The first failure may be marginal, so the clearest one is a seed too.
        seeds = list(dict.fromkeys([samples[0], max(samples, key=clarity)]))
        passes = [e for case in self._passing() if case.size <= SMALL and (e := self.lab.evidence(case))]
        return search(seeds, samples, passes[:40] + passes[40::8])

    def _cancels(self, pending: list[Case]) -> bool:
        offset = [case for case in pending if case.data == "offset"]
        return (
            self.plain.mode in ("train", "running", "backward") and bool(offset) and self._excused(pending[0])
        )

    def _excused(self, case: Case) -> bool:
        return bool((evidence := self.lab.evidence(case)) and evidence.cancellation_explains())

    def _stale(self, seed: Case) -> str | None:
        """Two inputs, each right as the first of a new shape and wrong as the second."""
        if seed.size > 512 or self.lab.exhausted:
            return None
        for channels, order in ((43, (1, 2)), (45, (2, 1))):
            case = seed.but(shape=(seed.shape[0], channels, *seed.shape[2:]))
            if case.size > self.budget or [self._is_wrong(case.but(seed=s)) for s in order] != [False, True]:
                return None
        return "stale state is cached between calls: it is right the first time it sees a shape, then wrong"

    def _key(self, kind: str, case: Case) -> str | None:
        if case not in self.lab.trials and self.lab.exhausted:
            return None
        detail = self.lab.symptoms(case).get(kind)
        return detail and (detail.partition(":")[0] if kind == "raises" else kind)

    def _is_wrong(self, case: Case) -> bool:
        return self._key("wrong", case) is not None

    def _is_plain(self, case: Case) -> bool:
        evidence = self.lab.evidence(case) if case.size <= 512 and self._is_wrong(case) else None
        return bool(evidence and case not in self.ignored and 300 < evidence.wrong[0].ratio < float("inf"))

    def _wrong_cases(self) -> list[Case]:
        return [
            c for c, trial in self.lab.trials.items() if "wrong" in trial.symptoms and c not in self.ignored
        ]

    def _passing(self) -> list[Case]:
        return [c for c, trial in self.lab.trials.items() if not (trial.symptoms or trial.refused) and c.size]

    def _shrink(self, seed: Case, fails: Callable[[Case], bool]) -> Case:
        small = shrink(seed, lambda case: case not in self.ignored and fails(case), self.plain, self.ranks)
        for case in neighbours(small, self.ranks, self.budget):
            fails(case)
        return small

    def _domain(self, small: Case, fails: Callable[[Case], bool], faults: Faults = ()) -> Domain | None:
        """With `faults`, a pass counts only if they would have shown in it."""
        tried = [case for case in list(self.lab.trials) if case.size or not small.size]
        failing = [case for case in tried if fails(case) and case not in self.ignored]
        passing = [
            case
            for case in tried
            if not (trial := self.lab.trials[case]).refused
            and not fails(case)
            and (trial.evidence or case.size > SMALL)
            and "raises" not in trial.symptoms
        ]
        if faults:
            samples = ((case, self.lab.evidence(case)) for case in passing if case.size < 1 << 18)
            passing = [case for case, e in samples if e and not e.explained_by(faults, loose=True)]
        return find_domain(small, failing or [small], passing)

    def _samples(self, cases: list[Case]) -> list[Evidence]:
        """The first case, small ones of every sort, and some large ones if those are few."""
        small = [case for case in cases[1:] if case.size <= SMALL]
        chosen = [cases[0], *small[:32], *small[32 :: max(1, len(small) // 16)]]
        large = sorted(
            (case for case in cases[1:] if SMALL < case.size < 1 << 19), key=lambda case: case.size
        )
        chosen += large[:8] if len(chosen) < 4 else []
        return [evidence for case in chosen if (evidence := self.lab.evidence(case)) and evidence.wrong]

    def _finding(self, causes: list[str], small: Case, seed: Case) -> Finding:
        finding = Finding(causes, small)
        if (shown := self.lab.evidence(seed)) and shown.wrong:
            finding.picture = shown.wrong[0]
        if evidence := self.lab.evidence(small):
            finding.outputs = evidence.differences
            if small.size <= 12:
                name = (evidence.wrong or evidence.differences)[0].name
                results = {name: evidence.outputs[name], f"expected {name}": evidence.expected[name]}
                finding.values = {**evidence.inputs, **results}
        return finding
