"""Looks for a wrong formula that reproduces the evidence: known, fitted, a slip, or several at once."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bnlab.verify.cases import Case
from bnlab.verify.comparing.difference import by_channel
from bnlab.verify.diagnosis.evidence import Evidence, Faults
from bnlab.verify.diagnosis.faults import brackets, loops, named, slips
from bnlab.verify.diagnosis.faults.normalising import fused
from bnlab.verify.diagnosis.formula import Fault, Formula, evaluate
from bnlab.verify.suite.modes import fused_steps

_MAX_FAULTS = 4  # faults in one formula
_BEAM = (2, 1, 0)  # beam width at each depth, for known faults and again for the rest
_MAX_ELEMENTS = 1.2e7  # elements evaluated for one seed, which bounds the time taken on large arrays
_PAIRS_UP_TO = 2048  # elements


@dataclass(frozen=True)
class Match:
    """`explained` of the failures are reproduced, and it is `contradicted` if a pass should have failed."""

    faults: Faults
    explained: int
    contradicted: bool

    @property
    def score(self) -> float:
        return self.explained - 1.5 * self.contradicted - 2 * len(self.faults)


def search(
    seeds: Sequence[Evidence],
    failures: Sequence[Evidence],
    passes: Sequence[Evidence] = (),
    *,
    deep: bool = True,
    pairs: bool = True,
    tiles: tuple[int, ...] = (),
    refuted: Collection[Faults] = (),
) -> Match | None:
    """The best of the formulas that reproduce a seed. Of equals, the likelier one wins.

    `tiles` are sizes at which the failures begin.
    """
    best: Match | None = None

    def stages() -> Iterator[tuple[Evidence, Iterator[Faults]]]:
        for seed in seeds:
            yield seed, _singles(seed, deep, tiles)
        yield from extended()
        if deep and pairs and seeds[-1].size <= _PAIRS_UP_TO and len(passes) < len(failures):
            yield seeds[-1], _pairs(seeds[-1])
            if best is None and (clear := _clearest(failures)):
                yield clear, _beam_search(clear)
            yield from extended()

    def extended() -> Iterator[tuple[Evidence, Iterator[Faults]]]:
        """One fault may hide behind another that explains most cases."""
        before = None
        while deep and best and best is not before and len(best.faults) < _MAX_FAULTS:
            before = best
            if left := [f for f in failures if not f.explained_by(best.faults)]:
                seed = _clearest(left, best.faults) or left[0]
                yield seed, _singles(seed, pairs, tiles, best.faults)

    for seed, candidates in stages():
        for faults in _explaining(seed, candidates):
            if faults in refuted or (match := _weigh(faults, failures, passes, best)) is None:
                continue
            if match.explained == len(failures) and not match.contradicted:
                return _polished(match, failures, passes)
            if (best is None or match.score > best.score) and (seed.has_numbers or not match.contradicted):
                best = match
        if best and best.explained >= 0.8 * len(failures) and not best.contradicted:
            break
    return best and _polished(best, failures, passes)


def _explaining(seed: Evidence, candidates: Iterator[Faults]) -> Iterator[Faults]:
    tried = itertools.islice(candidates, max(24, int(_MAX_ELEMENTS / max(seed.size, 1))))
    return itertools.islice(filter(seed.explained_by, tried), 300)


def _polished(match: Match, failures: Sequence[Evidence], passes: Sequence[Evidence]) -> Match:
    """A constant that was fitted before the other faults were known may stand for a simpler fault."""
    for fault in match.faults:
        if fault.fitted and (others := tuple(other for other in match.faults if other is not fault)):
            seed = _clearest([f for f in failures if f.explained_by(match.faults)], others)
            for faults in _explaining(seed, _singles(seed, True, None, others)) if seed else ():
                simpler = _weigh(faults, failures, passes, None)
                if simpler and simpler.score >= match.score:
                    if simpler.score > match.score or fault in match.faults:
                        match = simpler
                    if match.explained == len(failures):
                        break
    return match


def _weigh(
    faults: Faults, failures: Sequence[Evidence], passes: Sequence[Evidence], best: Match | None
) -> Match | None:
    """None as soon as it is clear that these faults explain less than the best so far."""
    explained = len(failures)
    for failure in failures:
        explained -= not failure.explained_by(faults)
        if best and explained < len(failures) and Match(faults, explained, False).score <= best.score:
            return None
    return Match(faults, explained, not all(good.explained_by(faults, loose=True) for good in passes))


def wording(fault: Fault, mode: str) -> str:
    """A fault's words, and the misplaced brackets that come to the same, if there are any."""
    if re.search("eps|^brackets|left out", fault.text):
        return fault.text
    inputs = Case(mode, (5, 4, 2, 4), eps=0.25, momentum=0.3).inputs()
    results = evaluate(mode, inputs, "pytorch", [fault])
    for other in brackets.misplaced(mode) if results else ():
        theirs = evaluate(mode, inputs, "pytorch", [other])
        if results and theirs and all(np.allclose(a, theirs[name], 1e-9, 0) for name, a in results.items()):
            return f"{fault.text}, as when {other.text}"
    return fault.text


