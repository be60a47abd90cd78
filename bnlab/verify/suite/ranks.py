"""Finds the ranks that a function is written for, so that it is judged on those.

A rank is left out only if the function plainly can't take it. Wrong values in the right shape are a fault.
"""

from collections.abc import Collection, Iterator

import numpy as np

from bnlab.verify.cases import Case
from bnlab.verify.suite.entries import RANKS
from bnlab.verify.suite.modes import MODES, TENSORS
from bnlab.verify.suite.runner import Runner, Trial

_LAYOUTS = {2: "(N, C)", 3: "(N, C, L)", 4: "(N, C, H, W)", 5: "(N, C, D, H, W)"}
# No other axis is as long as the channels', so that nothing broadcasts along the wrong one by luck.
# Round, square and single-sample shapes are here too: a function that takes only those does take the rank.
_PROBES = {
    2: ((7, 5), (16, 8)),
    3: ((3, 5, 7), (2, 4, 16), (2, 16, 4), (1, 3, 4)),
    4: ((3, 5, 2, 4), (2, 4, 8, 2), (2, 16, 2, 2), (2, 3, 4, 4), (1, 8, 4, 4)),
    5: ((2, 5, 3, 2, 2), (2, 8, 2, 2, 2), (1, 3, 2, 4, 4)),
    6: ((2, 3, 2, 2, 2, 2),),
}
# A crash, a division by zero or a misspelt name is a fault, not an unsupported rank.
_FAULTS = ("KernelError", "ZeroDivisionError", "OverflowError", "NameError", "SystemExit")


def supported_ranks(runner: Runner, plain: Case) -> tuple[tuple[int, ...], list[str]]:
    """The ranks that the function takes, which may be none, and notes on the others."""
    refusals = {rank: how for rank in RANKS if (how := _refusal(runner, plain, rank))}
    # NCHW-only code may run at other ranks without an error. If rank 6 is wrong too, it is such code.
    others = [rank for rank in (3, 5, 6) if rank == 6 or rank not in refusals]
    if 2 in refusals and 4 not in refusals and all(_is_wrong(runner, plain, rank) for rank in {*others, 5}):
        refusals |= dict.fromkeys(others[:-1], "it gives wrong values with no error")
    if refusals.keys() == {3, 4, 5} and misplaces_parameters(runner, plain):
        del refusals[4]
    notes = [f"rank {rank} is not judged: {how}" for rank, how in sorted(refusals.items())]
    if 4 in refusals and plain.layout == "contiguous":
        last = _try(runner, plain.but(shape=_PROBES[4][0], layout="nhwc"))
        if not last.symptoms:
            notes.append("it takes rank 4 with the channels on the last axis: layouts='nhwc' checks that")
    return tuple(rank for rank in RANKS if rank not in refusals), notes


def misplaces_parameters(runner: Runner, plain: Case) -> bool:
    """Does it handle rank 4, except that it broadcasts scale or bias along the last axis?"""
    if "raises" not in _try(runner, plain.but(shape=_PROBES[4][0])).symptoms:
        return False
    for shape in ((2, 3, 4, 3), (3, 4, 2, 4)):
        case = plain.but(shape=shape)
        inputs = case.inputs()
        same = {
            name: np.full_like(inputs[name], inputs[name][0])
            for name in ("scale", "bias")
            if inputs.get(name) is not None
        }
        if (
            runner.attempt(case, inputs | same).symptoms
            or "wrong" not in runner.attempt(case, inputs).symptoms
        ):
            return False
    return True


def describe(ranks: Collection[int]) -> str:
    first, *others = sorted(ranks)
    if others:
        return f"ranks {', '.join(map(str, [first, *others[:-1]]))} and {others[-1]} only"
    return f"rank {first} only" + (f", {_LAYOUTS[first]}" if first in _LAYOUTS else "")


def _refusal(runner: Runner, plain: Case, rank: int) -> str | None:
    """How the function rejects a rank, or None if it accepts any probe of that rank."""
    ways = []
    for trial in _probes(runner, plain, rank):
        if (how := _rejection(trial)) is None:
            return None
        ways.append(how)
    # A right result on a shape with equal axes shows that it is meant to take this rank.
    return ways[0] if _try(runner, plain.but(shape=(2 if rank > 4 else 3,) * rank)).symptoms else None


def _rejection(trial: Trial) -> str | None:
    if error := trial.symptoms.get("raises"):
        return None if error.startswith(_FAULTS) else f"it raises {error.splitlines()[0][:120].strip()}"
    if "returns" in trial.symptoms:
        return f"it {trial.symptoms['returns']}"
    shape, name = trial.case.shape, MODES[trial.case.mode].outputs[0]
    result = trial.shapes.get(name, ())
    # Only broadcasting makes a result grow. One that was never reshaped back is a fault.
    if np.prod(result) > (trial.case.size if name in TENSORS else shape[1]) and (
        name not in TENSORS or all(a in (1, b) for a, b in zip(shape[::-1], result[::-1], strict=False))
    ):
        return f"it broadcasts an x of shape {shape} into {name} of shape {result}, with no error"
    return None


def _is_wrong(runner: Runner, plain: Case, rank: int) -> bool:
    return "wrong" in next(_probes(runner, plain, rank)).symptoms


def _probes(runner: Runner, plain: Case, rank: int) -> Iterator[Trial]:
    return (_try(runner, plain.but(shape=shape)) for shape in _PROBES[rank])


def _try(runner: Runner, case: Case) -> Trial:
    return runner.attempt(case, case.inputs())
