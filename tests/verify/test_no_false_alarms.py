import pytest

import bnlab
from bnlab import peers
from bnlab.verify.suite.modes import MODES
from tests.verify import plain
from tests.verify.unusual import RIGHT

# Their error grows with the length of the sum, so they get the full sizes.
LONG = ("sequential", "divides_each_term", "step_by_step")


@pytest.mark.parametrize("mode", MODES)
def test_plain_numpy_passes_the_whole_suite(mode):
    report = bnlab.check(getattr(plain, mode), mode=mode, progress=False)
    assert report.ok, report.causes
    assert report.causes == []


@pytest.mark.parametrize("name", RIGHT)
def test_an_unusual_implementation_passes(name):
    mode, fn, options = RIGHT[name]
    options = options if name in LONG else {"budget": 20_000, "seed": len(name)} | options
    report = bnlab.check(fn, mode=mode, progress=False, **options)
    assert report.ok, report.causes
    assert report.ranks == (2, 3, 4, 5)


def test_a_less_exact_formula_passes_with_its_accuracy_shown():
    centred, folded = (bnlab.check(fn, budget=200) for fn in (plain.inference, RIGHT["folded"][1]))
    assert folded.accuracy[0].offset > 1e-5 > 1e-6 > centred.accuracy[0].offset
    assert "less exact" in str(folded)
    assert "less exact" not in str(centred)


@pytest.mark.parametrize("peer", ["torch", "onnxruntime"])
def test_a_peers_inference_passes(peer):
    if problem := peers.problem(peer):
        pytest.skip(problem)
    report = bnlab.check(peers.operator(peer), progress=False)
    assert report.ok, report.causes


def test_a_true_alarm_on_onnxs_reference_evaluator():
    assert bnlab.check(peers.operator("onnx-reference", opset=15), budget=128).ok
    report = bnlab.check(peers.operator("onnx-reference", opset=13), budget=128)
    if report.ok:
        pytest.skip("this ONNX has mended it: update docs/check.md")
    assert "blended" in report.causes[0]


@pytest.mark.parametrize(
    ("convention", "flip", "unbiased"),
    [("pytorch", False, True), ("onnx", True, False), ("daphne", False, False)],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_running_convention_is_named(convention, flip, unbiased):
    def fn(x, mean, var, momentum):
        return plain.running(x, mean, var, 1 - momentum if flip else momentum, unbiased)

    report = bnlab.check(fn, mode="running", budget=500)
    assert (report.ok, report.convention) == (True, convention)
    assert convention in str(report).lower()
    assert not bnlab.check(fn, mode="running", budget=500, strict=True).ok  # an empty batch makes NaN
