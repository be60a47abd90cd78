"""Looks for a wrong formula that reproduces the evidence: known, fitted, a slip, or two at once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bnlab.verify.evidence import Evidence, Faults
from bnlab.verify.faults import loops, named, slips

_WORK = 1.2e7  # elements evaluated for one seed, which bounds the time taken on large arrays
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
) -> Match | None:
    """The best of the formulas that reproduce a seed. Of equals, the likelier one wins."""
    best: Match | None = None

    def stages() -> Iterator[tuple[Evidence, Iterator[Faults]]]:
        for seed in seeds:
            yield seed, _singles(seed, deep)
        if deep and best and (left := [f for f in failures if not f.explained_by(best.faults)]):
            # One fault may hide behind another that explains most cases.
            yield left[0], ((*best.faults, fault) for fault in named(left[0].mode))
        if deep and pairs and seeds[-1].size <= _PAIRS_UP_TO and len(passes) < len(failures):
            yield seeds[-1], _pairs(seeds[-1])

    for seed, candidates in stages():
        tried = itertools.islice(candidates, max(24, int(_WORK / max(seed.size, 1))))
        for faults in itertools.islice(filter(seed.explained_by, tried), 300):
            if (match := _weigh(faults, failures, passes, best)) is None:
                continue
            if match.explained == len(failures) and not match.contradicted:
                return match
            if (best is None or match.score > best.score) and (seed.has_numbers or not match.contradicted):
                best = match
        if best and best.explained >= 0.8 * len(failures) and not best.contradicted:
            break
    return best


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


def alternatives(seed: Evidence) -> list[Faults]:
    """With no other case to decide between them: the likeliest formula, and known ones that fit as well."""
    # A few values can be fitted by chance, so they get only the known formulas.
    informative = sum(len(np.unique(seed.expected[d.name][d.mask])) for d in seed.wrong) >= 4
    match = search([seed], [seed], deep=informative)
    if match is None or seed.size > 1 << 16:
        return [match.faults] if match else []
    known = ((fault,) for fault in named(seed.mode) if (fault,) != match.faults)
    return [match.faults, *itertools.islice(filter(seed.explained_by, known), 3)]


def _singles(seed: Evidence, deep: bool) -> Iterator[Faults]:
    known, sized = named(seed.mode), loops.sized(seed.mode)
    if not seed.has_numbers:  # almost any slip can make NaN
        sized, deep = (), False
    if (
        seed.size > 2048 and sized
    ):  # each costs a pass over the data, so the likeliest at this size come first
        known, sized = (*known[:12], *loops.cut_short(seed.mode), *known[12:], *sized), ()
    yield from ((fault,) for fault in known)
    if deep:
        yield from _fitted(seed, slips.families(seed.mode)[:1], ())
        yield from ((fault,) for fault in slips.slips(seed.mode))
    yield from ((fault,) for fault in sized)
    if deep:
        yield from _fitted(seed, slips.families(seed.mode)[1:], ())


def _pairs(seed: Evidence) -> Iterator[Faults]:
    known = named(seed.mode)
    active = [fault for fault in known if _changes(seed, (fault,))]
    yield from itertools.combinations(active, 2)
    for fault in active:
        yield from _fitted(seed, slips.families(seed.mode)[:1], (fault,))


def _changes(seed: Evidence, faults: Faults) -> bool:
    with_fault, without = seed.residual(faults), seed.residual(())
    return with_fault is not None and without is not None and not (np.abs(with_fault - without) < 0.1).all()


def _fitted(seed: Evidence, families: Sequence[slips.Family], beside: Faults) -> Iterator[Faults]:
    """Each family at its best constant, written with as few digits as will do."""
    for family in families:
        if (constant := _fit(seed, family, beside)) is not None:
            for value in dict.fromkeys(float(f"{constant:.{digits}g}") for digits in (1, 2, 3, 4, 7)):
                yield (*beside, family.at(value))


def _fit(seed: Evidence, family: slips.Family, beside: Faults) -> float | None:
    """Gauss-Newton in one unknown."""
    constant = family.start
    for _ in range(24 if family.step in ("eps", "inv_std") else 6):
        delta = 1e-6 * abs(constant) + 1e-12 if constant else 1e-9
        here, near = (seed.residual((*beside, family.at(k))) for k in (constant, constant + delta))
        if here is None or near is None:
            return None
        with np.errstate(all="ignore"):
            slope = (near - here) / delta
            step = -(here @ slope) / (slope @ slope)
        if not np.isfinite(step):
            return None
        constant = max(constant + step, constant / 30) if family.step == "eps" else constant + step
        if abs(step) <= 1e-8 * abs(constant):
            break
    return float(constant)
