"""Reads each side's eps from its parameters. Beside a large variance, a wrong one hides in the rounding."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from bnlab.dtypes import FLOAT32
from bnlab.verify.models.diff.steps import Norm, Step
from bnlab.verify.tolerance import for_models

_TAPS = 512  # weights of each filter that are read
_FEWEST = 8  # channels; fewer may fit an eps by chance


def other_eps(mine: Sequence[Step], theirs: Sequence[Step]) -> tuple[Step, float] | None:
    """My BatchNorm and the eps that their steps apply in its place, if that is another."""
    ours, twins = ([step for step in steps if step.op == "BatchNormalization"] for steps in (mine, theirs))
    if len(ours) != 1 or (norm := ours[0].norm) is None or norm.training:
        return None
    if twins:
        eps = _declared(norm, twins[0].norm) if len(twins) == 1 else None
    else:
        eps = _folded(norm, mine, theirs)
    return None if eps is None else (ours[0], eps)


def _declared(norm: Norm, twin: Norm | None) -> float | None:
    if twin is None or twin.training or np.isclose(twin.eps, norm.eps, rtol=for_models.EPS_RTOL, atol=0):
        return None
    var, other = norm.values["var"], twin.values["var"]
    if var.shape != other.shape:
        return None
    # A converter may have added eps to the variance.
    moved = np.abs(other + twin.eps - var - norm.eps).sum() < np.abs(other - var).sum() / 2
    return None if moved else twin.eps


def _folded(norm: Norm, mine: Sequence[Step], theirs: Sequence[Step]) -> float | None:
    """Each of their filters is mine times a gain. Another eps must explain how all the gains are off."""
    nodes = (step.node for step in (*mine, *theirs) if step.op == "Conv")
    weights = [node.parameters.get(1) if node else None for node in nodes]
    if len(weights) != 2 or weights[0] is None or weights[1] is None or weights[0].shape != weights[1].shape:
        return None
    plain, folded = (w.reshape(len(w), -1)[:, :_TAPS].astype(np.float64) for w in (weights[0], weights[1]))
    if len(plain) != norm.values["var"].size:
        return None
    total = norm.values["var"] + norm.eps
    gain = np.vecdot(plain, folded) / np.vecdot(plain, plain)
    excess = (norm.values["scale"] / gain) ** 2 / total - 1  # (their eps - mine) / total
    tiny = max(float(ml_dtypes.finfo(w.dtype).tiny) for w in weights if w is not None)
    usable = np.isfinite(excess) & (np.minimum(*(np.abs(w).mean(axis=1) for w in (plain, folded))) > 4 * tiny)
    if usable.sum() < _FEWEST:
        return None
    excess, slope = excess[usable], 1 / total[usable]
    more = excess @ slope / (slope @ slope)
    left = np.linalg.norm(excess - more * slope) / np.linalg.norm(excess)
    seen = np.abs(excess).max() > for_models.GAIN_EPSILONS * np.finfo(FLOAT32).eps
    if not (seen and left < for_models.GAIN_REMAINDER and abs(more) > norm.eps / 2):
        return None
    eps = norm.eps + more
    return 0.0 if eps < abs(more) / 20 else float(f"{eps:.{2 if left < 0.01 else 1}g}")
