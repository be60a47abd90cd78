import json

import numpy as np
import pytest

import bnlab
from bnlab.dtypes import FLOATS


@pytest.fixture
def expected(rng):
    return rng.standard_normal((3, 7, 4, 5))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounding_passes_and_a_few_percent_does_not(expected, dtype):
    assert bnlab.compare(expected.astype(dtype), expected).ok
    assert not bnlab.compare((expected * 1.05).astype(dtype), expected).ok


@pytest.mark.parametrize("options", [{}, {"atol": 1e30}, {"rtol": 1e30}])
@pytest.mark.parametrize(("a", "e"), [(np.nan, 1), (1, np.nan), (np.nan, np.nan), (1, np.inf), (np.inf, 1)])
def test_nan_and_a_stray_infinity_never_pass(a, e, options):
    report = bnlab.compare([0.0, a], [0.0, e], **options)
    assert not report.ok
    json.dumps(report.to_dict(), allow_nan=False)


def test_edge_values():
    assert bnlab.compare([np.inf, 1], [np.inf, 1]).ok
    assert not bnlab.compare([np.inf, 2], [np.inf, 1]).ok
    assert bnlab.compare(np.zeros((0, 3)), np.zeros((0, 3))).ok
    assert bnlab.compare(1.0, np.float32(1)).ok
    assert not bnlab.compare(1.0, 2.0).ok
    assert not bnlab.compare([2**60], [2**60 + 1]).ok


def test_shapes_are_not_broadcast():
    assert "shape (3, 1)" in bnlab.compare(np.ones((3, 1)), np.ones((3, 3))).causes[0]


def test_a_small_channel_is_judged_by_its_own_size(expected):
    expected[:, 2] *= 1e-8
    actual = expected.astype(np.float32)
    actual[:, 2] *= 2
    assert bnlab.compare(actual, expected).causes == ["output is wrong only in channel 2"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda e: e * 2, "2 times"),
        (lambda e: e + 0.5, "constant, 0.5"),
        (lambda e: e.transpose(0, 2, 3, 1).reshape(e.shape), "channels-last order"),
        (lambda e: e[::-1], "another order"),
        (
            lambda e: e * (np.arange(7) < 4)[:, None, None],
            "zero (never written?) only in the last C % 4 channels",
        ),
        (lambda e: e + np.sin(1e3 * e), "no pattern"),
    ],
)
def test_patterns_are_named(expected, change, words):
    assert words in bnlab.compare(change(expected), expected).causes[0]


def test_channels_last_keeps_the_callers_indices(expected):
    actual = expected.copy()
    actual[1, 2, 3, 4] += 1
    (output,) = bnlab.compare(actual, expected, channel_axis=-1).outputs
    assert (output.index, output.shape, len(output.error_map()[1])) == ((1, 2, 3, 4), expected.shape, 5)


def test_several_outputs_and_names_stay_text(expected):
    report = bnlab.compare({"<b>": expected + 1, "z": expected}, {"z": expected, "<b>": expected})
    assert [output.ok for output in report.outputs] == [True, False]
    assert "<b>" not in report._repr_html_()
    assert "one row for each channel" in report._repr_html_()
    assert bnlab.compare((expected, expected[0]), [expected, expected[0]]).ok


@pytest.mark.parametrize(
    ("actual", "options"), [(None, {}), ([[1], [1, 2]], {}), ({}, {}), ([1.0], {"atol": np.nan}), ([1j], {})]
)
def test_bad_input(actual, options):
    with pytest.raises(bnlab.BnlabError):
        bnlab.compare(actual, [1.0], **options)


def test_a_tolerance_must_be_a_number():
    with pytest.raises(bnlab.BnlabError, match="atol is '1e-3'"):
        bnlab.compare([1.0], [1.0], atol="1e-3")