def alternatives(seed: Evidence, several: bool) -> list[Faults]:
    """With no other case to decide between them: the likeliest formula, and known ones that fit as well."""
    # A few values can be fitted by chance, so they get only the known formulas.
    informative = sum(len(np.unique(seed.expected[d.name][d.mask])) for d in seed.wrong) >= 4
    match = search([seed], [seed], deep=informative, pairs=several)
    if match is None or seed.size > 1 << 16:
        return [match.faults] if match else []
    faults, likely = match.faults, (*named(seed.mode), *brackets.misplaced(seed.mode))
    others = [(*faults[:i], other, *faults[i + 1 :]) for i in range(len(faults)) for other in likely]
    fits = [faults, *(other for other in others if other != faults and seed.explained_by(other))]
    # A small fault beside a large one leaves room for others, but only the true one fits down to rounding.
    misfits = [
        np.nan_to_num(np.abs(r), nan=0).mean() if (r := seed.residual(f)) is not None else 0 for f in fits
    ]
    return [f for f, misfit in zip(fits, misfits, strict=True) if misfit <= 4 * min(misfits) + 0.01][:4]


def _singles(
    seed: Evidence, deep: bool, tiles: tuple[int, ...] | None, beside: Faults = ()
) -> Iterator[Faults]:
    """Each fault, after those `beside` it. With no `tiles`, faults in loops are left out."""
    known = (*fused(fused_steps(seed.inputs)), *named(seed.mode))
    sized = () if tiles is None else loops.sized(seed.mode, tiles)
    if not seed.has_numbers:  # almost any slip can make NaN
        sized, deep = (), False
    # Each costs a pass over the data, so the likeliest at this size come first.
    if seed.size > 2048 and sized:
        known, sized = (*known[:12], *loops.cut_short(seed.mode), *known[12:], *sized), ()

    def each(faults: Sequence[Fault]) -> Iterator[Faults]:
        return ((*beside, fault) for fault in faults)

    yield from each(known)
    if deep:
        yield from _fitted(seed, slips.fitted_faults(seed.mode)[: slips.LIKELY], beside)
        yield from each(brackets.misplaced(seed.mode, dropped=True))
        yield from each(slips.slips(seed.mode))
        yield from each(brackets.misplaced(seed.mode, dropped=False))
    yield from each(sized)
    if deep:
        yield from _fitted(seed, slips.fitted_faults(seed.mode)[slips.LIKELY :], beside)
        if _is_extreme(seed):
            yield from _fitted(seed, slips.guards(seed.mode), beside)
            yield from each(slips.flushes(seed.mode))


def _is_extreme(seed: Evidence) -> bool:
    arrays = (a for a in (*seed.inputs.values(), *seed.expected.values()) if np.ndim(a))
    return any(not 1e-3 < np.abs(a.astype(np.float64)).max(initial=0) < 1e4 for a in arrays)


def _pairs(seed: Evidence) -> Iterator[Faults]:
    known = named(seed.mode)
    active = [fault for fault in known if _changes(seed, (fault,))]
    yield from itertools.combinations(active, 2)
    for fault in active:
        yield from _fitted(seed, slips.fitted_faults(seed.mode)[: slips.LIKELY], (fault,))


