"""What a report says of the failures must hold on cases that it never ran."""

import random
import re

import numpy as np
import pytest

import bnlab
from bnlab.verify.adapters.target import FunctionTarget
from bnlab.verify.cases import Case
from bnlab.verify.diagnosis.claims import WrongFormula, first_unrefuted
from bnlab.verify.diagnosis.faults import brackets, named
from bnlab.verify.diagnosis.formula import evaluate
from bnlab.verify.diagnosis.new_cases import NewCases
from bnlab.verify.suite.calling import Caller
from bnlab.verify.suite.entries import suite
from bnlab.verify.suite.modes import MODES
from bnlab.verify.suite.runner import Runner
from tests.verify import plain


@pytest.mark.parametrize("seed", range(6))
def test_a_condition_holds_at_every_size(seed):
    rng = random.Random(seed)
    axis, tile = rng.randrange(2), rng.choice([16, 24, 32, 40, 64])

    def fails(size):
        return size > tile and size % tile != 0

    def fn(x, *parameters, eps):
        if fails(x.shape[axis]):
            raise RuntimeError("a ragged tile")
        return plain.inference(x, *parameters, eps)

    (cause,) = bnlab.check(fn, budget=1200, seed=seed, progress=False).causes
    condition = re.search(r"only for (.*?) \(", cause)[1]
    assert all(eval(condition, {"NC"[axis]: size}) == fails(size) for size in range(1, 600)), cause


def holds_on(fn, words):
    fault = next(fault for fault in named("inference") if fault.text.startswith(words))
    runner = Runner(Caller(FunctionTarget(fn, "inference", "numpy"), "inference"), 1000)
    example = Case("inference", (3, 5, 2, 4), "small variance")
    assert runner.evidence(example).wrong
    assert runner.evidence(example).explained_by((fault,))
    claims = iter([WrongFormula((fault,), example)])
    return bool(
        first_unrefuted(lambda: next(claims, None), runner, NewCases(suite("inference", budget=1000), 1000))
    )


def test_a_formula_that_fits_one_case_by_luck_is_refuted():
    def floor(x, scale, bias, mean, var, eps):
        return plain.inference(x, scale, bias, mean, np.maximum(var, eps), 0)

    def missing(x, scale, bias, mean, var, eps):
        return plain.inference(x, scale, bias, mean, var, 0)

    assert holds_on(floor, "eps is a floor")
    assert holds_on(missing, "eps is missing")
    assert not holds_on(missing, "eps is a floor")
    assert not holds_on(floor, "eps is missing")


def test_a_near_miss_of_the_known_formulas_is_not_named():
    def fn(x, scale, bias, mean, var, eps):
        return plain.inference(x, scale, bias, mean, np.hypot(var, eps), 0)

    (cause,) = bnlab.check(fn, budget=128, progress=False).causes
    assert "can't tell" in cause


@pytest.mark.parametrize("mode", ["inference", "train", "backward"])
def test_a_random_misplaced_bracket_is_named_alone(mode):
    fault, spec = random.Random(mode).choice(brackets.misplaced(mode, dropped=True)), MODES[mode]

    def fn(*arrays, **keywords):
        results = evaluate(mode, dict(zip(spec.inputs, arrays, strict=True)) | keywords, "pytorch", [fault])
        return [a.astype(np.float32) for a in results.values()]

    (cause,) = bnlab.check(fn, mode=mode, budget=128, progress=False).causes
    assert fault.text in cause
