"""Proposes each kind of cause for wrong values, and keeps those that new cases confirm."""

from collections.abc import Sequence
from functools import partial

from bnlab.verify.cases import Case
from bnlab.verify.diagnosis import cancellation, hints
from bnlab.verify.diagnosis.claims import Cancellation, Pattern, WrongFormula, first_unrefuted
from bnlab.verify.diagnosis.conditions import SIZES, Predicate
from bnlab.verify.diagnosis.evidence import Evidence, Faults
from bnlab.verify.diagnosis.failures import Failures
from bnlab.verify.diagnosis.search import Match, search
from bnlab.verify.suite import data
from bnlab.verify.suite.entries import fit
from bnlab.verify.suite.runner import SMALL


def formula(
    found: Failures, samples: dict[Case, Evidence], small: Case, several: bool
) -> tuple[WrongFormula | None, Match | None]:
    """A formula that holds everywhere, or else the best one that fits the failures but not the passes."""
    tiles = tuple(sorted({k for name in ("N", "C", "H*W", "N*H*W") if (k := SIZES[name](small) - 1) > 4}))
    failures, passes = dict(samples), [c for c in found.passing() if c.size <= SMALL]
    passes = passes[:40] + passes[40::8]
    last: WrongFormula | None = None
    refuted: list[Faults] = []
    conditional = None

    def propose() -> WrongFormula | None:
        nonlocal conditional, last
        against = last.against if last else []
        wrong = found.samples([case for case in against if found.is_wrong(case)])
        right = [case for case in against if not found.is_wrong(case)]
        failures.update(wrong)
        passes.extend(right)
        if last and not right:  # if passes contradict it, it may still hold under a condition
            refuted.append(last.faults)
        evidence = list(failures.values())
        # The first failure may be marginal, so the clearest one is a seed too.
        seeds = list(dict.fromkeys([evidence[0], max(evidence, key=_clarity)]))
        good = [e for case in passes if (e := found.runner.evidence(case))]
        match = search(seeds, evidence, good, pairs=several, tiles=tiles, refuted=refuted)
        if match is None or match.explained < 0.8 * len(failures):
            return None
        if next(iter(failures)).data == "plain" and not evidence[0].explained_by(match.faults):
            return None
        if match.contradicted:
            conditional = match
            return None
        # Reject a formula that is equivalent to the one just refuted.
        if last and not right and not any(e.explained_by(match.faults) for e in wrong.values()):
            return None
        last = WrongFormula(match.faults, _example(match.faults, failures))
        return last

    return first_unrefuted(propose, found.runner, found.new_cases), conditional


def confirmed(
    found: Failures,
    faults: Faults,
    samples: dict[Case, Evidence],
    within: Predicate | None,
    output: str | None = None,
) -> bool:
    """Do these faults give the values of new cases that fail, in one output or in all?"""
    claim = WrongFormula(faults, _example(faults, samples), within, output, only_failures=True)
    return bool(first_unrefuted(partial(next, iter([claim]), None), found.runner, found.new_cases))


def cancelling(found: Failures, seed: Case) -> Cancellation | None:
    sample = found.runner.evidence(seed)
    example = seed.but(
        shape=fit((2, 5, 3, 4), found.ranks),
        data="offset",
        magnitude=1.0,
        eps=Case.eps,
        momentum=Case.momentum,
    )
    # Cancellation may occur at only some sizes, so try the failing case's size too.
    examples = [example, seed] if seed.data in data.FAR and seed.count > 2 else [example]
    claims = (
        Cancellation(dtype, case)
        for dtype in (cancellation.dtypes(sample) if sample else ())
        for case in examples
        if sample and case.size <= found.budget and cancellation.within(sample, dtype)
    )
    before = dict(found.runner.trials)
    claim = first_unrefuted(partial(next, claims, None), found.runner, found.new_cases)
    found.runner.trials = before  # offsets of other sizes would blur the conditions of other faults
    return claim


def pattern(
    found: Failures, samples: dict[Case, Evidence], predicate: Predicate | None, small: Case
) -> tuple[str, bool]:
    when = f" {predicate}" if predicate else ""
    seen = dict(samples)
    # The suite puts special values in alternate channels: don't report that as the fault's region.
    special = all(case.data not in ("plain", "exact") for case in samples)

    def describe(new: Sequence[Case] = ()) -> tuple[str, bool]:
        seen.update(
            found.samples([c for c in new if found.is_wrong(c) and (not predicate or predicate.holds(c))])
        )
        right = [case.shape for case in found.passing() if case.size <= 4096][::3]
        return hints.describe(list(seen.values()), when, None if special else right)

    examples = [small, *(case for case in samples if case.size <= 512)]
    claim = first_unrefuted(lambda: Pattern(describe(), examples, describe), found.runner, found.new_cases)
    return claim.words if claim else (f"{next(iter(seen.values())).wrong[0].name} is wrong{when}", False)


def formula_of_one_output(
    found: Failures, samples: dict[Case, Evidence], predicate: Predicate | None
) -> str | None:
    """A fault may reach one output and not the others, if they are computed apart."""
    first = next(iter(samples.values()))
    name = first.wrong[0].name
    parts = {case: e.about(name) for case, e in samples.items() if hints.wrong_in(e, name)}
    seen = list(parts.values())
    match = search(seen[:1], seen, pairs=False) if len(first.outputs) > 1 else None
    if (
        match
        and match.explained >= 0.8 * len(seen)
        and confirmed(found, match.faults, parts, predicate, name)
    ):
        return f"in computing it, {', and '.join(fault.text for fault in match.faults)}"
    return None


def _clarity(sample: Evidence) -> float:
    ratio = sample.wrong[0].ratio
    return ratio if ratio < float("inf") and 20 <= sample.size <= 512 else 0


def _example(faults: Faults, samples: dict[Case, Evidence]) -> Case:
    """The first small case that the faults explain, or else the smallest."""
    explained = [case for case, sample in samples.items() if sample.explained_by(faults)]
    return min(explained, key=lambda case: (case.count < 4, max(case.size, 512)))
