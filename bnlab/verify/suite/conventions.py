"""Finds which of several right conventions a function follows, before it is judged by that one."""

import itertools
from dataclasses import replace

import numpy as np

from bnlab.verify.cases import Case
from bnlab.verify.diagnosis.evidence import Evidence
from bnlab.verify.diagnosis.faults.moments import BIASED, REVERSED, UNBIASED
from bnlab.verify.diagnosis.findings import Finding
from bnlab.verify.diagnosis.search import search
from bnlab.verify.suite.modes import CONVENTIONS, describe_convention
from bnlab.verify.suite.runner import Runner


def settle_third(runner: Runner, probe: Case) -> None:
    """Three training results end with the variance, or as PyTorch's do, with inv_std."""
    if probe.mode == "train" and (evidence := _probe(runner, probe)) and len(evidence.outputs) == 3:
        third = evidence.outputs.get("var", np.nan)
        runner.caller.third = min(
            ("var", "inv_std"), key=lambda name: np.abs(third - evidence.expected[name]).sum()
        )


def settle_running(runner: Runner, probe: Case, wanted: str | None) -> tuple[str, Finding | None]:
    """The convention to judge by, and an objection if it is not the one wanted, or is nobody's."""
    evidence = _probe(runner, probe)
    found = nearest(evidence) if evidence else None
    if evidence is None or found is None or (wanted and replace(evidence, convention=found).wrong):
        return wanted or "pytorch", None
    objection = objection_to(found, wanted)
    if objection is None:
        return found, None
    return found, Finding([objection], probe.but(convention=wanted or "onnx"))


def reconsider(convention: str, findings: list[Finding]) -> str:
    """Several faults can hide the convention. Drops the causes that only say that it follows another."""
    causes = {cause for finding in findings for cause in finding.causes}
    old, unbiased = CONVENTIONS[convention]
    traits = (old != (REVERSED in causes), unbiased != (BIASED in causes or UNBIASED in causes))
    other = next(name for name, theirs in CONVENTIONS.items() if theirs == traits)
    if other == "mixed" or causes <= {REVERSED, BIASED, UNBIASED}:
        return convention
    for finding in findings:
        finding.causes = [cause for cause in finding.causes if cause not in (REVERSED, BIASED, UNBIASED)]
    findings[:] = [finding for finding in findings if finding.causes]
    return other


def objection_to(found: str, wanted: str | None) -> str | None:
    if wanted not in (None, found):
        assert wanted is not None
        return f"it follows {describe_convention(found)}, not {describe_convention(wanted)}"
    if found == "mixed" and wanted is None:
        return (
            "it mixes conventions: momentum weighs the old value, as in ONNX, but the variance "
            "divides by n - 1, "
            "as in PyTorch (convention='mixed' accepts that)"
        )
    return None


def nearest(evidence: Evidence) -> str:
    """The convention that the outputs follow, or follow but for one fault, or else come closest to."""
    views = [replace(evidence, convention=name) for name in CONVENTIONS]
    views.sort(key=lambda view: (len(view.wrong), sum(d.max_error for d in view.wrong)))
    if views[0].wrong:
        views.sort(key=lambda view: (len(view.wrong), view.convention == "mixed"))
        for deep, view in itertools.product((False, True), views):
            match = search([view], [view], deep=deep, pairs=False)
            if match and match.faults[0].text != REVERSED:
                return view.convention
    return views[0].convention


def _probe(runner: Runner, case: Case) -> Evidence | None:
    evidence = runner.run(case).evidence
    runner.trials.clear()
    return evidence
