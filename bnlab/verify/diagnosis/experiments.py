"""Changes one input at a time, to learn about a fault that matches no formula."""

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from bnlab.verify.cases import Case
from bnlab.verify.comparing.difference import Array, by_channel
from bnlab.verify.diagnosis.evidence import Evidence
from bnlab.verify.suite.modes import MODES, TENSORS
from bnlab.verify.suite.runner import SMALL, Runner

_NEUTRAL = {"scale": 1, "bias": 0, "mean": 0, "var": 1, "inv_std": 1, "running_mean": 0, "running_var": 0}


def explain(runner: Runner, case: Case, base: Evidence) -> str | None:
    return _reach(runner, case, base) or (_dependence(runner, case, base) if case.size <= SMALL else None)


def _reach(runner: Runner, case: Case, base: Evidence) -> str | None:
    """Sums that stop early: from some position on, values have no effect on the first."""
    name, source = base.wrong[0].name, MODES[case.mode].inputs[0]
    if case.mode == "inference" or (case.mode, name) == ("backward_eval", "dx") or case.count < 3:
        return None
    position = np.arange(case.count).reshape(case.shape[0], 1, *case.shape[2:])

    def felt(start: int, end: int = case.count, at: int = 0) -> bool:
        step = 64 * ((start <= position) & (position < end))
        changed = base.inputs[source] + step.astype(base.inputs[source].dtype)
        other = runner.attempt(case, {**base.inputs, source: changed}).evidence
        return not other or (_rows(base.outputs[name]) != _rows(other.outputs[name]))[:, at].any()

    # If the last output does not depend on the first value, each chunk uses its own partial sums.
    if felt(case.count - 1) or not felt(1) or not felt(0, 1, at=-1):
        return None
    reach = bisect.bisect_left(range(case.count), True, 1, key=lambda start: not felt(start))
    return (
        f"the sums cover only the first {reach} of the {case.count} values of a channel, at shape "
        f"{case.shape}"
    )


def _dependence(runner: Runner, case: Case, base: Evidence) -> str | None:
    """An output that ignores an input, or that moves with another channel's."""
    wrong = base.wrong[0]
    mask: Any = _rows(wrong.mask).any(axis=1)
    for name in _arrays(base):
        moved = _moved(runner, case, base, name, slice(None))
        if (
            moved
            and moved[1].any()
            and not moved[0].any()
            and np.isfinite(_rows(base.outputs[wrong.name])).all()
        ):
            return f"{wrong.name} ignores {name}: changing it changes nothing"
    nearby = int(mask.argmax()) + np.arange(-2, 6)
    for channel in dict.fromkeys(int(c) for c in [*nearby % len(mask), 0]):
        for name in _arrays(base):
            if (moved := _moved(runner, case, base, name, channel)) and (
                stray := moved[0] & ~moved[1] & mask
            ).any():
                victim = int(stray.argmax())
                if victim != channel:
                    return (
                        f"channels are mixed up: {wrong.name} in channel {victim} depends on "
                        f"{name} of another channel "
                        f"({channel}), so a channel index or the axes of a sum are wrong"
                    )
    return None


def masking_parameters(runner: Runner, case: Case, base: Evidence) -> str | None:
    """The parameters whose neutral value hides the error."""
    hiding = []
    for name in _arrays(base):
        # The statistics of a training backward must stay the batch's own.
        if name in _NEUTRAL and (case.mode != "backward" or name == "scale"):
            trial = runner.attempt(
                case, {**base.inputs, name: np.full_like(base.inputs[name], _NEUTRAL[name])}
            )
            if trial.evidence and not trial.symptoms:
                hiding.append(f"{name} is {_NEUTRAL[name]}")
    if "eps" in base.inputs:
        trial = runner.attempt(case, {**base.inputs, "eps": 1e-30})
        hiding += ["eps is negligible"] if trial.evidence and not trial.symptoms else []
    return f"the error vanishes when {' or '.join(hiding)}" if hiding else None


def _arrays(base: Evidence) -> Iterator[str]:
    return (name for name in MODES[base.mode].inputs if base.inputs[name] is not None)


def _moved(runner: Runner, case: Case, base: Evidence, name: str, channel: Any) -> tuple[Array, Array] | None:
    """For each channel: did the first wrong output change with this input, and should it have?"""
    changed = base.inputs[name].copy()
    where = np.s_[:, channel] if name in TENSORS else channel
    changed[where] = changed[where] * 1.5 + 0.25
    other = runner.attempt(case, {**base.inputs, name: changed}).evidence
    if other is None:
        return None
    output = base.wrong[0].name
    with np.errstate(all="ignore"):
        did, should = (
            (np.abs(_rows(a[output]) - _rows(b[output])) > 4 * _rows(base.allowed[output])).any(axis=1)
            for a, b in ((base.outputs, other.outputs), (base.expected, other.expected))
        )
    return did, should


def _rows(a: Array) -> Array:
    a = a if a.dtype == bool else a.astype(np.float64)
    return by_channel(a) if a.ndim > 1 else a[:, None]
