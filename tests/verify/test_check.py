import json
import math
import sys

import numpy as np
import pytest

import bnlab
from bnlab.verify.cases import Case
from bnlab.verify.comparing.difference import by_channel
from bnlab.verify.diagnosis.formula import evaluate
from bnlab.verify.suite import data
from bnlab.verify.suite.entries import HUGE, suite
from bnlab.verify.suite.layouts import LAYOUTS
from bnlab.verify.suite.modes import MODES
from tests.verify import plain
from tests.verify.planted import FAULTS


def test_the_default_arguments_and_the_progress_bar(capsys):
    seen = []

    def spy(*arrays, eps):
        seen.append(arrays[0].shape)
        assert all(type(a) is np.ndarray and a.dtype == np.float32 and a.flags.c_contiguous for a in arrays)
        return plain.inference(*arrays, eps)

    assert bnlab.check(spy, budget=3000, ranks=(2, 4)).ok
    assert {len(shape) for shape in seen} == {2, 4}
    assert 2000 < max(map(math.prod, seen)) <= 3000
    assert not capsys.readouterr().err  # no bar in a log


def test_the_suite_reaches_the_known_limits():
    batches = {entry.case.shape[0] for entry in suite("train")}
    assert {0, 1, 1024, 1025, 65535, 65536, 131071, 880802} <= batches
    assert suite("inference", dtypes="float16", budget=2**32)[-1].case.shape == HUGE


@pytest.mark.parametrize("count", [2, 3, 4, 5, 25, 1025, 880802, 1025 * 1024])
def test_exact_data_sums_exactly_in_float32(count):
    x = by_channel(Case("train", (count, 2), "exact").inputs()["x"])
    mean = x.mean(axis=1, keepdims=True, dtype=np.float64)
    assert (mean == mean.round()).all()
    for terms in (x, x * x, np.square(x - mean)):
        assert (
            np.cumsum(terms, axis=1, dtype=np.float32) == np.cumsum(terms, axis=1, dtype=np.float64)
        ).all()


@pytest.mark.parametrize("mode", MODES)
def test_the_tapped_formula_is_the_reference_when_nothing_is_changed(mode):
    case = Case(mode, (3, 4, 2, 5))
    assert bnlab.compare(evaluate(mode, case.inputs(), "pytorch", []), case.expected()).ok


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_layouts_and_kinds_reach_the_function(layout, arrays):
    if arrays == "torch":
        pytest.importorskip("torch", reason="needs PyTorch")
    seen = []

    def fn(*given, eps):
        assert type(given[0]).__module__ == arrays
        x, *parameters = (np.from_dlpack(a) for a in given)
        seen.append(x.flags.c_contiguous and x.ctypes.data % 16 == 0)
        return bnlab.reference.batch_norm(x, *parameters, eps=eps, channel_axis=-1 if layout == "nhwc" else 1)

    assert bnlab.check(fn, arrays=arrays, layouts=layout, ranks=(2, 3, 4, 5), budget=128).ok
    assert seen[0] == (layout in ("contiguous", "nhwc"))


def test_the_ends_of_a_huge_tensor_are_checked():
    case = Case("inference", (2, 1, 20 * data.PERIOD + 1), "periodic", "float16")

    def wraps(x, *parameters, eps):
        return plain.inference(
            x.reshape(-1)[np.arange(x.size) % (x.size - 2)].reshape(x.shape), *parameters, eps
        )

    assert bnlab.check(plain.inference, cases=[case]).ok
    assert not bnlab.check(wraps, cases=[case]).ok


def test_a_report_reads_as_text_json_and_html():
    report = bnlab.check(FAULTS["channel_tail"].fn, budget=600)
    assert not report
    assert report.case.shape == (1, 1)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["causes"] == report.causes
    for page in (str(report), report._repr_html_()):
        assert "C % 4" in page
        assert "one row for each channel" in page


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x, *_, eps: None, "returns nothing"),
        (lambda x, *_, eps: "y", "returns no array"),
        (lambda x, *_, eps: (x, x), "returns 2 results"),
        (lambda x, *_, eps: x * np.nan, "NaN"),
        (lambda x, *_, eps: x.ravel(), "has shape"),
        (lambda x, *_, eps: x.astype(int), "a copy of x"),
        (lambda x, *_, eps: 1 / 0, "ZeroDivisionError"),
        (lambda x, *_, eps: sys.exit(0), "SystemExit"),
    ],
)
def test_a_broken_function_is_a_finding(fn, words):
    report = bnlab.check(fn, budget=128)
    assert not report.ok
    assert words in report.causes[0]
    assert words in str(report)


def test_varying_last_digits_can_be_allowed():
    assert bnlab.check(FAULTS["noisy"].fn, budget=128, deterministic=False).ok


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "training"},
        {"mode": "train"},
        {"arrays": "jax"},
        {"dtypes": "int32"},
        {"dtypes": []},
        {"layouts": ("nhwc", "contiguous")},
        {"ranks": 1},
        {"budget": 0},
        {"skip": "everything"},
        {"cases": []},
        {"seed": -1},
        {"launch": "1, 1"},
        {"convention": "keras"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(bnlab.BnlabError):
        bnlab.check(plain.inference, **options)
