"""Turns the suite's failures into a few findings: what is wrong, when, and a small case that shows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from bnlab.dtypes import compute_type
from bnlab.verify import cancellation, causes, clues, data, experiments, ranks, traits
from bnlab.verify.cases import DTYPES, Case
from bnlab.verify.claims import Cancellation
from bnlab.verify.difference import Difference
from bnlab.verify.domain import Domain
from bnlab.verify.evidence import Evidence, Faults
from bnlab.verify.failures import Failures
from bnlab.verify.lab import SMALL, Lab
from bnlab.verify.search import wording
from bnlab.verify.shrink import shrink
from bnlab.verify.suite import Entry

Explained = tuple["Finding", Callable[[Case], bool]]  # and the failures that it accounts for
_KINDS = ("returns", "raises", "shape", "changes", "varies", "wrong", "capped")
_FLAKY = "it is wrong in some runs and right in others: its results vary between runs"
_LAST_AXIS = (
    "scale or bias is broadcast along the last axis of x, not the channels: reshape it to (1, C, 1, 1)"
)
_COARSE = 1000.0  # times the tolerance: about a thousandth of the values in float32
_MOST = 4  # findings of one kind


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
    """A cause or a condition goes through `claims.survivor`: it is stated only if new cases bear it out."""

    def __init__(self, lab: Lab, entries: Sequence[Entry], failed: Sequence[Case]) -> None:
        self.lab, self.failed, self.found = lab, failed, Failures(lab, entries, failed)
        self.entries = entries
        self.plain, self.ranks, self.budget = self.found.plain, self.found.ranks, lab.budget
        self.varies = any("varies" in self.lab.symptoms(case) for case in failed)

    def findings(self) -> list[Finding]:
        findings: list[Finding] = []
        if 4 in self.ranks and self.plain in self.failed and ranks.misplaces_parameters(self.lab, self.plain):
            findings.append(Finding([_LAST_AXIS], self.plain))
        for kind in _KINDS:
            pending = list(self.failed)
            for attempt in range(_MOST):
                pending = [case for case in pending if self.found.key(kind, case)]
                if not pending or (
                    kind == "capped" and any(traits.UNWRITTEN in f.causes[0] for f in findings)
                ):
                    break
                finding, covered = (
                    self._wrong(pending) if kind == "wrong" else self._behaviour(kind, pending[0])
                )
                if not (finding.known or attempt or self.varies):
                    finding = self._gross(pending[0]) or finding
                # Noise has no formula, and what a found cause leaves over is mostly its own rounding.
                if finding.known or not (self.varies or attempt):
                    findings.append(finding)
                elif not self.varies and sum(map(self.found.is_plain, pending)) >= 3:
                    findings.append(replace(finding, causes=[f"beyond that, {finding.causes[0]}"]))
                pending = [case for case in pending[1:] if not covered(case)]
        # What was never written varies too, which is the lesser news.
        findings.sort(key=lambda finding: traits.UNWRITTEN not in finding.causes[0])
        return findings or [Finding([_FLAKY], self.failed[0], known=False)]

    def _behaviour(self, kind: str, seed: Case) -> Explained:
        """An exception, a bad result, a changed input, a result that varies, or a grid that is too small."""
        if kind == "capped":
            return Finding([self.lab.symptoms(seed)[kind]], seed), lambda case: False
        key = self.found.key(kind, seed)

        def fails(case: Case) -> bool:
            return self.found.key(kind, case) == key

        small = self.found.shrink(seed, fails)
        domain = None if kind == "varies" else self.found.condition(small, fails)
        detail = self.lab.symptoms(small)[kind]
        when = f" {domain}" if domain and (domain.exact or kind == "raises") else ""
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

    def _wrong(self, pending: list[Case]) -> Explained:
        seed = pending[0]
        if stale := self._stale(seed):
            return self._finding([stale], seed, seed), lambda case: True
        small = self.found.shrink(seed, self.found.is_wrong)
        domain = self.found.condition(small, self.found.is_wrong)
        # One that is not borne out still helps to keep the cases of two faults apart.
        focus = domain or self.found.domain(small, self.found.is_wrong)
        cases = [seed, *(c for c in self.found.wrong_cases() if c != seed and (not focus or focus.holds(c)))]
        samples = self.found.samples(cases)
        if not samples:
            return Finding([_FLAKY], seed, known=False), lambda case: True
        first = next(iter(samples.values()))
        name = first.wrong[0].name
        formula = match = None
        offsets = [case for case in pending if case.data in data.FAR]
        suspects = dict.fromkeys([seed, *offsets[:1]])
        cancels = next(filter(None, (causes.cancelling(self.found, case) for case in suspects)), None)
        if clues.filling([first], name) != traits.UNWRITTEN:
            formula, match = causes.formula(
                self.found, samples, small, several=not cancels and self.lab.coarseness == 1
            )
        if domain and domain != self.found.domain(small, self.found.is_wrong):  # a formula's cases refuted it
            domain = self.found.condition(small, self.found.is_wrong)
        if formula:
            return self._formula_finding(formula.faults, seed, small, domain)
        if seed.data == "offset" and (lost := clues.lost_mean(first)):
            return self._finding([lost], small, seed), lambda case: case.data == "offset"
        if cancels:
            return self._cancellation_finding(cancels, offsets[0] if offsets else seed, first, domain)
        text, known = causes.pattern(self.found, samples, domain, small)
        if match and (not known or (domain and match.explained == len(samples))):
            within = self.found.condition(small, self.found.is_wrong, match.faults) or domain
            # Values that overflow look alike, whichever step it is that overflows.
            telling = small.data not in data.STRETCHED and (within or small.data in ("plain", "exact"))
            if telling and causes.borne_out(self.found, match.faults, samples, within):
                words = ", and ".join(fault.text for fault in match.faults)
                finding = self._finding(
                    [f"{name} is wrong {within or 'in some cases'}: {words}"], small, seed
                )
                finding.known = bool(within) or not self.lab.assumed
                return finding, within.holds if within and within.exact else lambda case: True
        if not known:
            text, known = self._experiment(text, seed, samples, domain)
        finding = self._finding([text], small, seed)
        finding.known = known or bool(domain and domain.exact)
        return finding, domain.holds if domain and domain.exact else lambda case: True

    def _gross(self, seed: Case) -> Finding | None:
        """A small fault can blur a large one. So look again, at only the large errors on ordinary values."""
        sample = self.lab.evidence(seed)
        if not sample or not sample.wrong or sample.wrong[0].ratio < 10 * _COARSE or self.lab.exhausted:
            return None
        lab = Lab(self.lab.subject, self.budget, repeat=False, coarseness=_COARSE)
        cases = [e for e in self.entries if e.required and e.case.size <= SMALL]
        entries = [e for e in cases if e.case.data in ("plain", "exact") and e.case.eps == Case.eps]
        failed = [e.case for e in entries if "wrong" in lab.symptoms(e.case)]
        if not failed or entries[0].group != "ranks":
            return None
        finding, _ = Diagnosis(lab, entries, failed)._wrong(failed)
        texts = [f"among the large errors on ordinary values, {text}" for text in finding.causes]
        rest = "smaller errors remain, and bnlab can't tell why until the large ones are mended"
        return (
            replace(finding, causes=[*texts, rest])
            if finding.known and "can't tell" not in texts[0]
            else None
        )

    def _cancellation_finding(
        self, claim: Cancellation, seed: Case, sample: Evidence, domain: Domain | None
    ) -> Explained:
        def covers(case: Case) -> bool:
            # A narrow type also runs out of range on special values.
            if claim.dtype != compute_type(DTYPES[case.dtype]) and case.data != "plain":
                return True
            return bool((e := self.lab.evidence(case)) and cancellation.within(e, claim.dtype))

        small = self.found.shrink(seed, self.found.is_wrong)
        when = f" (wrong {domain})" if domain and domain.only and claim.example.data == "exact offset" else ""
        return self._finding([cancellation.words(claim.dtype, sample) + when], small, seed), covers

    def _experiment(
        self, head: str, seed: Case, samples: dict[Case, Evidence], domain: Domain | None
    ) -> tuple[str, bool]:
        base, seen = self.lab.evidence(seed), list(samples.values())
        if seed.data in data.STRETCHED:  # the last of the suite: nothing milder fails
            where = "" if domain else f" for {data.KINDS[seed.data]} ({seed.magnitude:g})"
            return f"{head}{where}, but {clues.UNKNOWN}; {clues.RANGE}", False
        if (
            seed.size > 1 << 18
            or self.lab.exhausted
            or self.lab.coarseness > 1
            or not base
            or not base.wrong
            or self.varies
        ):
            return clues.guesswork(head, seen), False
        if found := causes.formula_of_one_output(self.found, samples, domain) or experiments.explain(
            self.lab, seed, base
        ):
            return f"{head}: {found}", True
        innocent = experiments.innocent_values(self.lab, seed, base)
        return clues.guesswork(head, seen, innocent, everywhere=not domain), False

    def _formula_finding(self, faults: Faults, seed: Case, small: Case, domain: Domain | None) -> Explained:
        texts = [wording(fault, seed.mode) for fault in faults]
        if (
            domain
            and domain.only
            and domain.exact
            and len(self.found.wrong_cases()) < len(self.found.passing())
        ):
            texts[-1] += f" (wrong {domain})"
        # An error just past the tolerance convinces nobody: show a plain one if there is any.
        if not self.found.is_plain(small) and (
            plain := next(filter(self.found.is_plain, self.found.wrong_cases()), None)
        ):
            seed, small = plain, shrink(plain, self.found.is_plain, self.plain, self.ranks, self.budget)
        finding = self._finding(texts, small, seed)
        # With little range to spare, a large fault makes the code's own arithmetic overflow.
        extreme = {c: self.lab.evidence(c) for c in self.found.wrong_cases() if c.data in data.STRETCHED}
        spoilt = {c for c, e in extreme.items() if e and any(e.effect(fault, ()) > 0.25 for fault in faults)}
        self.found.ignored |= spoilt
        self.lab.assume(faults)
        return finding, spoilt.__contains__

    def _stale(self, seed: Case) -> str | None:
        """Two inputs, each right as the first of a new shape and wrong as the second."""
        if seed.size > 512 or self.lab.exhausted:
            return None
        for channels, order in ((43, (1, 2)), (45, (2, 1))):
            case = seed.but(shape=(seed.shape[0], channels, *seed.shape[2:]))
            wrong = (self.found.is_wrong(case.but(seed=s)) for s in order)
            if case.size > self.budget or list(wrong) != [False, True]:
                return None
        return "stale state is cached between calls: it is right the first time it sees a shape, then wrong"

    def _finding(self, texts: list[str], small: Case, seed: Case) -> Finding:
        finding = Finding(texts, small)
        if (shown := self.lab.evidence(seed)) and shown.wrong:
            finding.picture = shown.wrong[0]
        if evidence := self.lab.evidence(small):
            finding.outputs = evidence.differences
            if small.size <= 12:
                name = (evidence.wrong or evidence.differences)[0].name
                results = {name: evidence.outputs[name], f"expected {name}": evidence.expected[name]}
                finding.values = {**evidence.inputs, **results}
        return finding
