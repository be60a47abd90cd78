"""Runs cases on the code under test and caches their symptoms, for the suite and for diagnosis."""

import time
from dataclasses import dataclass, field, replace

import numpy as np

from bnlab.errors import BackendError, CompileError, KernelError
from bnlab.verify.adapters.target import SetupError
from bnlab.verify.cases import Case
from bnlab.verify.diagnosis.evidence import Evidence, Faults
from bnlab.verify.suite import data
from bnlab.verify.suite.calling import BadReturn, Caller, CallResult, same_bits
from bnlab.verify.suite.modes import Inputs

SMALL = 1 << 14  # elements: the arrays of larger trials are not kept
_PATIENCE = 8.0  # seconds spent on calls that end in an exception, such as a time-out or a crash


@dataclass(eq=False)
class Trial:
    """`symptoms` maps a kind (raises, capped, returns, shape, changes, varies, wrong) to its details."""

    case: Case
    symptoms: dict[str, str] = field(default_factory=dict)
    evidence: Evidence | None = None
    refused: bool = False
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of outputs that have the wrong one


class Runner:
    """A case of more than `budget` elements is not run: only its launch is judged, if it has one."""

    def __init__(self, caller: Caller, budget: int, *, repeat: bool = True, coarseness: float = 1.0) -> None:
        self.caller, self.budget, self.repeat = caller, budget, repeat
        self.coarseness = coarseness
        self.assumed: Faults = ()
        self.trials: dict[Case, Trial] = {}
        self._latest: Trial | None = None
        self._wasted = 0.0

    @property
    def exhausted(self) -> bool:
        return self._wasted > _PATIENCE

    def symptoms(self, case: Case) -> dict[str, str]:
        return (self.trials.get(case) or self.run(case)).symptoms

    def evidence(self, case: Case) -> Evidence | None:
        """The arrays of a trial. A large one is run again."""
        if self._latest and self._latest.case == case:
            return self._latest.evidence
        return (self.trials[case] if case in self.trials and case.size <= SMALL else self.run(case)).evidence

    def run(self, case: Case) -> Trial:
        self._latest = None
        if (symptoms := self.caller.target.launch_symptoms(case)) or case.size > self.budget:
            trial = Trial(case, symptoms)
        else:
            trial = self.attempt(case, self.caller.target.pinned(case).inputs())
        self._latest = trial
        self.trials[case] = trial if case.size <= SMALL else replace(trial, evidence=None)
        return trial

    def assume(self, faults: Faults) -> None:
        """From now on, what these faults explain is not wrong."""
        self.assumed += faults
        self._latest = None
        for case, trial in list(self.trials.items()):
            if "wrong" in trial.symptoms and case.size > SMALL:
                self.run(case)
            elif trial.evidence and "wrong" in trial.symptoms:
                trial.evidence = replace(trial.evidence, assumed=self.assumed)
                if not trial.evidence.wrong:
                    del trial.symptoms["wrong"]

    def attempt(self, case: Case, inputs: Inputs) -> Trial:
        """One trial, which is not remembered."""
        start = time.monotonic()
        try:
            call = self.caller.call(case, inputs)
            again = self.caller.call(case, inputs) if self.repeat and case.data != "periodic" else call
        except (BackendError, CompileError, SetupError):
            raise
        except BadReturn as error:
            return Trial(case, {"returns": str(error)})
        except (Exception, SystemExit) as error:
            self._wasted += time.monotonic() - start
            if _is_refusal(case, error):
                return Trial(case, refused=True)
            return Trial(case, {"raises": f"{type(error).__name__}: {error}".strip(": ")})
        symptoms = {"changes": " and ".join(call.changed)} if call.changed else {}
        if variation := _variation(call, again):
            symptoms["varies"] = variation
        if case.data == "periodic":
            inputs = _ends(inputs, call)
        evidence = Evidence(
            case.mode, inputs, call.outputs, case.convention, self.assumed, coarseness=self.coarseness
        )
        if not case.size and case.mode == "train":  # an empty batch's statistics are undefined
            evidence.outputs = {"y": call.outputs["y"]}
        if misshapen := [d for d in evidence.wrong if d.shape != d.expected_shape]:
            d = misshapen[0]
            symptoms["shape"] = f"{d.name} has shape {d.shape}, not {d.expected_shape}"
            return Trial(case, symptoms, shapes={d.name: d.shape for d in misshapen})
        if (evidence := evidence.forgiving_drift()).wrong:
            symptoms["wrong"] = evidence.wrong[0].name
        return Trial(case, symptoms, evidence)


def _is_refusal(case: Case, error: BaseException) -> bool:
    """An error is a fair answer to one value per channel, an old opset or an eps of 0. A crash is not."""
    one_value = case.count == 1 and case.mode in ("train", "backward", "running")
    return (one_value or bool(case.opset) or case.eps == 0) and not isinstance(
        error, KernelError | ArithmeticError | LookupError
    )


def _variation(first: CallResult, second: CallResult) -> str | None:
    for name, a in first.outputs.items():
        b = second.outputs.get(name, np.empty(0))
        if a.shape != b.shape:
            return f"the shape of {name} varies between runs"
        if same_bits(a, b):
            continue
        a, b = a.astype(np.float64), b.astype(np.float64)
        if np.array_equal(a, b, equal_nan=True):
            continue
        with np.errstate(all="ignore"):
            gap = np.abs(a - b).max() / np.abs(a).max()
        hint = (
            "in its last digits, as when atomics add in any order (deterministic=False allows that)"
            if gap < 1e-5
            else "widely: look for a race, uninitialised memory, or a buffer that accumulates across calls"
        )
        return f"{name} varies between runs on the same input (not deterministic), {hint}"
    return None


def _ends(inputs: Inputs, call: CallResult) -> Inputs:
    """Cuts a tensor too large for the reference down to both ends of each row."""
    x, keep = inputs["x"], 4 * data.PERIOD
    ends = np.r_[:keep, -keep:0]
    if call.outputs["y"].shape == x.shape:
        call.outputs["y"] = call.outputs["y"][..., ends]
    return {**inputs, "x": x[..., ends]}
