import json
from collections import namedtuple

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bnlab
from bnlab import peers
from bnlab.dtypes import FLOATS
from tests.graph.builders import Net

SHAPES = st.sampled_from([(6,), (300,), (1, 10), (2, 5), (16, 3), (1, 4, 3, 3), (2, 3, 8, 8), (3, 2, 40)])
SEEDS = st.integers(0, 2**32 - 1)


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


def rounded(exact, rng, terms=1.0):
    """As a right engine gives it: off by a few roundings of the terms that were summed."""
    return np.float32(exact + 3e-7 * terms * rng.standard_normal(exact.shape))


@settings(max_examples=60)
@given(SHAPES, SEEDS, st.sampled_from([-1e5, -1e9, 1e20, -3e38, -np.inf]), st.floats(0, 1), st.booleans())
def test_huge_values_hide_nothing(shape, seed, huge, share, added):
    rng = np.random.default_rng(seed)
    exact = rng.standard_normal(shape)
    mask = rng.random(shape) < share
    mask.flat[0], mask.flat[-1] = True, False
    expected, actual = (np.float32(np.where(mask, huge + added * x, x)) for x in (exact, rounded(exact, rng)))
    assert bnlab.compare(actual, expected).ok
    actual.flat[-1] += 0.02
    (output,) = bnlab.compare(actual, expected).outputs
    assert (output.wrong, output.index) == (1, tuple(n - 1 for n in shape))


@settings(max_examples=60)
@given(SEEDS, st.integers(0, 3), st.integers(-12, 12), st.integers(3, 15), st.booleans(), st.integers(1, 4))
def test_large_slices_hide_no_small_one(seed, axis, exponent, decades, relu, large):
    rng = np.random.default_rng(seed)
    exact = rng.standard_normal((5, 5, 5, 5))
    sizes = 10.0 ** (exponent + decades * (np.arange(5) < large)).reshape(-1, *[1] * (3 - axis))
    expected, actual = (
        np.float32(sizes * np.maximum(x, 0 if relu else -np.inf)) for x in (exact, rounded(exact, rng))
    )
    assert bnlab.compare(actual, expected).ok
    for factor in (0, 1.01):
        wrong = actual.copy()
        np.moveaxis(wrong, axis, 0)[-1] *= factor
        assert not bnlab.compare(wrong, expected).ok


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([-1e9, 900, -900, 0], [-1e9, 0.3, 0.7, 2]),
        ([-1e4, -1e4, -1e4, 0.31], [-1e4, -1e4, -1e4, 0.3]),
        ([1e9, 0.01, 0], [1e9, 0, 0]),
        ([-1e9, 2e-4, 3e-4], [-1e9, 1e-4, 3e-4]),
        ([[1e6, 0], [2e6, 0]], [[1e6, 0.5], [2e6, 0]]),
        ([0.999, 0, 0.001], [0.999, 0.001, 0]),
        ([0, 0], [1e-9, 2e-9]),
        ([1e-30, 1e-30], [0, 0]),
    ],
)
def test_small_arrays_that_plainly_differ(actual, expected):
    assert not bnlab.compare(np.float32(actual), np.float32(expected)).ok


@given(SHAPES, SEEDS, st.integers(-20, 20))
def test_a_small_fault_shows_at_any_magnitude(shape, seed, exponent):
    rng = np.random.default_rng(seed)
    exact = rng.standard_normal(shape)
    exact.flat[0] = -1
    size = np.float32(10.0**exponent)
    assert bnlab.compare(rounded(exact, rng) * size, exact * size).ok
    assert not bnlab.compare(rounded(exact * 1.0002, rng) * size, exact * size).ok


def test_float32_arithmetic_does_not_pass_as_float64(expected):
    assert not bnlab.compare(np.float64(np.float32(expected)), expected).ok


@pytest.mark.parametrize("last", ["Identity", "Relu", "Gelu", "Elu", "Sigmoid", "Softmax", "LogSoftmax"])
def test_a_right_fold_of_a_deep_network_passes(last, rng):
    net = Net((2, 12, 6, 6), opset=20)
    for _ in range(20):
        net.add("Conv", rng.standard_normal((12, 12, 3, 3)) / 8, pads=[1] * 4).random_bn(12).add("Elu")
    x = {"x": net.sample()}
    spread = peers.session("onnxruntime", net.model())(x)[0].std()
    net.add("Conv", rng.standard_normal((12, 12, 1, 1)) / spread, np.linspace(-20, 2, 12)).add(last)
    (expected,) = peers.session("onnx-reference", net.model())(x)
    (actual,) = peers.session("onnxruntime", bnlab.fold(net.model()))(x)
    assert (actual != expected).any()
    assert bnlab.compare(actual, np.float32(expected)).ok
    assert not bnlab.compare(actual * np.float32(1.002), np.float32(expected)).ok


def test_named_arrays_never_pair_by_position(tmp_path):
    a, b = np.ones(3), np.zeros(3)
    np.savez(tmp_path / "named.npz", output_mean=a, output_var=b)
    for actual, expected in [
        ({"output_mean": a, "output_var": b}, {"var": a, "mean": b}),
        ({"mean": a}, {"var": a}),
        ((a, b), {"mean": a, "var": b}),
        (tmp_path / "named.npz", (a, b)),
        ({"output_1": a, "output_2": b}, {"output_0": a, "output_1": b}),
    ]:
        for pair in ((actual, expected), (expected, actual)):
            with pytest.raises(bnlab.BnlabError, match="only by name"):
                bnlab.compare(*pair)
    first, second = namedtuple("First", "mean var"), namedtuple("Second", "var mean")
    assert bnlab.compare(first(a, b), second(b, a)).ok
    assert not bnlab.compare(first(a, b), second(a, b)).ok


def test_arrays_without_names_pair_in_order(tmp_path):
    arrays = [np.full(2, float(i)) for i in range(12)]
    np.savez(tmp_path / "plain.npz", *arrays)
    (folder := tmp_path / "folder").mkdir()
    for i, array in enumerate(arrays):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, f"y{-i}"), folder / f"output_{i}.pb")
    assert bnlab.compare(folder, tmp_path / "plain.npz").ok
    assert not bnlab.compare(arrays[::-1], folder).ok
    assert bnlab.compare({"output_1": arrays[1], "output_0": arrays[0]}, arrays[:2]).ok
    assert bnlab.compare({"y": arrays[1]}, arrays[1]).ok
    assert bnlab.compare(folder / "output_1.pb", {"z": arrays[1]}).ok
    assert bnlab.compare((arrays[1], np.float64(2)), (arrays[1], 2.0)).ok


def test_scattered_huge_values_hide_nothing(rng):
    expected = np.float32(rng.standard_normal((8, 500)) * np.where(rng.random((8, 500)) < 0.1, 1e7, 1))
    small = np.abs(expected) < 1
    assert bnlab.compare(expected + np.float32(0.01) * small, expected).outputs[0].wrong == small.sum()


def test_a_slight_fault_in_one_channel_shows_through_a_deep_networks_rounding(rng):
    exact = rng.standard_normal((2, 9, 6, 6))
    actual = rounded(exact, rng, terms=10)
    assert bnlab.compare(actual, exact).ok
    actual[:, 4] += 5e-4
    assert bnlab.compare(actual, exact).causes == ["output is wrong only in channel 4"]