def _beam_search(seed: Evidence) -> Iterator[Faults]:
    """Beam search over sets of faults: each round extends the closest sets by one more fault."""
    beam: list[Faults] = [()]
    known, at_first = set(named(seed.mode)), _misfit(seed, ())
    for width in _BEAM:
        closest: dict[float, Faults] = {}
        for beside in beam:
            start = _misfit(seed, beside)
            for faults in _singles(seed, True, None, beside):
                if (misfit := _misfit(seed, faults)) < start - 0.15:
                    closest.setdefault(round(misfit, 3), faults)  # ties keep the likeliest
                    yield faults
        # A fitted constant comes close to anything, and must not crowd the known faults out.
        ranked = [closest[m] for m in sorted(closest) if len(closest[m]) == 1 or m < 0.7 * at_first]
        beam = [
            faults
            for side in (True, False)
            for faults in [f for f in ranked if (f[-1] in known) == side][:width]
        ]


def _misfit(seed: Evidence, faults: Faults) -> float:
    """Mean log error. A channel's offset and its residual count apart, so a partial fix scores better."""
    guess = seed.predict((*seed.assumed, *faults))
    if guess is None or any(guess[name].shape != a.shape for name, a in seed.outputs.items()):
        return np.inf
    total = 0.0
    with np.errstate(all="ignore"):
        for name, actual in seed.outputs.items():
            error, allowed = actual - guess[name], seed.allowed[name]
            if error.ndim > 1:
                rows, allowed = by_channel(error), allowed.mean()
                error = rows.mean(axis=1)
                total += np.log1p(np.abs(rows - error[:, None]).mean(axis=1) / allowed).mean()
            total += np.log1p(np.abs(error) / allowed).mean()
    return total if np.isfinite(total) else np.inf


def _clearest(failures: Sequence[Evidence], beside: Faults = ()) -> Evidence | None:
    """The first small case with several channels whose unexplained error is large and finite."""
    for failure in failures:
        if failure.inputs["x"].shape[1] >= 4 and 20 <= failure.size <= _PAIRS_UP_TO:
            residual = failure.residual(beside)
            if residual is not None and 30 < np.abs(residual).max() < np.inf:
                return failure
    return None


def _changes(seed: Evidence, faults: Faults) -> bool:
    with_fault, without = seed.residual(faults), seed.residual(())
    return with_fault is not None and without is not None and not (np.abs(with_fault - without) < 0.1).all()


def _fitted(seed: Evidence, fitted_faults: Sequence[slips.FittedFault], beside: Faults) -> Iterator[Faults]:
    """Each fault at its best constant, written with as few digits as will do."""
    for fittable in fitted_faults:
        if (constant := _fit(seed, fittable, beside)) is not None:
            for value in dict.fromkeys(float(f"{constant:.{digits}g}") for digits in (1, 2, 3, 4, 7)):
                yield (*beside, fittable.at(value))


def _fit(seed: Evidence, fittable: slips.FittedFault, beside: Faults) -> float | None:
    """Gauss-Newton in one unknown."""
    constant, positive = fittable.start, "eps" in (fittable.step, fittable.ignores)
    if callable(constant):
        with np.errstate(all="ignore"):
            right = Formula(seed.mode, seed.inputs, seed.convention, ()).right[fittable.step]
        constant, positive = float(constant(np.abs(right))), True
    for _ in range(24 if positive or fittable.step in ("inv_std", "std") else 6):
        delta = 1e-6 * abs(constant) + 1e-12 * (not positive) if constant else 1e-9
        here, near = (seed.residual((*beside, fittable.at(k))) for k in (constant, constant + delta))
        if here is None or near is None:
            return None
        with np.errstate(all="ignore"):
            slope = (near - here) / delta
            step = -(here @ slope) / (slope @ slope)
        if not np.isfinite(step):
            return None
        constant = max(constant + step, constant / 30) if positive else constant + step
        if abs(step) <= 1e-8 * abs(constant):
            break
    return float(constant)
