"""Wrong formulas, each with the words that name it: known ones by topic, and mechanical slips."""

from functools import cache

from bnlab.verify.diagnosis.faults.backward_pass import backward, backward_eval, gradients
from bnlab.verify.diagnosis.faults.indices import indexing
from bnlab.verify.diagnosis.faults.moments import running, statistics, train
from bnlab.verify.diagnosis.faults.normalising import activations, forward, inference
from bnlab.verify.diagnosis.formula import Fault

_LISTS = {
    "inference": (forward, inference, indexing, activations),
    "train": (statistics, forward, train, indexing, activations),
    "running": (statistics, running),
    "backward": (backward, gradients, indexing),
    "backward_eval": (backward_eval, gradients, indexing),
}


@cache
def named(mode: str) -> tuple[Fault, ...]:
    """The known mistakes in a mode's mathematics and indexing."""
    return tuple(fault for faults in _LISTS[mode] for fault in faults())
